"""An export's options as query parameters, one for each field of `ExportOptions`."""

from inspect import Parameter, Signature
from typing import Annotated, Any, get_args, get_origin

from fastapi import Depends, Query

from pipeloom.simulator.base.documents import parse_json
from pipeloom.simulator.formats.export_options import ExportOptions

_FIELDS = ExportOptions.model_fields
_AS_JSON = {
    key
    for key, field in _FIELDS.items()
    if {dict, list, tuple} & {get_origin(member) for member in get_args(field.annotation)}
}


async def _options(**given: str | None) -> dict[str, Any]:
    return {
        key: parse_json(text, key) if key in _AS_JSON else text
        for key, text in given.items()
        if text is not None
    }


def _parameter(key: str) -> Parameter:
    description = "Those of the command, as JSON." if key in _AS_JSON else _FIELDS[key].description
    query = Query(None, max_length=4096, description=description)
    return Parameter(key, Parameter.KEYWORD_ONLY, default=query, annotation=str | None)


_options.__signature__ = Signature([*map(_parameter, _FIELDS)])  # type: ignore[attr-defined]

ExportQuery = Annotated[dict[str, Any], Depends(_options)]
