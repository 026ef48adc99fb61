"""Responses that pass encoded bytes on, without FastAPI's serialization."""

import json

from fastapi import Response

from pipeloom.api.workers.tasks import Download, encode


def json_response(document: object, status: int = 200, location: str | None = None) -> Response:
    headers = {"Location": location} if location else None
    return Response(encode(document), status, headers, "application/json")


def file_response(download: Download) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{download.file_name}"'}
    if download.notes:
        headers["Pipeloom-Notes"] = json.dumps(download.notes)
    return Response(download.content, headers=headers, media_type=download.media_type)
