"""Responses that pass encoded bytes on, without FastAPI's serialization."""

import json
from collections.abc import Sequence
from contextlib import closing

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from pipeloom.api.archive import Archive
from pipeloom.api.workers.tasks import Download, encode

TAR = "application/x-tar"


def json_response(document: object, status: int = 200, location: str | None = None) -> Response:
    headers = {"Location": location} if location else None
    return Response(encode(document), status, headers, "application/json")


class ArchiveResponse(StreamingResponse):
    def __init__(self, archive: Archive, file_name: str) -> None:
        headers = {"Content-Length": str(archive.size), **_attachment(file_name)}
        super().__init__(archive, headers=headers, media_type=TAR)
        self._archive = archive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(self._archive):
            await super().__call__(scope, receive, send)


def notes_header(notes: Sequence[str]) -> dict[str, str]:
    return {"Pipeloom-Notes": json.dumps(notes)} if notes else {}


def file_response(download: Download, input_notes: Sequence[str] = ()) -> Response:
    headers = _attachment(download.file_name) | notes_header([*input_notes, *download.notes])
    return Response(download.content, headers=headers, media_type=download.media_type)


def _attachment(file_name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{file_name}"'}
