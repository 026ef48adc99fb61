"""The health check and the metrics."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from pipeloom.api.problems import ProblemError
from pipeloom.api.routes.dependencies import ServiceDep
from pipeloom.api.schemas.catalogue import Health

router = APIRouter(tags=["monitoring"])


@router.get("/healthz")
async def health(service: ServiceDep) -> Health:
    """Say that the service is up, or with 503 that it has found its database damaged.

    Needs no token, and waits for no worker.
    """
    if service.database.damage:
        raise ProblemError("damaged-database", service.database.damage)
    return Health(status="ok")


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: ServiceDep) -> Response:
    """Report requests, queues, runs and the server's memory, for Prometheus."""
    tasks = {"quick": service.quick_pool.pending, "slow": service.slow_pool.pending}
    text = service.metrics.render(tasks, await service.runs.counts())
    return Response(text, media_type=CONTENT_TYPE_LATEST)
