"""`pipeloom export`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.output import console, print_json
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator import simulate_inference
from pipeloom.simulator.base.schema import normal_key
from pipeloom.simulator.base.storage import write_atomically
from pipeloom.simulator.formats.chrome_trace import chrome_trace
from pipeloom.simulator.formats.export_options import ExportOptions
from pipeloom.simulator.formats.targets import TARGETS, export, find_target, read_options
from pipeloom.simulator.planning.memory_warning import memory_warnings

TargetOption = Annotated[str, typer.Option("--to", metavar="TARGET", help=", ".join(TARGETS) + ".")]
OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", help="The file to write. Default: stdout.")
]


def _flag(key: str, metavar: str = "TEXT") -> Any:
    description = ExportOptions.model_fields[key].description
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Target")


@takes_scenario("A scenario file or a saved plan. Flags override a scenario.")
def command(
    source: ScenarioInput,
    to: TargetOption,
    output: OutputOption = None,
    job_name: Annotated[str | None, _flag("job_name")] = None,
    image: Annotated[str | None, _flag("image")] = None,
    volume_claim: Annotated[str | None, _flag("volume_claim")] = None,
    run_option: Annotated[list[str] | None, _flag("run_options", "KEY=VALUE")] = None,
    paddle_version: Annotated[str | None, _flag("paddle_version", "VERSION")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a plan for Megatron, torchtitan, torch, Paddle, Slurm, Kubernetes or Perfetto."""
    target = find_target(to).name
    options: dict[str, object] = {"job_name": job_name, "image": image}
    options |= {"volume_claim": volume_claim, "paddle_version": paddle_version}
    options["run_options"] = _run_options(run_option) if run_option else None
    read_options(TARGETS[target], options)
    if target == "trace" and source.is_inference:
        result = simulate_inference(source.scenario())
        notes = memory_warnings(result.setup, result.peak_memory_gib)
        text = json.dumps(chrome_trace(result.timeline, "Inference", notes=notes)) + "\n"
    else:
        text, notes = export(source.plan(), target, **options)
    if output is not None:
        write_atomically(output, text)
    for note in notes:
        console("stderr").print(f"Note: {note}", soft_wrap=True)
    if as_json:
        place = {"text": text} if output is None else {"file": str(output)}
        print_json({"target": target, **place, "notes": notes})
    elif output is None:
        sys.stdout.write(text)
    else:
        console("stderr").print(f"Wrote {output}", soft_wrap=True)


def _run_options(pairs: list[str]) -> dict[str, object]:
    """A key alone turns a switch on, and a repeated key makes a list."""
    values: dict[str, list[object]] = {}
    for key, equals, value in (pair.partition("=") for pair in pairs):
        values.setdefault(normal_key(key.lstrip("-")), []).append(value if equals else True)
    return {key: listed if listed[1:] else listed[0] for key, listed in values.items()}
