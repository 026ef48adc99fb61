"""What the OpenAPI document needs beyond the routes' signatures.

Routes read their own bodies, since FastAPI's parser takes duplicate keys and NaN and knows no
limits. So the bodies are described here.
"""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from pipeloom.api.examples import Examples
from pipeloom.api.problems import MEDIA_TYPE, ProblemDocument
from pipeloom.api.security import is_public
from pipeloom.api.settings import Settings
from pipeloom.simulator.formats.targets import TARGETS
from pipeloom.simulator.spec.scenario import Scenario

Responses = dict[int | str, dict[str, Any]]

_SCHEMAS = "#/components/schemas/"
_BINARY = {"type": "string", "format": "binary"}

TRACE_BODY = {
    "requestBody": {
        "required": True,
        "description": "A form with a part for each trace, under any field name. Or one trace.",
        "content": {
            "multipart/form-data": {
                "schema": {
                    "type": "object",
                    "properties": {"traces": {"type": "array", "items": _BINARY}},
                }
            },
            "application/octet-stream": {"schema": _BINARY},
        },
    }
}
UPLOAD_BODY = {
    "requestBody": {
        "required": True,
        "description": "The file, within the `max_file_bytes` of /v1/presets.",
        "content": {"application/octet-stream": {"schema": _BINARY}},
    }
}
FILE_RESPONSE: Responses = {
    200: {
        "description": "The file, under the name in Content-Disposition.",
        "headers": {
            "Pipeloom-Notes": {
                "description": "A JSON list of what to know before using the file, if anything.",
                "schema": {"type": "string"},
            }
        },
        "content": {target.media_type: {} for target in TARGETS.values()},
    }
}
EVENTS_RESPONSE: Responses = {
    200: {
        "description": "Server-sent events, up to the run's final status.",
        "content": {
            "text/event-stream": {
                "example": 'id: 1\nevent: step\ndata: {"step": 1, "step_ms": 41.2, "loss": 5.5}\n\n'
            }
        },
    },
    204: {"description": "Last-Event-ID names the last event."},
}


def json_body(model: type[BaseModel] | None, examples: Examples) -> dict[str, Any]:
    """Return a route's `openapi_extra`. The model must also be a part of some reply."""
    content = {
        "schema": {"$ref": _SCHEMAS + model.__name__} if model else {"type": "object"},
        "examples": {
            name: {"summary": summary, "value": value}
            for name, (summary, value) in examples.items()
        },
    }
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


def own_body(model: type[BaseModel], examples: Examples) -> dict[str, Any]:
    """Like `json_body`, for a model that no reply has and that has none inside it."""
    body = json_body(None, examples)
    body["requestBody"]["content"]["application/json"]["schema"] = model.model_json_schema()
    return body


def scenario_body(examples: Examples) -> dict[str, Any]:
    body = json_body(Scenario, examples)
    body["requestBody"]["description"] = (
        "A scenario or a saved plan. Or `file` (with `approximate`) or `plan_id`, which name one, "
        "and any scenario keys to override."
    )
    return body


def binary_response(media_type: str, description: str) -> Responses:
    return {200: {"description": description, "content": {media_type: {"schema": _BINARY}}}}


def links_to(parameter: str, *operations: str) -> dict[str, Any]:
    """Say which operations take the `id` in a reply."""
    passed = {parameter: "$response.body#/id"}
    return {"links": {name: {"operationId": name, "parameters": passed} for name in operations}}


def describe(app: FastAPI, settings: Settings) -> dict[str, Any]:
    """Return FastAPI's document, with problem documents in place of its own errors."""
    document = FastAPI.openapi(app)
    schemas = document["components"]["schemas"]
    for name in ("HTTPValidationError", "ValidationError"):
        schemas.pop(name, None)
    schemas["ProblemDocument"] = ProblemDocument.model_json_schema()
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["4XX"] = {
                "description": "What was wrong, and how to fix it.",
                "content": {MEDIA_TYPE: {"schema": {"$ref": f"{_SCHEMAS}ProblemDocument"}}},
            }
            if settings.token is not None and not is_public(path):
                operation["security"] = [{"token": []}]
    return document
