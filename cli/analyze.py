"""`pipeloom analyze`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Group

from pipeloom.cli.chart import LEGEND, timeline_chart
from pipeloom.cli.flags import JsonFlag
from pipeloom.cli.output import console, print_json, say, table
from pipeloom.simulator.analysis import Analysis, analyze
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.storage import write_document
from pipeloom.simulator.base.wording import duration

_COLUMNS = {
    "forward_ms": "Forward",
    "backward_ms": "Backward",
    "backward_input_ms": "Input gradient",
    "backward_weight_ms": "Weight gradient",
}
_MOST_PATH_JOBS = 24


def command(
    paths: Annotated[
        list[Path], typer.Argument(help="A run's folder, or one job's traces, gzipped or not.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write a scenario with the measured costs here."),
    ] = None,
    pp: Annotated[
        int | None,
        typer.Option(help="Pipeline ranks, if the traces do not tell stages from replicas."),
    ] = None,
    tp: Annotated[
        int | None,
        typer.Option(help="Consecutive ranks that share each job: tensor × context parallelism."),
    ] = None,
    layers: Annotated[
        str | None,
        typer.Option(help="The model's layers, for a proposed split: 32, or by stage: 9,9,9,5."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Explain a real run: its bubble, its slow rank or link, and what balance would gain."""
    analysis = analyze(paths, pp=pp, tp=tp, layers=None if layers is None else _layers(layers))
    if output is not None:
        write_document(output, analysis.scenario.to_dict())
    if as_json:
        print_json(analysis.to_dict())
        return
    _print_analysis(analysis)
    if output is None:
        say("Add -o measured.yaml, and `pipeloom compare` can try other schedules on these costs.")
    else:
        say(f"To try other schedules on these costs: pipeloom compare {output}")


def _layers(text: str) -> int | list[int]:
    try:
        counts = [int(word) for word in text.strip("[] ").split(",")]
    except ValueError:
        raise InputError(f"--layers should be like 32 or 9,9,9,5; it is '{text}'.") from None
    return counts if counts[1:] else counts[0]


def _print_analysis(analysis: Analysis) -> None:
    keys = [key for key in _COLUMNS if any(key in stage for stage in analysis.stages)]
    stages = table("Stage", "Rank", *(_COLUMNS[key] for key in keys))
    for stage in analysis.stages:
        times = (duration(stage[key]) if key in stage else "" for key in keys)
        stages.add_row(str(stage["stage"]), str(stage["rank"]), *times)
    out = console()
    out.print(Group(stages, "", timeline_chart(analysis.measured, out.width)))
    say(f"{LEGEND}\n", "dim")
    path = analysis.critical_path
    busiest, count = Counter(job.stage for job in path).most_common(1)[0]
    shown = " ".join(map(str, path[:_MOST_PATH_JOBS])) + (" …" if path[_MOST_PATH_JOBS:] else "")
    say(f"Critical path, with {count} of its {len(path)} jobs on stage {busiest}: {shown}")
    for sentence in analysis.summary + analysis.notes:
        say(sentence)
