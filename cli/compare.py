"""`pipeloom compare`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Group

from pipeloom.cli.chart import LEGEND, timeline_chart
from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.output import console, log, print_json, say
from pipeloom.cli.results import heading, results_table, say_notes
from pipeloom.cli.source import Source
from pipeloom.simulator import Comparison, compare
from pipeloom.simulator.files.storing import write_atomically

_CHARTS = 3


@takes_scenario()
def command(
    source: Source,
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
    comparison = compare(source.scenario(), names)
    if html is not None:
        from pipeloom.web.report import comparison_report

        write_atomically(html, comparison_report(comparison))
        log(f"Wrote {html}")
    if as_json:
        print_json(comparison.to_dict())
    else:
        print_comparison(comparison)


def print_comparison(comparison: Comparison) -> None:
    out, results = console(), comparison.results
    say(heading(results[0].plan.setup), "bold")
    out.print(Group("", results_table(results), ""))
    axis_ms = max(result.step_ms for result in results[:_CHARTS])
    for result in results[:_CHARTS]:
        say(result.schedule)
        out.print(timeline_chart(result.timeline, out.width, axis_ms))
    say(f"{LEGEND}\n", "dim")
    for schedule, reason in comparison.skipped:
        say(f"Skipped {schedule}: {reason}", "dim")
    say_notes(results[0].notes)
    say(comparison.verdict, "bold")
