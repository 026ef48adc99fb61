"""The middleware of every request: security checks and headers, metrics, error responses."""

import logging
import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipeloom.api.problems import ProblemError, as_problem, internal_problem, problem_response
from pipeloom.api.security import SECURITY_HEADERS, check_request
from pipeloom.api.service import Service
from pipeloom.simulator.base.errors import InputError

_log = logging.getLogger(__name__)


class RequestMiddleware:
    """Turns whatever a route raises into a problem document."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        metrics, began_s, response_started = self._service.metrics, time.perf_counter(), False

        async def send_with_headers(message: Message) -> None:
            nonlocal response_started
            if message["type"] == "http.response.start":
                response_started = True
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
                route = getattr(scope.get("route"), "path", "other")
                seconds = time.perf_counter() - began_s
                metrics.count_request(scope["method"], route, message["status"], seconds)
            await send(message)

        try:
            check_request(self._service.settings, scope["path"], Headers(scope=scope))
            return await self._app(scope, receive, send_with_headers)
        except ClientDisconnect:
            return None
        except (InputError, ProblemError) as error:
            problem = as_problem(error)
        except Exception as error:
            _log.exception("%s %r failed unexpectedly.", scope["method"], scope["path"])
            problem = internal_problem(error)
        metrics.problems.labels(problem.kind).inc()
        if not response_started:
            await problem_response(problem)(scope, receive, send_with_headers)
        return None
