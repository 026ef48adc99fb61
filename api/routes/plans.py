"""Routes that store plans, read them back and delete them."""

from fastapi import APIRouter, Request, Response

from pipeloom.api.openapi import FILE_RESPONSE, links_to
from pipeloom.api.routes.dependencies import PagingQuery, ServiceDep, WindowQuery
from pipeloom.api.routes.dispatch import PoolsDep
from pipeloom.api.routes.export_query import ExportQuery
from pipeloom.api.routes.inputs import ReaderDep
from pipeloom.api.routes.planning import SCENARIO_BODY, Target
from pipeloom.api.routes.responses import file_response, json_response
from pipeloom.api.schemas.stored import PlanPage, PlanWithFile, StoredPlan
from pipeloom.api.workers import tasks
from pipeloom.simulator.engine.timeline_file import TimelineDocument

router = APIRouter(prefix="/v1/plans", tags=["plans"])


@router.post(
    "",
    status_code=201,
    response_model=StoredPlan,
    responses={201: links_to("plan_id", "get_plan", "get_plan_timeline", "export_plan")},
    openapi_extra=SCENARIO_BODY,
)
async def create_plan(
    request: Request, reader: ReaderDep, service: ServiceDep, pools: PoolsDep
) -> Response:
    """Store a saved plan for runs, or make a scenario's and store that."""
    given = await reader.read_large(request)
    made = await pools.for_input(given).run(tasks.new_plan, given.source, given.notes)
    plan = await service.plans.add(made.file, made.summary)
    return json_response(plan, 201, f"/v1/plans/{plan['id']}")


@router.get("", response_model=PlanPage)
async def list_plans(paging: PagingQuery, service: ServiceDep) -> Response:
    """List stored plans, newest first."""
    return json_response((await service.plans.page(paging))._asdict())


@router.get("/{plan_id}", response_model=PlanWithFile)
async def get_plan(plan_id: str, service: ServiceDep) -> Response:
    """Return a stored plan and its prediction."""
    summary, file = await service.plans.summary(plan_id), await service.plans.file(plan_id)
    # The file may be many megabytes, so it is spliced in unparsed.
    body = b"".join([tasks.encode(summary).removesuffix(b"}"), b',"plan":', file, b"}"])
    return Response(body, media_type="application/json")


@router.delete("/{plan_id}", status_code=204)
async def delete_plan(plan_id: str, service: ServiceDep) -> None:
    """Delete a stored plan, once its runs have been deleted."""
    await service.usage.delete_plan(plan_id)


@router.get("/{plan_id}/timeline", response_model=TimelineDocument)
async def get_plan_timeline(
    plan_id: str, window: WindowQuery, service: ServiceDep, pools: PoolsDep
) -> Response:
    """Predict a stored plan's step."""
    file = await service.plans.file(plan_id)
    return await pools.for_plan(file).respond(tasks.timeline, file, window)


@router.get("/{plan_id}/export", response_class=Response, responses=FILE_RESPONSE)
async def export_plan(
    plan_id: str, to: Target, options: ExportQuery, service: ServiceDep, pools: PoolsDep
) -> Response:
    """Download a stored plan, as a plan file or in another tool's format."""
    file = await service.plans.file(plan_id)
    return file_response(await pools.for_plan(file).run(tasks.exported, file, to, options))
