"""The dashboard's files, and its views. Views change with the page, so OpenAPI leaves them out."""

from typing import Any

from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from pydantic import Field

from pipeloom.api.routes.dependencies import JsonBody, ServiceDep, WindowQuery, parse_scenario
from pipeloom.api.routes.dispatch import PoolsDep
from pipeloom.api.routes.runs import check_measured
from pipeloom.api.workers import tasks
from pipeloom.simulator.base.schema import Schema
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.web.assets import STATIC_DIR, plotly_path
from pipeloom.web.typed_keys import without_mistakes

_router = APIRouter(include_in_schema=False)

_SLOW_VIEWS = ("search", "size", "sweep")
_NO_CACHE = {"Cache-Control": "no-cache"}  # Or a browser would mix old files with an upgrade's.


class _ViewRequest(Schema):
    scenario: dict[str, Any] = Field(default_factory=dict)
    options: dict[str, Any] = Field(default_factory=dict)
    plan_id: str | None = None


class _Files(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers.update(_NO_CACHE)
        return response


def mount(app: FastAPI) -> None:
    app.include_router(_router)
    app.mount("/static", _Files(directory=STATIC_DIR))


@_router.get("/")
async def page() -> Response:
    return FileResponse(STATIC_DIR / "index.html", headers=_NO_CACHE)


@_router.get("/static/plotly.min.js")
async def plotly() -> Response:
    headers = {"Cache-Control": "max-age=3600"}
    return FileResponse(plotly_path(), headers=headers, media_type="text/javascript")


@_router.post("/v1/views/form")
async def form(document: JsonBody, service: ServiceDep, pools: PoolsDep) -> Response:
    """The one view that takes a scenario with mistakes in it."""
    asked = _ViewRequest.parse(document)
    valid, problems = without_mistakes(asked.scenario, Scenario.parse, {})
    scenario = await parse_scenario(valid.to_dict() if valid else asked.scenario, service)
    pool = pools.for_scenario(Scenario(model=scenario.model))  # It only looks the model up.
    options = asked.options | {"problems": problems}
    return await pool.respond(tasks.dashboard_view, "form", scenario, options, None)


@_router.post("/v1/views/{name}")
async def view(name: str, document: JsonBody, service: ServiceDep, pools: PoolsDep) -> Response:
    asked = _ViewRequest.parse(document)
    scenario = await parse_scenario(asked.scenario, service)
    pool = pools.slow if name in _SLOW_VIEWS else pools.for_scenario(scenario, len(SCHEDULES))
    file = None if asked.plan_id is None else await service.plans.file(asked.plan_id)
    return await pool.respond(tasks.dashboard_view, name, scenario, asked.options, file)


@_router.get("/v1/runs/{run_id}/view")
async def run_view(
    run_id: str, window: WindowQuery, service: ServiceDep, pools: PoolsDep
) -> Response:
    run = await service.runs.get(run_id)
    check_measured(run)
    folder, file = service.folder.run_dir(run.id), await service.plans.file(run.own_plan_id)
    options = window.given() | {"rehearsal": bool(run.request.get("rehearse"))}
    return await pools.for_plan(file).respond(tasks.dashboard_run_view, folder, file, options)
