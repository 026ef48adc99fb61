"""`pipeloom size`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Group
from rich.table import Table

from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.output import console, log, print_json, say, table
from pipeloom.cli.results import budget_titles, say_notes
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator.base.wording import duration, memory, percent
from pipeloom.simulator.results.summary import budget_figures
from pipeloom.simulator.spec.gpu_list import read_counts

if TYPE_CHECKING:  # Searching loads NumPy, which `--help` should not wait for.
    from pipeloom.simulator import Sizing


@takes_scenario("A scenario file. Its keys, and those given as flags, stay fixed.")
def command(
    source: ScenarioInput,
    gpus: Annotated[
        str | None,
        typer.Option(
            metavar="16,32,64", help="The counts to show. Default: the fewest, and some doublings."
        ),
    ] = None,
    days: Annotated[
        float | None, typer.Option(help="A deadline for the scenario's tokens.")
    ] = None,
    runs_on: Annotated[
        str | None, typer.Option("--for", metavar="NAME", help="As for search.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the fewest GPUs that fit or meet a deadline, and the days and cost on each count."""
    from pipeloom.simulator import size
    from pipeloom.simulator.sizing.answer import label_of

    found = size(
        source.for_search(True, runs_on).scenario(),
        None if gpus is None else read_counts(gpus, "--gpus"),
        days=days,
        framework=runs_on,
        progress=lambda count: log(f"Searching on {count:,} GPU{'s' * (count > 1)}"),
    )
    if as_json:
        print_json(found.to_dict())
        return
    if found.sizes:
        setup = found.sizes[0].setup
        what = setup.model_name or "Inline model"
        say(f"{what} on {setup.device.name}, {setup.seq_len:,} tokens a sequence", "bold")
        console().print(Group("", _sizes_table(found), ""))
    for result in found.sizes:
        say(f"{result.setup.gpus:,}: {label_of(result)}", "dim")
    for count, reason in found.skipped:
        say(f"Skipped {count:,}: {reason}", "dim")
    say_notes(found.notes)
    say(found.verdict, "bold")


def _sizes_table(found: "Sizing") -> Table:
    budget = budget_titles(found.sizes[0])
    shown = table("GPUs", "Batch", "Step", "Tokens/s", "MFU", *budget, "Peak memory", "Fit")
    for result in found.sizes:
        shown.add_row(
            f"{result.setup.gpus:,}",
            f"{result.setup.global_batch_size:,}",
            duration(result.step_ms),
            f"{result.tokens_per_s:,.0f}",
            percent(result.mfu or 0.0),
            *budget_figures(result).values(),
            memory(max(result.peak_memory_gib)),
            result.fit,
            style="bold" if result is found.best else None if result.fits else "dim",
        )
    return shown
