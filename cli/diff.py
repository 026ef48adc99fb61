"""`pipeloom diff`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Group
from rich.table import Table
from rich.text import Text

from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.output import console, print_json, say, table
from pipeloom.cli.results import heading, results_table, say_notes
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator import Diff, InputError, diff
from pipeloom.simulator.base.wording import duration, memory
from pipeloom.simulator.results.difference import signed
from pipeloom.simulator.results.summary import part_label

_LONGEST_VALUE = 60


@takes_scenario("A: a scenario file or a saved plan. Flags override both scenarios.")
def command(
    source: ScenarioInput,
    other: Annotated[
        Path | None, typer.Argument(metavar="B", help="The one to explain against A.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Explain why one layout is slower or larger than another, part by part."""
    if source.file is None or other is None:
        raise InputError("diff needs two scenario files or saved plans, as in: diff a.yaml b.yaml.")
    found = diff(source.plan_or_scenario(), replace(source, file=other).plan_or_scenario())
    if as_json:
        print_json(found.to_dict())
    else:
        _print_diff(found)


def _print_diff(found: Diff) -> None:
    say(f"A: {heading(found.a.setup)}", "bold")
    say(f"B: {heading(found.b.setup)}", "bold")
    tables = [results_table([found.a, found.b], labels=("A", "B"))]
    if keys := found.changes | found.implied:
        tables.append(table("Key", "A", "B"))
        for key, values in keys.items():
            label = key if key in found.changes else f"{key} (follows)"
            tables[-1].add_row(label, *map(_cell, values.values()))
    times = found.a.breakdown_ms, found.b.breakdown_ms
    tables.append(_parts_table("Mean rank's time", *times, found.parts_ms, duration))
    sizes = found.memory_gib["a"], found.memory_gib["b"]
    tables.append(_parts_table("Fullest rank's peak", *sizes, found.parts_gib, memory))
    console().print(Group(*(part for each in tables for part in ("", each)), ""))
    say_notes(found.notes)
    say(found.verdict, "bold")


def _cell(value: object) -> Text:
    text = Text(
        "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
    )
    text.truncate(_LONGEST_VALUE, overflow="ellipsis")
    return text


def _parts_table(
    title: str,
    a: Mapping[str, float],
    b: Mapping[str, float],
    change: Mapping[str, float],
    unit: Callable[[float], str],
) -> Table:
    shown, noise = table(title, "A", "B", "B − A"), 1e-9 * sum(a.values())
    rows = [(part_label(name), a.get(name, 0), b.get(name, 0), change[name]) for name in change]
    rows = sorted((row for row in rows if any(row[1:])), key=lambda row: -abs(row[-1]))
    totals = "total", sum(a.values()), sum(b.values()), sum(change.values())
    for label, before, after, by in (*rows, totals):
        figures = unit(before), unit(after), signed(by, unit) if abs(by) > noise else ""
        shown.add_row(label, *figures, style="bold" if label == "total" else None)
    return shown
