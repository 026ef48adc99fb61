"""`pipeloom schema`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from pipeloom.cli.flags import JsonFlag
from pipeloom.simulator import Scenario
from pipeloom.simulator.base.storage import write_json


def command(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where to save it. Default: stdout.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print the JSON Schema of a scenario, for editors and validators."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schema |= Scenario.model_json_schema()
    if output is not None:
        write_json(output, schema)
    if as_json or output is None:
        print(json.dumps(schema, indent=None if as_json else 2))
