"""Routes that answer as the commands of the same names do, and store nothing."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from pipeloom.api import examples
from pipeloom.api.limits import MAX_UPLOAD_BYTES
from pipeloom.api.openapi import FILE_RESPONSE, TRACE_BODY, json_body, scenario_body
from pipeloom.api.routes.dependencies import (
    JsonBody,
    ServiceDep,
    WindowQuery,
    read_body,
)
from pipeloom.api.routes.dispatch import PoolsDep
from pipeloom.api.routes.export_query import ExportQuery
from pipeloom.api.routes.inputs import InputBody, ReaderDep
from pipeloom.api.routes.responses import file_response, json_response, notes_header
from pipeloom.api.schemas.catalogue import ConvertedConfig, ImportedScenario, Presets
from pipeloom.api.schemas.results import (
    AnalysisReply,
    ComparisonReply,
    InferenceReply,
    OverlapReply,
    ResultReply,
    SearchReply,
)
from pipeloom.api.workers import tasks
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import MAX_AMOUNT, MAX_GPUS
from pipeloom.simulator.engine.timeline_file import TimelineDocument
from pipeloom.simulator.formats.targets import TARGETS
from pipeloom.simulator.planning.overlap.paddle import WINDOW_US
from pipeloom.simulator.results.overlap_report import POLICIES, policy_named
from pipeloom.simulator.schedules import AUTO, SCHEDULES
from pipeloom.simulator.searching import MAX_TOP
from pipeloom.simulator.spec.framework_limits import FRAMEWORKS
from pipeloom.simulator.spec.mesh import AXES

router = APIRouter(prefix="/v1", tags=["planning"])

SCENARIO_BODY = scenario_body(examples.SCENARIOS)
_EITHER_MODE = scenario_body(examples.SCENARIOS | examples.INFERENCE)

_Jobs = Annotated[bool, Query(description="Whether results list each rank's jobs.")]
RunsOn = Annotated[
    str | None,
    Query(
        alias="for",
        description="Keep to plans that this framework can run.",
        json_schema_extra={"enum": [*FRAMEWORKS]},
    ),
]
Target = Annotated[
    str, Query(description="The format.", json_schema_extra={"enum": ["plan", *TARGETS]})
]


@router.post("/simulate", response_model=ResultReply | InferenceReply, openapi_extra=_EITHER_MODE)
async def simulate(given: InputBody, pools: PoolsDep, jobs: _Jobs = True) -> Response:
    """Predict a training step or, with `mode: inference`, a generation."""
    return await pools.for_input(given).respond(tasks.simulation, given.source, jobs)


@router.post("/compare", response_model=ComparisonReply, openapi_extra=SCENARIO_BODY)
async def compare(
    given: InputBody,
    pools: PoolsDep,
    service: ServiceDep,
    schedules: Annotated[
        str | None,
        Query(
            max_length=4096,
            description="Names, with commas between them. Default: all but Auto.",
            examples=["1F1B,ZBH1"],
        ),
    ] = None,
    jobs: _Jobs = True,
) -> Response:
    """Rank schedules: those that fit first, then the fastest."""
    names = None if schedules is None else [*filter(None, map(str.strip, schedules.split(",")))]
    for name in names or ():
        service.folder.locate(name, "schedules")
    with_auto = AUTO.lower() in map(str.lower, names or ())
    pool = pools.for_scenario(given.scenario, len(names or SCHEDULES), with_auto)
    return await pool.noting(given.notes).respond(tasks.comparison, given.scenario, names, jobs)


@router.post("/timeline", response_model=TimelineDocument, openapi_extra=_EITHER_MODE)
async def timeline(given: InputBody, window: WindowQuery, pools: PoolsDep) -> Response:
    """Predict every job, transfer, idle span and memory change of a step or a generation."""
    shown = await pools.for_input(given).run(tasks.timeline, given.source, window)
    return Response(shown, headers=notes_header(given.notes), media_type="application/json")


@router.post(
    "/overlap", response_model=OverlapReply, openapi_extra=scenario_body(examples.MODELLED)
)
async def overlap(
    given: InputBody,
    pools: PoolsDep,
    policy: Annotated[str, Query(json_schema_extra={"enum": [*POLICIES]})] = "best",
    window_us: Annotated[
        float | None,
        Query(ge=0, le=MAX_AMOUNT, description="Forward work under a collective, for paddle."),
    ] = None,
) -> Response:
    """Cut a backward and the next forward so that collectives run under compute."""
    if policy_named(policy) != "paddle" and window_us is not None:
        raise InputError("window_us belongs to policy paddle alone.", "window_us")
    window_us = WINDOW_US if window_us is None else window_us
    pool = pools.for_scenario(given.scenario, len(POLICIES)).noting(given.notes)
    return await pool.respond(tasks.overlap, given.scenario, policy, window_us)


@router.post("/search", response_model=SearchReply, openapi_extra=scenario_body(examples.SEARCHES))
async def search(
    document: JsonBody,
    reader: ReaderDep,
    pools: PoolsDep,
    gpus: Annotated[
        int | None,
        Query(ge=1, le=MAX_GPUS, description=f"Default: {' × '.join(AXES)}.", examples=[8]),
    ] = None,
    framework: RunsOn = None,
    top: Annotated[int, Query(ge=1, le=MAX_TOP, description="How many results to list.")] = 10,
) -> Response:
    """Find the best layouts and schedules. Keys that the scenario sets stay fixed."""
    given = await reader.read(document, any_gpus=gpus is not None)
    pool = pools.slow.noting(given.notes)
    return await pool.respond(tasks.layout_search, given.scenario, gpus, framework, top)


@router.post(
    "/export", response_class=Response, responses=FILE_RESPONSE, openapi_extra=SCENARIO_BODY
)
async def export(given: InputBody, to: Target, options: ExportQuery, pools: PoolsDep) -> Response:
    """Download a scenario's plan, as a plan file or in another tool's format."""
    download = await pools.for_input(given).run(tasks.exported, given.source, to, options)
    return file_response(download, given.notes)


@router.post("/analyze", response_model=AnalysisReply, openapi_extra=TRACE_BODY)
async def analyze(
    request: Request,
    window: WindowQuery,
    pools: PoolsDep,
    pp: Annotated[int | None, Query(description="Pipeline ranks, if traces do not tell.")] = None,
    tp: Annotated[int | None, Query(description="Consecutive ranks that share each job.")] = None,
    layers: Annotated[int | None, Query(description="The model's, for a proposed split.")] = None,
    view: Annotated[bool, Query(include_in_schema=False)] = False,
) -> Response:
    """Explain a measured step from its Chrome or Kineto traces, which may be gzipped."""
    body = await read_body(request, MAX_UPLOAD_BYTES)
    content_type = request.headers.get("content-type", "")
    return await pools.slow.respond(
        tasks.analysis, content_type, body, window.given() if view else None, (pp, tp, layers)
    )


@router.get("/presets", response_model=Presets)
async def presets(service: ServiceDep, pools: PoolsDep) -> Response:
    """List the names that a scenario can use, and what this machine can run."""
    return await pools.quick.respond(
        tasks.presets, service.machine, service.settings.max_file_bytes
    )


@router.post(
    "/scenarios/from-file",
    response_model=ImportedScenario,
    openapi_extra=json_body(None, examples.IMPORTS),
)
async def scenario_from_file(given: InputBody) -> Response:
    """Return the scenario in the `file` that the body names, without simulating it."""
    return json_response({"scenario": given.scenario.to_dict(), "notes": given.notes})


@router.post(
    "/models/from-config",
    response_model=ConvertedConfig,
    openapi_extra=json_body(None, examples.CONFIGS),
)
async def model_from_config(config: JsonBody, pools: PoolsDep) -> Response:
    """Turn a Hugging Face config.json into a scenario's inline `model`."""
    return await pools.quick.respond(tasks.inline_model, config)
