"""`pipeloom plan`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.output import log, print_json, say
from pipeloom.cli.results import say_notes
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator import make_plan, save_plan, simulate
from pipeloom.simulator.base.wording import duration
from pipeloom.simulator.plan.plan_file import plan_to_dict
from pipeloom.simulator.results.summary import outlook
from pipeloom.simulator.results.verdict import shortfall, tight_warning


@takes_scenario()
def command(
    source: ScenarioInput,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where to save it. Default: stdout.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a scenario's plan: every rank's jobs and transfers, ready to run."""
    plan = make_plan(source.scenario())
    if output is not None:
        save_plan(plan, output)
    if as_json or output is None:
        print_json(plan_to_dict(plan))
        for note in plan.notes:
            log(f"Note: {note}")
        return
    result, setup = simulate(plan), plan.setup
    say(
        f"Wrote {output}: {setup.schedule} on {setup.pp} ranks with {setup.micro_batches} "
        f"micro-batches, predicted at {duration(result.step_ms)} a step."
    )
    for sentence in outlook(result):
        say(sentence)
    say_notes(result.notes)
    if result.fit == "tight":
        say_notes([tight_warning(result)])
    elif not result.fits:
        say_notes([f"It does not fit: {shortfall(result)}"])
