"""The best layouts for a number of GPUs, and the frontier of time against memory."""

from collections.abc import Mapping
from typing import Any, Literal

from pipeloom.simulator.files.schema import Count, Schema
from pipeloom.simulator.memory import usable_gib
from pipeloom.simulator.resolving import resolve
from pipeloom.simulator.scenario import Scenario
from pipeloom.web.figures.frontier import Point, frontier_figure
from pipeloom.web.figures.style import Json
from pipeloom.web.views.inputs import from_panel, to_panel
from pipeloom.web.views.table import breakdown_legend, result_row

# A search keeps every key that a scenario sets, and the side panel sets most. These are let go
# unless the user keeps them.
_Choice = Literal["pp", "tp", "dp", "schedule", "micro_batch_size", "recompute", "switches"]
_KEYS: dict[_Choice, tuple[str, ...]] = {
    "pp": ("pp",),
    "tp": ("tp",),
    "dp": ("dp",),
    "schedule": ("schedule", "virtual_stages"),
    "micro_batch_size": ("micro_batch_size",),
    "recompute": ("recompute",),
    "switches": ("zero", "sequence_parallel", "scatter_gather", "tp_overlap"),
}


class _SearchOptions(Schema):
    gpus: Count | None = None
    framework: str | None = None
    keep: tuple[_Choice, ...] = ()


def search_view(scenario: Scenario, options: Mapping[str, Any]) -> Json:
    from pipeloom.simulator.searching import search

    asked = _SearchOptions.parse(options)
    scenario = from_panel(scenario)
    setup = resolve(scenario)
    keep = set(asked.keep)
    if setup.costs is not None:  # Times per stage hold for these stages alone.
        keep |= {"pp", "tp", "dp", "schedule"} if setup.virtual_stages > 1 else {"pp", "tp", "dp"}
    keys = {
        key: getattr(setup, key) if choice in keep else None
        for choice, group in _KEYS.items()
        for key in group
    }
    freed = scenario.replace(**keys, global_batch_size=setup.global_batch_size)
    found = search(freed, asked.gpus or setup.gpus, framework=asked.framework)
    told = found.to_dict()
    entries = {
        entry["label"]: (entry, result)
        for entry, result in zip(told["results"] + told["frontier"], found.results + found.frontier)
    }
    best = found.results[0]
    rows = [
        result_row(result, best)
        | {"label": label, "why_lost": entry["why_lost"], "scenario": to_panel(result.plan.setup)}
        for label, (entry, result) in entries.items()
    ]
    points = {
        label: Point(row, label, result.step_ms, max(result.peak_memory_gib))
        for row, (label, (_, result)) in enumerate(entries.items())
    }
    frontier = [points.pop(entry["label"]) for entry in told["frontier"]]
    return {
        "verdict": told["verdict"],
        "fits": best.fits,
        "facts": [
            f"{told['gpus']:,} GPUs",
            f"global batch {setup.global_batch_size:,}",
            f"{told['candidates']:,} candidates",
        ],
        "notes": told["notes"],
        "rows": rows,
        "legend": breakdown_legend(rows),
        "figure": frontier_figure(frontier, list(points.values()), usable_gib(best.draft)),
    }
