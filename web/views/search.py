"""The best layouts for a number of GPUs, those that need less memory, and the near misses."""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.base.schema import Count
from pipeloom.simulator.base.wording import memory
from pipeloom.simulator.engine.memory import usable_gib
from pipeloom.simulator.results.result import Result
from pipeloom.simulator.results.summary import outlook
from pipeloom.simulator.schedules.torch_csv import is_csv_name
from pipeloom.simulator.searching import search
from pipeloom.simulator.searching.answer import Ranked, Search
from pipeloom.simulator.searching.near_misses import NearMiss
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Name, Scenario
from pipeloom.simulator.spec.setup import Setup
from pipeloom.web.figures.frontier import Point, frontier_figure
from pipeloom.web.figures.style import Json
from pipeloom.web.views.inputs import RunnerOptions, from_panel, to_panel
from pipeloom.web.views.table import (
    change,
    counted,
    duration_like,
    plan_label,
    plan_switches,
    result_row,
)

# A search keeps every key that a scenario sets, and the side panel sets most. These are unset
# unless the user keeps them.
_KEYS = {
    "pp": ("pp",),
    "tp": ("tp",),
    "dp": ("dp",),
    "cp": ("cp", "cp_exchange"),
    "ep": ("ep", "expert_tp"),
    "schedule": ("schedule", "virtual_stages"),
    "layer_split": ("layer_split",),
    "micro_batch_size": ("micro_batch_size",),
    "recompute": ("recompute", "recompute_layers"),
    "switches": ("zero", "sequence_parallel", "scatter_gather", "tp_overlap", "ep_overlap"),
}


class _SearchOptions(RunnerOptions):
    gpus: Count | None = None
    keep: tuple[Name, ...] = ()


def search_view(scenario: Scenario, options: Mapping[str, Any]) -> Json:
    asked = _SearchOptions.parse(options)
    for choice in sorted({*asked.keep} - _KEYS.keys()):
        raise InputError(f"keep: unknown value '{choice[:80]}'. {suggest(choice, _KEYS)}", "keep")
    freed, gpus = _freed(from_panel(scenario), set(asked.keep))
    found = search(freed, asked.gpus or gpus, framework=asked.runs_on)
    best = found.ranked[0]
    plans = _marked(found)
    rows = [_row(plan, best.result, asked) | marks for plan, marks in plans]
    points = {
        id(plan): Point(
            index, row["mark"], row["label"], row["step_ms"], max(plan.result.peak_memory_gib)
        )
        for index, ((plan, _), row) in enumerate(zip(plans, rows))
    }
    frontier = [points.pop(id(plan)) for plan in found.ranked_frontier]
    batch = best.result.setup.global_batch_size
    verdict = found.verdict.replace(f"{best.label}:", f"{rows[0]['label']}:")
    for (plan, _), row in zip(plans, rows):
        if plan is found.ranked_tight:
            verdict = verdict.replace(f"{plan.label} would", f"Plan {row['mark']} would")
    return {
        "verdict": verdict,
        "fits": best.result.fits,
        "facts": [
            counted(found.gpus, "GPU"),
            f"global batch {batch:,}",
            *asked.facts,
            counted(found.candidates, "candidate"),
        ],
        "notes": found.notes + (outlook(best.result) if scenario.tokens else []),
        "rows": rows,
        "has_experts": bool((model := best.result.setup.model) and model.experts),
        "near_misses": [_near_miss(miss, best.result, asked) for miss in found.near_misses],
        "figure": frontier_figure(frontier, list(points.values()), usable_gib(best.result.outline)),
    }


def _freed(scenario: Scenario, keep: set[str]) -> tuple[Scenario, int]:
    """Return the scenario without the keys that the search may choose, and the panel's GPUs.

    With a model, the panel's own layout need not be valid: it may be what is being looked for.
    """
    has_costs = scenario.costs is not None or scenario.model is None
    if has_costs or is_csv_name(scenario.schedule):
        setup = resolve(scenario)
        shape = {key: getattr(setup, key) for key in ("pp", "virtual_stages", "micro_batches")}
        scenario = scenario.replace(**shape)
        if has_costs:  # Times per stage hold for these stages alone.
            keep |= {"pp", "tp", "dp", *["schedule"] * (setup.virtual_stages > 1)}
    micro_batches = scenario.micro_batches or 4 * scenario.pp
    batch = scenario.global_batch_size or scenario.dp * micro_batches * scenario.micro_batch_size
    keys = {
        key: getattr(scenario, key) if choice in keep else None
        for choice, listed in _KEYS.items()
        for key in listed
    }
    gpus = scenario.tp * scenario.cp * scenario.pp * scenario.dp
    return scenario.replace(global_batch_size=batch, **keys), gpus


def _marked(found: Search) -> list[tuple[Ranked, Json]]:
    """The ranking is numbered. Plans that are listed for another reason have letters."""
    plans = [
        (plan, {"group": "ranking", "mark": str(place)})
        for place, plan in enumerate(found.ranked, 1)
    ]
    others = [(plan, "frontier") for plan in found.ranked_frontier]
    others += [(found.ranked_tight, "tight")] if found.ranked_tight else []
    others = [(plan, group) for plan, group in others if not any(plan is p for p in found.ranked)]
    for index, (plan, group) in enumerate(others):
        rounds, letter = divmod(index, len(ascii_uppercase))
        plans.append((plan, {"group": group, "mark": ascii_uppercase[letter] * (rounds + 1)}))
    return plans


def _row(plan: Ranked, best: Result, asked: _SearchOptions) -> Json:
    setup = plan.result.setup
    return result_row(plan.result, best) | {
        "label": plan_label(setup),
        "batch": f"{setup.micro_batches:,} × {setup.micro_batch_size}",
        "switches": plan_switches(setup),
        "tie": plan.tie,
        "why_lost": plan.why_lost,
        "scenario": _to_open(setup, asked),
    }


def _near_miss(miss: NearMiss, best: Result, asked: _SearchOptions) -> Json:
    setup = resolve(best.setup.to_scenario().replace(**miss.changes))
    return {
        "label": miss.label,
        "fit": miss.fit,
        "reason": miss.reason,
        "figures": {
            "step": duration_like(miss.step_ms, best.step_ms),
            "against_best": change(miss.step_ms, best.step_ms),
            "peak": memory(miss.peak_memory_gib),
        },
        "scenario": _to_open(setup, asked),
    }


def _to_open(setup: Setup, asked: _SearchOptions) -> Json:
    """Return a plan for the panel, such that a search from there asks the same question."""
    keys = to_panel(setup) | {"global_batch_size": setup.global_batch_size}
    del keys["micro_batches"]
    if asked.limits and not setup.p2p_overlap:
        without = resolve(Scenario.parse(keys | {"p2p_overlap": None}))
        if not asked.as_run(without).p2p_overlap:  # It is the framework's doing, for this plan.
            del keys["p2p_overlap"]
    return keys
