"""Routes that store the files which scenarios and runs name."""

import asyncio
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse

from pipeloom.api.openapi import UPLOAD_BODY, binary_response
from pipeloom.api.problems import ProblemError
from pipeloom.api.routes.dependencies import PagingQuery, ServiceDep, stream_body
from pipeloom.api.routes.responses import json_response
from pipeloom.api.schemas.stored import FilePage, FileReply

router = APIRouter(prefix="/v1/files", tags=["files"])

_BYTES = "application/octet-stream"


@router.post("", status_code=201, response_model=FileReply, openapi_extra=UPLOAD_BODY)
async def upload_file(
    request: Request,
    service: ServiceDep,
    name: Annotated[
        str, Query(description="Its ending tells the format.", examples=["corpus.jsonl"])
    ],
    overwrite: Annotated[bool, Query(description="Replace an upload of that name.")] = False,
) -> Response:
    """Store data, a device or framework file, a schedule, or a model's or framework's config."""
    is_form = request.headers.get("content-type", "").lower().startswith("multipart/")
    if is_form or request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ProblemError(
            "unsupported-body",
            "send the file's own bytes, as curl's --data-binary @FILE does: in no form, and with "
            "no Content-Encoding.",
        )
    body = stream_body(request, service.settings.max_file_bytes)
    file = await service.uploads.add(name, body, overwrite)
    return json_response(file._asdict(), 201, f"/v1/files/{quote(name, safe='')}")


@router.get("", response_model=FilePage)
async def list_files(paging: PagingQuery, service: ServiceDep) -> Response:
    """List uploaded files, newest first."""
    files, next_cursor = await service.files.page(paging)
    return json_response({"items": [f._asdict() for f in files], "next_cursor": next_cursor})


@router.get("/{name}", response_class=Response, responses=binary_response(_BYTES, "The file."))
async def get_file(name: str, service: ServiceDep) -> Response:
    """Download an uploaded file."""
    path = service.folder.locate((await service.files.get(name)).name, "name")
    if not await asyncio.to_thread(path.is_file):
        raise ProblemError("not-found", f"'{name}' has left the data folder. Upload it again.")
    return FileResponse(path, media_type=_BYTES, filename=name)


@router.delete("/{name}", status_code=204)
async def delete_file(name: str, service: ServiceDep) -> None:
    """Delete an uploaded file, unless a queued or running run needs it."""
    await service.uploads.delete(name)
