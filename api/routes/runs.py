"""Routes that start runs, follow them and cancel them."""

import asyncio
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from pipeloom.api import examples
from pipeloom.api.limits import MAX_LOG_BYTES
from pipeloom.api.openapi import EVENTS_RESPONSE, json_body, links_to
from pipeloom.api.problems import ProblemError
from pipeloom.api.routes.dependencies import JsonBody, PagingQuery, ServiceDep, WindowQuery
from pipeloom.api.routes.dispatch import PoolsDep
from pipeloom.api.routes.responses import json_response
from pipeloom.api.runs.events import LAST_ID, run_events
from pipeloom.api.runs.request import RunRequest
from pipeloom.api.schemas.stored import RunPage, RunReply
from pipeloom.api.store.runs import Run, Status
from pipeloom.api.workers import tasks
from pipeloom.simulator.engine.timeline_file import TimelineDocument
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.slurm.job_folder import LOG

router = APIRouter(prefix="/v1/runs", tags=["runs"])

_RUN_OPERATIONS = ("get_run", "get_run_events", "get_run_log", "get_run_timeline", "cancel_run")


@router.post(
    "",
    status_code=202,
    response_model=RunReply,
    responses={202: links_to("run_id", *_RUN_OPERATIONS)},
    openapi_extra=json_body(RunRequest, examples.RUNS),
)
async def create_run(
    document: JsonBody,
    service: ServiceDep,
    idempotency_key: Annotated[
        str | None,
        Header(
            alias="Idempotency-Key",
            min_length=1,
            max_length=255,
            description="The same key and body again return the same run, and start nothing.",
        ),
    ] = None,
) -> Response:
    """Queue a run of a stored plan."""
    run = await service.run_queue.submit(RunRequest.parse(document), idempotency_key)
    return json_response(run._asdict(), 202, f"/v1/runs/{run.id}")


@router.get("", response_model=RunPage)
async def list_runs(
    paging: PagingQuery,
    service: ServiceDep,
    status: Status | None = None,
    plan_id: str | None = None,
) -> Response:
    """List runs, newest first. Their results leave out the lists with an entry per step."""
    runs, next_cursor = await service.runs.page(paging, status, plan_id)
    return json_response({"items": [run._asdict() for run in runs], "next_cursor": next_cursor})


@router.get("/{run_id}", response_model=RunReply)
async def get_run(run_id: str, service: ServiceDep) -> Response:
    """Return a run's status and, once it has ended, its result."""
    return json_response((await service.runs.get(run_id))._asdict())


@router.post("/{run_id}/cancel", response_model=RunReply)
async def cancel_run(run_id: str, service: ServiceDep) -> Response:
    """Cancel a queued or running run. Replies when none of its processes is left."""
    return json_response((await service.run_queue.cancel(run_id))._asdict())


@router.get("/{run_id}/events", response_class=StreamingResponse, responses=EVENTS_RESPONSE)
async def get_run_events(
    run_id: str,
    service: ServiceDep,
    last_event_id: Annotated[
        str,
        Header(
            alias="Last-Event-ID",
            pattern=f"^([0-9]{{0,9}}|{LAST_ID})$",
            description="Resume after the event with this id.",
        ),
    ] = "",
) -> Response:
    """Follow a run: a `step` event for each step, and a `status` event for each change."""
    run = await service.runs.get(run_id)
    if last_event_id == LAST_ID:
        return Response(status_code=204)  # Tells a browser's EventSource not to come back.
    folder = RunFolder(service.folder.run_dir(run.id))
    events = run_events(service.runs, run.id, folder, int(last_event_id or 0), service.closed)
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")


@router.get("/{run_id}/timeline", response_model=TimelineDocument)
async def get_run_timeline(
    run_id: str,
    window: WindowQuery,
    service: ServiceDep,
    pools: PoolsDep,
    which: tasks.Side = "measured",
) -> Response:
    """Return a run's median step as measured, or as predicted for the device that it ran on."""
    run = await service.runs.get(run_id)
    if which == "measured":
        check_measured(run)
    folder, file = service.folder.run_dir(run.id), await service.plans.file(run.plan_id)
    return await pools.for_plan(file).respond(tasks.run_timeline, folder, file, which, window)


@router.get("/{run_id}/log", response_class=PlainTextResponse)
async def get_run_log(
    run_id: str,
    service: ServiceDep,
    offset: Annotated[
        int,
        Query(ge=0, le=2**40, description="Bytes to skip: the last reply's Next-Offset header."),
    ] = 0,
) -> Response:
    """Return what the run has printed so far."""
    run = await service.runs.get(run_id)
    text = await asyncio.to_thread(_read_log, service.folder.run_dir(run.id) / LOG, offset)
    return PlainTextResponse(text, headers={"Next-Offset": str(offset + len(text))})


def check_measured(run: Run) -> None:
    if run.result is None:
        raise ProblemError(
            "conflict",
            f"run {run.id} is {run.status}. Only a finished one has a measured timeline.",
        )


def _read_log(file: Path, offset: int) -> bytes:
    if not file.exists():
        return b""
    with file.open("rb") as log:
        log.seek(offset)
        return log.read(MAX_LOG_BYTES)
