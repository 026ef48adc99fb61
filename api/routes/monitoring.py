"""Routes for whatever watches the service."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from pipeloom.api.problems import ProblemError
from pipeloom.api.replies.catalogue import Health
from pipeloom.api.routes.inputs import TheService

router = APIRouter(tags=["monitoring"])


@router.get("/healthz")
async def health(service: TheService) -> Health:
    """Say that the service is up, or with 503 that it has found its database damaged.

    Needs no token, and waits for no worker.
    """
    if service.database.damage:
        raise ProblemError("damaged-database", service.database.damage)
    return Health(status="ok")


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: TheService) -> Response:
    """Report requests, queues, runs and the server's memory, for Prometheus."""
    tasks = {"quick": service.quick.admitted, "slow": service.slow.admitted}
    text = service.metrics.render(tasks, await service.runs.counts())
    return Response(text, media_type=CONTENT_TYPE_LATEST)
