"""`pipeloom simulate`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Group

from pipeloom.cli.chart import LEGEND, timeline_chart
from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.inference_report import print_inference
from pipeloom.cli.output import console, print_json, say
from pipeloom.cli.results import breakdown_table, heading, results_table, say_notes
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator import InferenceResult, Result, simulate, simulate_inference
from pipeloom.simulator.base.storage import write_atomically
from pipeloom.simulator.base.wording import duration, memory, percent
from pipeloom.simulator.engine.timeline_file import timeline_to_dict
from pipeloom.simulator.results.summary import outlook
from pipeloom.simulator.results.verdict import verdict_on

TimelineOption = Annotated[
    Path | None, typer.Option(help="Also write the timeline as JSON.", metavar="FILE")
]


@takes_scenario("A scenario file or a saved plan. Flags override a scenario.")
def command(
    source: ScenarioInput, timeline: TimelineOption = None, as_json: JsonFlag = False
) -> None:
    """Predict a training step, or a generation: its time, its bubble and its memory."""
    result: Result | InferenceResult
    if source.is_inference:
        result = simulate_inference(source.scenario())
    else:
        result = simulate(source.plan_or_scenario())
    if timeline is not None:
        write_atomically(timeline, json.dumps(timeline_to_dict(result.timeline)))
    if as_json:
        print_json(result.to_dict())
    elif isinstance(result, Result):
        _print_step(result)
    else:
        print_inference(result)


def _print_step(result: Result) -> None:
    out = console()
    say(heading(result.setup), "bold")
    chart = timeline_chart(result.job_timeline(), out.width)
    out.print(Group("", results_table([result]), "", chart))
    say(LEGEND, "dim")
    out.print(Group("", breakdown_table(result.breakdown_ms), ""))
    for line in _details(result):
        say(line)
    say_notes(result.notes)
    say(verdict_on(result), "bold")


def _details(result: Result) -> list[str]:
    marks = {"safe": "", "tight": " (tight)", "no": " (too much)"}
    peaks = (memory(gib) + marks[fit] for gib, fit in zip(result.peak_memory_gib, result.rank_fit))
    lines = [f"Peak memory by rank: {', '.join(peaks)}."]
    if result.layer_split is not None:
        lines.append(f"Layers by stage: {', '.join(map(str, result.layer_split))}.")
    if result.active_parameters != result.parameters:
        lines.append(f"Parameters: {result.parameters:,}, {result.active_parameters:,} a token.")
    if sources := Counter(result.outline.costs.sources.values()):
        counts = ", ".join(f"{count} by {source}" for source, count in sources.most_common())
        lines.append(f"Ops priced: {counts}.")
    if (bound := result.outline.bound) and result.step_ms:
        gap = percent(max(0.0, 1 - bound.lower_bound_ms / result.step_ms))
        lines.append(
            f"Lower bound: {duration(bound.lower_bound_ms)}, a gap of {gap}, for {bound.holds_for}."
        )
    return lines + outlook(result)
