"""Routes that answer as the commands of the same names do, and store nothing."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from pipeloom.api import examples
from pipeloom.api.limits import MAX_UPLOAD_BYTES
from pipeloom.api.openapi import FILE_RESPONSE, TRACE_BODY, json_body
from pipeloom.api.routes.dependencies import (
    JsonBody,
    ScenarioBody,
    ServiceDep,
    WindowQuery,
    read_body,
)
from pipeloom.api.routes.dispatch import PoolsDep
from pipeloom.api.routes.responses import file_response
from pipeloom.api.schemas.catalogue import ConvertedConfig, Presets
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
from pipeloom.simulator.spec.scenario import Scenario

router = APIRouter(prefix="/v1", tags=["planning"])

SCENARIO_BODY = json_body(Scenario, examples.SCENARIOS)
_EITHER_MODE = json_body(Scenario, examples.SCENARIOS | examples.INFERENCE)

_Jobs = Annotated[bool, Query(description="Whether results list each rank's jobs.")]
Target = Annotated[
    str, Query(description="The format.", json_schema_extra={"enum": ["plan", *TARGETS]})
]


@router.post("/simulate", response_model=ResultReply | InferenceReply, openapi_extra=_EITHER_MODE)
async def simulate(scenario: ScenarioBody, pools: PoolsDep, jobs: _Jobs = True) -> Response:
    """Predict a training step or, with `mode: inference`, a generation."""
    return await pools.for_scenario(scenario).respond(tasks.simulation, scenario, jobs)


@router.post("/compare", response_model=ComparisonReply, openapi_extra=SCENARIO_BODY)
async def compare(
    scenario: ScenarioBody,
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
    pool = pools.for_scenario(scenario, len(names or SCHEDULES), with_auto)
    return await pool.respond(tasks.comparison, scenario, names, jobs)


@router.post("/timeline", response_model=TimelineDocument, openapi_extra=_EITHER_MODE)
async def timeline(scenario: ScenarioBody, window: WindowQuery, pools: PoolsDep) -> Response:
    """Predict every job, transfer, idle span and memory change of a step or a generation."""
    return await pools.for_scenario(scenario).respond(tasks.timeline, scenario, window)


@router.post(
    "/overlap", response_model=OverlapReply, openapi_extra=json_body(Scenario, examples.MODELLED)
)
async def overlap(
    scenario: ScenarioBody,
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
    return await pools.for_scenario(scenario, len(POLICIES)).respond(
        tasks.overlap, scenario, policy, window_us
    )


@router.post(
    "/search", response_model=SearchReply, openapi_extra=json_body(Scenario, examples.SEARCHES)
)
async def search(
    scenario: ScenarioBody,
    pools: PoolsDep,
    gpus: Annotated[
        int | None,
        Query(ge=1, le=MAX_GPUS, description=f"Default: {' × '.join(AXES)}.", examples=[8]),
    ] = None,
    framework: Annotated[
        str | None,
        Query(
            alias="for",
            description="Keep to plans that this framework can run.",
            json_schema_extra={"enum": [*FRAMEWORKS]},
        ),
    ] = None,
    top: Annotated[int, Query(ge=1, le=MAX_TOP, description="How many results to list.")] = 10,
) -> Response:
    """Find the best layouts and schedules. Keys that the scenario sets stay fixed."""
    return await pools.slow.respond(tasks.layout_search, scenario, gpus, framework, top)


@router.post(
    "/export", response_class=Response, responses=FILE_RESPONSE, openapi_extra=SCENARIO_BODY
)
async def export(scenario: ScenarioBody, to: Target, pools: PoolsDep) -> Response:
    """Download a scenario's plan, as a plan file or in another tool's format."""
    return file_response(await pools.for_scenario(scenario).run(tasks.exported, scenario, to))


@router.post("/analyze", response_model=AnalysisReply, openapi_extra=TRACE_BODY)
async def analyze(
    request: Request,
    window: WindowQuery,
    pools: PoolsDep,
    view: Annotated[bool, Query(include_in_schema=False)] = False,
) -> Response:
    """Explain a measured step from its Chrome or Kineto traces, which may be gzipped."""
    body = await read_body(request, MAX_UPLOAD_BYTES)
    content_type = request.headers.get("content-type", "")
    return await pools.slow.respond(
        tasks.analysis, content_type, body, window.given() if view else None
    )


@router.get("/presets", response_model=Presets)
async def presets(service: ServiceDep, pools: PoolsDep) -> Response:
    """List the names that a scenario can use, and what this machine can run."""
    return await pools.quick.respond(
        tasks.presets, service.machine, service.settings.max_file_bytes
    )


@router.post(
    "/models/from-config",
    response_model=ConvertedConfig,
    openapi_extra=json_body(None, examples.CONFIGS),
)
async def model_from_config(config: JsonBody, pools: PoolsDep) -> Response:
    """Turn a Hugging Face config.json into a scenario's inline `model`."""
    return await pools.quick.respond(tasks.inline_model, config)
