"""FastAPI dependencies: the service, bodies read as strictly as files, and query parameters."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from math import inf
from typing import Annotated, Any

from fastapi import Depends, Query, Request

from pipeloom.api.limits import MAX_BODY_BYTES, MAX_BODY_WAIT_S, MAX_PAGE_SIZE
from pipeloom.api.problems import ProblemError
from pipeloom.api.service import Service
from pipeloom.api.store.database import Paging
from pipeloom.api.workers.tasks import Window
from pipeloom.simulator.base.documents import parse_json
from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.base.limits import MAX_AMOUNT, MIB
from pipeloom.simulator.base.text import decode
from pipeloom.simulator.spec.scenario import Scenario

_SOURCE = "the body"


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]


async def stream_body(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    """Yield a body that may take any time to arrive, as long as it never pauses for too long."""
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large(max_bytes)
    chunks, size = request.stream(), 0
    while True:
        try:
            chunk = await asyncio.wait_for(anext(chunks, None), MAX_BODY_WAIT_S)
        except TimeoutError:
            raise ProblemError("slow-body", f"nothing came for {MAX_BODY_WAIT_S} s.") from None
        if chunk is None:
            return
        if (size := size + len(chunk)) > max_bytes:  # A chunked body states no length.
            raise too_large(max_bytes)
        yield chunk


def too_large(max_bytes: int) -> ProblemError:
    return ProblemError("body-too-large", f"the limit here is {max_bytes / MIB:g} MiB.")


async def read_body(request: Request, max_bytes: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_WAIT_S):
            async for chunk in stream_body(request, max_bytes):
                body += chunk
    except TimeoutError:
        raise ProblemError("slow-body", f"send it within {MAX_BODY_WAIT_S} s.") from None
    return bytes(body)


async def _document(request: Request) -> Any:
    return parse_body(await read_body(request, MAX_BODY_BYTES))


def parse_body(body: bytes) -> Any:
    """Read it as JSON, whatever its Content-Type says: `curl -d` says something else."""
    if body.startswith(b"\x1f\x8b"):  # `decode` would unpack it, far past the limit.
        raise ProblemError("unsupported-body", "send the JSON uncompressed.")
    if not body.strip():
        raise InputError("the body is empty. Send a JSON object.")
    return parse_json(decode(body, _SOURCE), _SOURCE)


JsonBody = Annotated[Any, Depends(_document)]


async def parse_scenario(document: object, service: Service) -> Scenario:
    """Return a scenario that names no file outside the data folder."""
    scenario = Scenario.parse(document)
    await asyncio.to_thread(service.folder.check_scenario, scenario)
    return scenario


_Time = Annotated[
    float | None,
    Query(ge=0, le=MAX_AMOUNT**2, description="Keep only what touches this window of the step."),
]


async def _window(start_ms: _Time = None, end_ms: _Time = None) -> Window:
    window = Window(-inf if start_ms is None else start_ms, inf if end_ms is None else end_ms)
    if window.end_ms < window.start_ms:
        raise InputError(f"end_ms {end_ms:g} is before start_ms {start_ms:g}.", "end_ms")
    return window


async def _paging(
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE, description="Items on a page.")] = 50,
    cursor: Annotated[
        int | None, Query(ge=1, le=2**53, description="The page before's `next_cursor`.")
    ] = None,
) -> Paging:
    return Paging(limit, cursor)


WindowQuery = Annotated[Window, Depends(_window)]
PagingQuery = Annotated[Paging, Depends(_paging)]


async def check_query(request: Request) -> None:
    """Refuse a parameter that the route would ignore."""
    given = Counter(name for name, _ in request.query_params.multi_items())
    if not given:
        return
    route = request.scope["route"].dependant
    known = [field.alias for each in (route, *route.dependencies) for field in each.query_params]
    for name, count in given.items():
        if name not in known:
            hint = suggest(name, known) if known else "This route takes none."
            if name in Scenario.model_fields:
                hint = "A scenario's keys go in the body."
            raise InputError(f"unknown query parameter '{name[:80]}'. {hint}", name[:80])
        if count > 1:
            raise InputError(f"'{name}' is given twice. Keep one.", name)
