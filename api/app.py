"""The FastAPI application: routers, middleware and exception handlers."""

from functools import partial
from importlib.metadata import version
from typing import NoReturn

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from pipeloom.api.middleware import RequestMiddleware
from pipeloom.api.openapi import describe
from pipeloom.api.problems import routing_response
from pipeloom.api.routes import dashboard, decisions, files, monitoring, planning, plans, runs
from pipeloom.api.routes.dependencies import check_query
from pipeloom.api.service import Service
from pipeloom.simulator.base.errors import InputError


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="Pipeloom",
        summary="Simulate pipeline-parallel schedules, pick the best one, and run that plan.",
        version=version("pipeloom"),
        # FastAPI's two documentation pages load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        separate_input_output_schemas=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={
            HTTPException: _handle_http_error,
            RequestValidationError: _handle_validation_error,
        },
    )
    app.state.service = service
    for module in (planning, decisions, files, plans, runs):
        app.include_router(module.router, dependencies=[Depends(check_query)])
    app.include_router(monitoring.router)
    dashboard.mount(app)
    app.add_middleware(RequestMiddleware, service)
    app.openapi = partial(describe, app, service.settings)  # type: ignore[method-assign]
    return app


async def _handle_http_error(_: Request, error: HTTPException) -> Response:
    return routing_response(error)


async def _handle_validation_error(_: Request, error: RequestValidationError) -> NoReturn:
    first = error.errors()[0]
    key, cause = str(first["loc"][1]), first["msg"].removeprefix("Input ")
    raise InputError(f"{key}: {cause[0].lower()}{cause[1:]}.", key)
