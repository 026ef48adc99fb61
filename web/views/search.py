"""The best layouts for a number of GPUs, and the frontier of time against memory."""

from collections.abc import Mapping
from typing import Any, Literal

from pipeloom.simulator.base.schema import Count, Schema
from pipeloom.simulator.engine.memory import usable_gib
from pipeloom.simulator.results.result import Result
from pipeloom.simulator.results.summary import expert_axes, outlook, switch_words
from pipeloom.simulator.searching import search
from pipeloom.simulator.searching.answer import Ranked, schedule_label
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup
from pipeloom.web.figures.frontier import Point, frontier_figure
from pipeloom.web.figures.style import Json
from pipeloom.web.views.inputs import from_panel, to_panel
from pipeloom.web.views.table import result_row

# A search keeps every key that a scenario sets, and the side panel sets most. These are unset
# unless the user fixes them.
_Choice = Literal["pp", "tp", "dp", "schedule", "micro_batch_size", "recompute", "switches"]
_KEYS: dict[_Choice, tuple[str, ...]] = {
    "pp": ("pp",),
    "tp": ("tp",),
    "dp": ("dp",),
    "schedule": ("schedule", "virtual_stages"),
    "micro_batch_size": ("micro_batch_size",),
    "recompute": ("recompute", "recompute_layers"),
    "switches": ("zero", "sequence_parallel", "scatter_gather", "tp_overlap"),
}
# What a table has room for, when the key is not at its default.
_SWITCH_WORDS = {
    "sequence_parallel": "seq. parallel",
    "tp_overlap": "overlap {}",
    "scatter_gather": "no scatter",
    "p2p_overlap": "blocking p2p",
    "layer_split": "split {}",
}


class _SearchOptions(Schema):
    gpus: Count | None = None
    framework: str | None = None
    keep: tuple[_Choice, ...] = ()


def search_view(scenario: Scenario, options: Mapping[str, Any]) -> Json:
    asked = _SearchOptions.parse(options)
    scenario = from_panel(scenario)
    setup = resolve(scenario)
    freed = scenario.replace(**_fixed_keys(setup, set(asked.keep)))
    found = search(freed, asked.gpus or setup.gpus, framework=asked.framework)
    plans = {id(plan): plan for plan in found.ranked + found.ranked_frontier}
    best = found.ranked[0]
    rows = [_row(plan, best.result) for plan in plans.values()]
    points = {
        key: Point(row, rows[row]["label"], plan.result.step_ms, max(plan.result.peak_memory_gib))
        for row, (key, plan) in enumerate(plans.items())
    }
    frontier = [points.pop(id(plan)) for plan in found.ranked_frontier]
    return {
        "verdict": found.verdict.replace(best.label, rows[0]["label"]),
        "fits": best.result.fits,
        "facts": [
            f"{found.gpus:,} GPUs",
            f"global batch {setup.global_batch_size:,}",
            f"{found.candidates:,} candidates",
        ],
        "notes": found.notes + (outlook(best.result) if setup.tokens else []),
        "rows": rows,
        "figure": frontier_figure(frontier, list(points.values()), usable_gib(best.result.outline)),
    }


def _fixed_keys(setup: Setup, keep: set[_Choice]) -> dict[str, Any]:
    """Return the values to keep, and `None` for each key that the search may choose."""
    if setup.costs is not None:  # Times per stage hold for these stages alone.
        keep |= {"pp", "tp", "dp", "schedule"} if setup.virtual_stages > 1 else {"pp", "tp", "dp"}
    return {"global_batch_size": setup.global_batch_size} | {
        key: getattr(setup, key) if choice in keep else None
        for choice, keys in _KEYS.items()
        for key in keys
    }


def _row(plan: Ranked, best: Result) -> Json:
    setup = plan.result.setup
    words = {key: word.format(getattr(setup, key)) for key, word in _SWITCH_WORDS.items()}
    words = switch_words(setup) | words
    return result_row(plan.result, best) | {
        "label": ", ".join([str(setup.mesh), *expert_axes(setup), schedule_label(setup)]),
        "batch": f"{setup.micro_batches:,} × {setup.micro_batch_size}",
        "switches": ", ".join(words[key] for key in setup.changed(list(words))),
        "why_lost": plan.why_lost,
        "scenario": to_panel(setup),
    }
