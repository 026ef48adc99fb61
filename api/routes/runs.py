"""Routes that start runs, follow them, fetch their models, and cancel or delete them."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from pipeloom.api import examples
from pipeloom.api.archive import Archive
from pipeloom.api.limits import MAX_LOG_BYTES
from pipeloom.api.openapi import EVENTS_RESPONSE, binary_response, json_body, links_to
from pipeloom.api.problems import ProblemError
from pipeloom.api.routes.dependencies import JsonBody, PagingQuery, ServiceDep, WindowQuery
from pipeloom.api.routes.dispatch import PoolsDep
from pipeloom.api.routes.responses import TAR, ArchiveResponse, json_response
from pipeloom.api.runs.events import LAST_ID, run_events
from pipeloom.api.runs.record import expectation, has_model, run_records
from pipeloom.api.runs.request import MODEL_FOLDER, RunRequest, lora_keys
from pipeloom.api.schemas.stored import RunCheck, RunPage, RunReply
from pipeloom.api.service import Service
from pipeloom.api.store.runs import Run, Status
from pipeloom.api.workers import tasks
from pipeloom.simulator.engine.timeline_file import TimelineDocument
from pipeloom.simulator.slurm.job_folder import LOG

router = APIRouter(prefix="/v1/runs", tags=["runs"])

_RUN_OPERATIONS = ("get_run", "get_run_events", "get_run_log", "get_run_timeline", "cancel_run")
_RUN_BODY = json_body(RunRequest, examples.RUNS)


async def _request(document: JsonBody, service: ServiceDep, pools: PoolsDep) -> RunRequest:
    """Return the request, once the plan that it would run is stored."""
    request = RunRequest.parse(document)
    if request.resume is not None:
        request = request.continuing((await service.runs.get(request.resume)).request)
    assert request.plan_id is not None
    await service.plans.check_posted(request.plan_id)
    if keys := lora_keys(request.changed()):
        file = await service.plans.file(request.plan_id)
        made = await pools.for_plan(file).run(tasks.plan_with_lora, file, keys)
        await service.plans.add_variant(request.own_plan_id, request.plan_id, *made)
    return request


_RunBody = Annotated[RunRequest, Depends(_request)]


@router.post(
    "",
    status_code=202,
    response_model=RunReply,
    responses={202: links_to("run_id", *_RUN_OPERATIONS)},
    openapi_extra=_RUN_BODY,
)
async def create_run(
    request: _RunBody,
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
    run = await service.run_queue.submit(request, idempotency_key)
    return json_response(await _record(service, run), 202, f"/v1/runs/{run.id}")


@router.post("/check", response_model=RunCheck, openapi_extra=_RUN_BODY)
async def check_run(request: _RunBody, service: ServiceDep) -> Response:
    """Say what a run would take, or refuse it as POST /v1/runs would. Starts nothing."""
    need = await service.run_queue.admit(request)
    plan = await service.plans.summary(request.own_plan_id)
    return json_response({"ranks": need.ranks} | expectation(request.changed(), plan["step_ms"]))


@router.get("", response_model=RunPage)
async def list_runs(
    paging: PagingQuery,
    service: ServiceDep,
    status: Status | None = None,
    plan_id: str | None = None,
) -> Response:
    """List runs, newest first. Their results leave out the lists with an entry per step."""
    runs, next_cursor = await service.runs.page(paging, status, plan_id)
    items = await run_records(service.folder, *runs)
    return json_response({"items": items, "next_cursor": next_cursor})


@router.get("/{run_id}", response_model=RunReply)
async def get_run(run_id: str, service: ServiceDep) -> Response:
    """Return a run's status and, once it has ended, its result."""
    return json_response(await _record(service, await service.runs.get(run_id)))


@router.delete("/{run_id}", status_code=204)
async def delete_run(run_id: str, service: ServiceDep) -> None:
    """Delete a run that has ended, with its checkpoints and its model."""
    await service.usage.delete_run(run_id)


@router.get(
    "/{run_id}/model",
    response_class=StreamingResponse,
    responses=binary_response(TAR, "The files of a Hugging Face folder."),
)
async def get_run_model(run_id: str, service: ServiceDep) -> Response:
    """Download the model of a run that had `export`, and has succeeded."""
    async with service.usage.lock:
        run = await service.runs.get(run_id)
        if not await asyncio.to_thread(has_model, service.folder, run):
            raise ProblemError("conflict", _why_no_model(run))
        archive = await asyncio.to_thread(Archive, service.folder.run_dir(run.id) / MODEL_FOLDER)
    return ArchiveResponse(archive, f"model-{run.id}.tar")


@router.post("/{run_id}/cancel", response_model=RunReply)
async def cancel_run(run_id: str, service: ServiceDep) -> Response:
    """Cancel a queued or running run. Replies when none of its processes is left."""
    return json_response(await _record(service, await service.run_queue.cancel(run_id)))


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
    after_step = int(last_event_id or 0)
    events = run_events(service.runs, run.id, service.folder, after_step, service.closed)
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
    folder, file = service.folder.run_dir(run.id), await service.plans.file(run.own_plan_id)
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


async def _record(service: Service, run: Run) -> dict[str, Any]:
    [record] = await run_records(service.folder, run)
    return record


def _why_no_model(run: Run) -> str:
    if not run.request.get("export"):
        return (
            f"run {run.id} was not asked for a model. To export one from a checkpoint, post "
            f'{{"resume": "{run.id}", "export": true}} to /v1/runs.'
        )
    if run.status != "succeeded":
        return f"run {run.id} is {run.status}. Only one that has succeeded has a model."
    return f"the model of run {run.id} has left the data folder."


def _read_log(file: Path, offset: int) -> bytes:
    if not file.exists():
        return b""
    with file.open("rb") as log:
        log.seek(offset)
        return log.read(MAX_LOG_BYTES)
