"""`pipeloom export`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.output import console, print_json
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator import simulate_inference
from pipeloom.simulator.base.storage import write_atomically
from pipeloom.simulator.formats.chrome_trace import chrome_trace
from pipeloom.simulator.formats.targets import TARGETS, export, find_target
from pipeloom.simulator.planning.memory_warning import memory_warnings

TargetOption = Annotated[str, typer.Option("--to", metavar="TARGET", help=", ".join(TARGETS) + ".")]
OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", help="The file to write. Default: stdout.")
]


@takes_scenario("A scenario file or a saved plan. Flags override a scenario.")
def command(
    source: ScenarioInput, to: TargetOption, output: OutputOption = None, as_json: JsonFlag = False
) -> None:
    """Write a plan for torch, Megatron, Paddle, Slurm or Perfetto."""
    target = find_target(to).name
    if target == "trace" and source.is_inference:
        result = simulate_inference(source.scenario())
        notes = memory_warnings(result.setup, result.peak_memory_gib)
        text = json.dumps(chrome_trace(result.timeline, "Inference", notes=notes)) + "\n"
    else:
        text, notes = export(source.plan(), target)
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
