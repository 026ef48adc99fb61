"""`pipeloom simulate`."""

from collections import Counter

from rich.console import Group

from pipeloom.cli.chart import LEGEND, timeline_chart
from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.output import console, print_json, say
from pipeloom.cli.results import breakdown_table, heading, results_table, say_notes
from pipeloom.cli.source import Source
from pipeloom.simulator import Result, simulate
from pipeloom.simulator.verdict import verdict_on
from pipeloom.simulator.wording import duration, memory, percent


@takes_scenario("A scenario file or a saved plan. Flags override a scenario.")
def command(source: Source, as_json: JsonFlag = False) -> None:
    """Predict one step of a plan: its time, its bubble and its memory."""
    result = simulate(source.plan())
    if as_json:
        print_json(result.to_dict())
        return
    out = console()
    say(heading(result.plan.setup), "bold")
    out.print(Group("", results_table([result]), "", timeline_chart(result.timeline, out.width)))
    say(LEGEND, "dim")
    out.print(Group("", breakdown_table(result.breakdown_ms), ""))
    for line in _details(result):
        say(line)
    say_notes(result.notes)
    say(verdict_on(result), "bold")


def _details(result: Result) -> list[str]:
    lines = [f"Peak memory by rank: {', '.join(map(memory, result.peak_memory_gib))}."]
    if result.layer_split is not None:
        lines.append(f"Layers by stage: {', '.join(map(str, result.layer_split))}.")
    if sources := Counter(result.draft.costs.sources.values()):
        counts = ", ".join(f"{count} by {source}" for source, count in sources.most_common())
        lines.append(f"Ops priced: {counts}.")
    if (bound := result.plan.bound) and result.step_ms:
        gap = percent(max(0.0, 1 - bound.lower_bound_ms / result.step_ms))
        lines.append(
            f"Lower bound: {duration(bound.lower_bound_ms)}, a gap of {gap}, for {bound.holds_for}."
        )
    return lines
