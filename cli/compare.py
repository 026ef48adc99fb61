"""`pipeloom compare`."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Group

from pipeloom.cli.chart import LEGEND, timeline_chart
from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.output import console, log, say, with_input_notes
from pipeloom.cli.progress import progress_bar
from pipeloom.cli.results import heading, results_table, say_notes
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator import Comparison, Scenario, compare
from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.base.storage import write_atomically
from pipeloom.simulator.results.summary import outlook
from pipeloom.simulator.schedules import AUTO
from pipeloom.simulator.spec.resolver import resolve

_CHARTS = 3
_QUICK_PASSES = 4_096  # Stages × micro-batches.


@takes_scenario()
@gc_paused()
def command(
    source: ScenarioInput,
    schedules: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Default: every named schedule, and the scenario's own."),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(help="Also write the figures as one self-contained page.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Rank schedules for one scenario, and say which to pick."""
    names = None if schedules is None else filter(None, map(str.strip, schedules.split(",")))
    scenario = source.scenario()
    with _progress("Comparing", scenario) as report:
        comparison = compare(scenario, names, progress=report)
    if html is not None:
        from pipeloom.web.report import comparison_report

        with _progress("Drawing", scenario) as report:
            write_atomically(html, comparison_report(comparison, report))
        log(f"Wrote {html}")
    if as_json:
        _print_json(comparison)
    else:
        print_comparison(comparison)


@contextmanager
def _progress(title: str, scenario: Scenario) -> Iterator[Callable[[int, int], None]]:
    """Show no progress for work that ends within a second or so."""
    setup = resolve(scenario)
    if setup.stage_count * setup.micro_batches <= _QUICK_PASSES and setup.schedule != AUTO:
        yield lambda *_: None
        return
    with progress_bar(title) as show:
        yield lambda done, total: show(done / total, f"{total} schedules")


def _print_json(comparison: Comparison) -> None:
    """Print `to_dict()`, with the names of only one result's jobs in memory at a time."""
    document = with_input_notes(comparison.to_dict(jobs=False))
    for entry, result in zip(document["results"], comparison.results):
        entry["jobs"] = result
    print(json.dumps(document, allow_nan=False, default=attrgetter("jobs")))


def print_comparison(comparison: Comparison) -> None:
    out, results = console(), comparison.results
    say(heading(results[0].setup), "bold")
    out.print(Group("", results_table(results), ""))
    axis_ms = max(result.step_ms for result in results[:_CHARTS])
    for result in results[:_CHARTS]:
        say(result.schedule)
        out.print(timeline_chart(result.job_timeline(), out.width, axis_ms))
    say(f"{LEGEND}\n", "dim")
    for schedule, reason in comparison.skipped:
        say(f"Skipped {schedule}: {reason}", "dim")
    for sentence in outlook(results[0]):
        say(sentence)
    say_notes(results[0].notes)
    say(comparison.verdict, "bold")
