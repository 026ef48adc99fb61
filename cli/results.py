"""Simulation results as terminal tables."""

from collections.abc import Sequence
from itertools import zip_longest

from rich.table import Table

from pipeloom.cli.output import say, table
from pipeloom.simulator import Result
from pipeloom.simulator.base.wording import duration, memory, percent
from pipeloom.simulator.results.summary import (
    BUDGET_TITLES,
    budget_figures,
    expert_axes,
    part_label,
)
from pipeloom.simulator.spec.setup import Setup


def heading(setup: Setup, tokens: str | None = None) -> str:
    axes = [f"{axis} {size}" for axis, size in setup.mesh if size > 1 or axis == "pp"]
    layout = ", ".join(axes + expert_axes(setup))
    batch = f"{setup.micro_batches} micro-batches"
    if setup.costs is not None:
        return f"Given costs · {layout} · {batch}"
    return (
        f"{setup.model_name or 'Inline model'} on {setup.gpus} × {setup.device.name} · {layout} · "
        f"{batch} of {setup.micro_batch_size} × {tokens or setup.seq_len} tokens"
    )


def results_table(results: Sequence[Result], labels: Sequence[str] = ()) -> Table:
    """Columns are those that every result has. `labels` go before the schedules' names."""
    budget = [key for key in BUDGET_TITLES if all(key in budget_figures(one) for one in results)]
    with_model = all(result.mfu is not None for result in results)
    throughput = ("MFU", "Tokens/s") if with_model else ()
    titles = (
        "Schedule",
        "Stages",
        "Step",
        "Bubble",
        *throughput,
        *map(BUDGET_TITLES.__getitem__, budget),
    )
    shown = table(*titles, "Peak memory", "Fit")
    for result, label in zip_longest(results, labels):
        figures = [
            str(len(result.outline.stages)),
            duration(result.step_ms),
            percent(result.bubble),
        ]
        if with_model:
            figures += [percent(result.mfu or 0.0), f"{result.tokens_per_s:,.0f}"]
        figures += map(budget_figures(result).__getitem__, budget)
        figures += [memory(max(result.peak_memory_gib)), result.fit]
        name = f"{label}: {result.schedule}" if label else result.schedule
        shown.add_row(name, *figures, style=None if result.fits else "dim")
    return shown


def budget_titles(result: Result) -> list[str]:
    return [BUDGET_TITLES[key] for key in budget_figures(result)]


def breakdown_table(breakdown_ms: dict[str, float]) -> Table:
    step_ms = sum(breakdown_ms.values())
    shown = table("Mean rank's time", "Time", "Share")
    for name, ms in breakdown_ms.items():
        shown.add_row(part_label(name), duration(ms), percent(ms / step_ms if step_ms else 0.0))
    return shown


def say_notes(notes: Sequence[str]) -> None:
    for note in dict.fromkeys(notes):
        say(f"Note: {note}", "yellow")
