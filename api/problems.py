"""Every error leaves the service as an RFC 9457 problem document. No input gets a 5xx."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from starlette.exceptions import HTTPException
from starlette.responses import Response

from pipeloom.simulator.base.errors import DiskFullError, InputError, LimitError

MEDIA_TYPE = "application/problem+json"
TYPE_PREFIX = "urn:pipeloom:problem:"

Kind = Literal[
    "unauthorized",
    "foreign-host",
    "foreign-origin",
    "not-found",
    "slow-body",
    "conflict",
    "body-too-large",
    "unsupported-body",
    "invalid-input",
    "over-limit",
    "key-reused",
    "too-large-for-machine",
    "time-limit",
    "internal",
    "busy",
    "damaged-database",
    "launcher-unavailable",
    "disk-full",
]
KINDS: dict[Kind, tuple[int, str]] = {
    "unauthorized": (401, "The bearer token is missing or wrong"),
    "foreign-host": (403, "The service does not go by this name"),
    "foreign-origin": (403, "Another site's page sent the request"),
    "not-found": (404, "Not found"),
    "slow-body": (408, "The body did not arrive"),
    "conflict": (409, "Not possible in the present state"),
    "body-too-large": (413, "The body is too large"),
    "unsupported-body": (415, "The body has the wrong form"),
    "invalid-input": (422, "The input is not valid"),
    "over-limit": (422, "The input is past a limit"),
    "key-reused": (422, "The idempotency key belongs to another request"),
    "too-large-for-machine": (422, "The plan is too large for this machine"),
    "time-limit": (422, "The work took too long"),
    "internal": (500, "The service failed on this request"),
    "busy": (429, "The queue is full"),
    "damaged-database": (503, "The database is damaged"),
    "launcher-unavailable": (503, "The cluster's controller does not answer"),
    "disk-full": (507, "The service's disk is full"),
}
_HEADERS: dict[int, dict[str, str]] = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
}


class ProblemDocument(BaseModel):
    """An error, as RFC 9457 describes it."""

    model_config = ConfigDict(
        use_attribute_docstrings=True,
        json_schema_extra={
            "examples": [
                {
                    "type": f"{TYPE_PREFIX}invalid-input",
                    "title": KINDS["invalid-input"][1],
                    "status": 422,
                    "detail": "unknown key 'micro_batchs'. Did you mean 'micro_batches'?",
                    "key": "micro_batchs",
                }
            ]
        },
    )

    type: str
    title: str
    status: int
    detail: str
    """The cause and the fix."""
    key: str | None = None
    """The dotted key or the query parameter to blame."""
    commands: dict[str, str] | None = None
    """For a plan too large for this machine: the `torchrun` and `slurm` commands to use."""


class ProblemError(Exception):
    """An error that only the service has. Bad input is an `InputError`, as everywhere."""

    def __init__(self, kind: Kind, detail: str, members: Mapping[str, Any] | None = None) -> None:
        super().__init__(kind, detail, members)  # All of them, so that it survives pickling.
        self.kind, self.detail, self.members = kind, detail, members or {}

    def __str__(self) -> str:
        return self.detail


def internal_problem(error: BaseException) -> ProblemError:
    return ProblemError(
        "internal",
        f"unexpected {type(error).__name__}. The input may be fine; the server's log has more.",
    )


def as_problem(error: ProblemError | InputError) -> ProblemError:
    if isinstance(error, DiskFullError):
        return ProblemError("disk-full", str(error))
    if isinstance(error, InputError):
        kind: Kind = "over-limit" if isinstance(error, LimitError) else "invalid-input"
        return ProblemError(kind, str(error), {"key": error.key} if error.key else None)
    return error


def problem_response(problem: ProblemError) -> Response:
    status, title = KINDS[problem.kind]
    document = {"type": TYPE_PREFIX + problem.kind, "title": title, "detail": problem.detail}
    return _response(status, document | dict(problem.members), _HEADERS.get(status))


def routing_response(error: HTTPException) -> Response:
    """Reword the router's own errors: an unknown path, or a method that a path does not take."""
    title = HTTPStatus(error.status_code).phrase
    detail = f"{title.lower()}. /openapi.json lists the routes and their methods."
    document = {"type": "about:blank", "title": title, "detail": detail}
    return _response(error.status_code, document, error.headers)


def _response(status: int, document: dict[str, Any], headers: Mapping[str, str] | None) -> Response:
    return Response(json.dumps(document | {"status": status}), status, headers, MEDIA_TYPE)
