"""`size`, `diff` and `calibrate`, which answer as the commands do and store nothing."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from pipeloom.api import examples
from pipeloom.api.openapi import own_body, scenario_body
from pipeloom.api.problems import ProblemError
from pipeloom.api.routes.dependencies import JsonBody, ServiceDep
from pipeloom.api.routes.dispatch import PoolsDep
from pipeloom.api.routes.inputs import ReaderDep
from pipeloom.api.routes.planning import RunsOn
from pipeloom.api.schemas.bodies import CalibrationRequest, DiffRequest
from pipeloom.api.schemas.decisions import CalibrationReply, DiffReply, SizeReply
from pipeloom.api.service import Service
from pipeloom.api.workers import tasks
from pipeloom.api.workers.calibration import calibration
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import input_errors
from pipeloom.simulator.spec.gpu_list import read_counts

router = APIRouter(prefix="/v1", tags=["planning"])


@router.post("/size", response_model=SizeReply, openapi_extra=scenario_body(examples.SIZES))
async def size(
    document: JsonBody,
    reader: ReaderDep,
    pools: PoolsDep,
    gpus: Annotated[
        str | None,
        Query(
            max_length=4096,
            description="Counts, with commas between them. Default: the fewest, and doublings.",
            examples=["16,32,64"],
        ),
    ] = None,
    days: Annotated[
        float | None, Query(description="A deadline for the scenario's `tokens`.")
    ] = None,
    framework: RunsOn = None,
) -> Response:
    """Find the fewest GPUs that fit or meet a deadline, and the days and cost on each count."""
    counts = None if gpus is None else read_counts(gpus, "gpus")
    given = await reader.read(document, any_gpus=True)
    pool = pools.slow.noting(given.notes)
    return await pool.respond(tasks.sizing, given.scenario, counts, days, framework)


@router.post("/diff", response_model=DiffReply, openapi_extra=own_body(DiffRequest, examples.DIFFS))
async def diff(document: JsonBody, reader: ReaderDep, pools: PoolsDep) -> Response:
    """Explain why one layout is slower or larger than another, part by part."""
    sides = []
    for side, body in DiffRequest.parse(document):
        with input_errors(side.upper()):
            sides.append(await reader.read(body))
    a, b = sides
    is_slow = pools.slow.pool in (pools.for_input(a).pool, pools.for_input(b).pool)
    pool = (pools.slow if is_slow else pools.quick).noting([*a.notes, *b.notes])
    return await pool.respond(tasks.difference, a.source, b.source)


@router.post(
    "/calibrate",
    response_model=CalibrationReply,
    openapi_extra=own_body(CalibrationRequest, examples.CALIBRATIONS),
)
async def calibrate(document: JsonBody, service: ServiceDep, pools: PoolsDep) -> Response:
    """Learn a cluster and its software from measured runs, and return its device file."""
    asked, folder = CalibrationRequest.parse(document), service.folder
    for key, name in (("device", asked.device), ("framework", asked.framework)):
        if isinstance(name, str):
            await asyncio.to_thread(folder.locate, name, key)
    runs = [await _measured_runs(service, each) for each in asked.runs]
    return await pools.slow.respond(calibration, folder, runs, asked.device, asked.framework)


async def _measured_runs(service: Service, given: str | dict[str, Any]) -> str | dict[str, Any]:
    """Return a row as it is, and for a run's id or a file's name its path in the data folder."""
    if not isinstance(given, str):
        return given
    with suppress(ProblemError):
        run = await service.runs.get(given)
        return str(service.folder.run_dir(run.id).relative_to(service.folder.root))
    if not await asyncio.to_thread(service.folder.has_file, given, "runs"):
        raise InputError(f"runs: '{given[:200]}' is neither a run's id nor a file's name.", "runs")
    return given
