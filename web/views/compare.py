"""The main view: the verdict, every schedule's figures, and the timelines of a chosen few."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import lru_cache
from itertools import groupby
from typing import Any

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.base.wording import duration, percent
from pipeloom.simulator.engine.memory import usable_gib
from pipeloom.simulator.formats.targets import TARGETS, refusal
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.drafts import with_schedule
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.results.comparison import Comparison, Skipped, compare, ranked
from pipeloom.simulator.results.result import Result, scored, simulate, simulate_draft
from pipeloom.simulator.results.summary import budget_figures
from pipeloom.simulator.results.verdict import excess
from pipeloom.simulator.schedules import AUTO, AUTO_DESCRIPTION, SCHEDULES
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Name, Scenario
from pipeloom.simulator.spec.setup import Setup
from pipeloom.web.figures.style import Json, legend
from pipeloom.web.figures.timeline import MAX_JOBS_DRAWN, WHOLE_STEP, Window, timeline_chart
from pipeloom.web.views.inputs import RunnerOptions, WindowOptions, from_panel
from pipeloom.web.views.memory import rank_memory
from pipeloom.web.views.table import breakdown_parts, result_row, setup_facts

_CLASSICS = ("1F1B", "Eager1F1B", "FThenB")
_MANY_FORWARDS = 2_000
_DESCRIPTIONS = {name: known.description for name, known in SCHEDULES.items()} | {
    AUTO: AUTO_DESCRIPTION
}


class _CompareOptions(RunnerOptions):
    show: tuple[Name, ...] | None = None
    """The schedules whose timelines to draw."""


@gc_paused()
def compare_view(scenario: Scenario, options: Mapping[str, Any], own: Plan | None = None) -> Json:
    """`own` is the scenario's plan, if it has been made: Auto may not find the same one twice."""
    asked = _CompareOptions.parse(options)
    has_own = "schedule" in scenario.model_fields_set
    scenario = asked.priced(from_panel(scenario))
    setup = resolve(scenario)
    if asked.limits:
        comparison = _compare_for(asked, setup, own)
    else:
        comparison = compare(scenario) if own is None else _compare_with(own, scenario)
    by_default = shown_by_default(comparison, setup.schedule)
    show = by_default if asked.show is None else asked.show
    summary = comparison_summary(comparison)
    summary["facts"] += asked.facts
    summary |= _without_foreign_remedy(comparison.results[0], asked)
    # The table of a large scenario does not wait for its timelines: the page asks for each.
    is_large = setup.pp * setup.micro_batches >= _MANY_FORWARDS
    charts = []
    # Copies, so that only one result's plan and timeline are in memory at a time.
    for row, result in zip(summary["rows"], map(copy, comparison.results)):
        row["scenario"] = result.scenario.to_dict()
        row["refusals"] = _refusals(result)
        if result.schedule in show and not is_large:
            charts.append(result_chart(result))
    summary["own"] = setup.schedule if has_own else None
    return summary | {"charts": charts, "shown": by_default}


@gc_paused()
def timeline_view(scenario: Scenario, options: Mapping[str, Any], own: Plan | None = None) -> Json:
    """One more timeline for the stack, or a window of a large one."""
    window = WindowOptions.parse(options).window
    if own is not None:
        return result_chart(simulate(own), window)
    return result_chart(_simulated(resolve(from_panel(scenario))), window)


def shown_by_default(comparison: Comparison, *also: str) -> tuple[str, ...]:
    """Return the best schedule and, for reference, the classic ones."""
    return (comparison.results[0].schedule, *_CLASSICS, *also)


def comparison_summary(comparison: Comparison) -> Json:
    """Return all that the dashboard and the report say about a comparison, but for its charts."""
    best = comparison.results[0]
    rows: list[Json] = [
        result_row(result, best)
        | {
            "description": _DESCRIPTIONS.get(result.schedule, "Your own job order."),
            "breakdown": breakdown_parts(result),
            "memory": rank_memory(result),
            "virtual_stages": result.setup.virtual_stages,
        }
        for result in comparison.results
    ]
    return {
        "verdict": comparison.verdict,
        "fits": best.fits,
        "facts": setup_facts(best.setup) + _outlook(best),
        "notes": best.notes,
        "remedy": best.remedy and {"text": str(best.remedy), "changes": best.remedy.changes},
        "rows": rows,
        "legend": legend({part["style"] for row in rows for part in row["breakdown"]}),
        "skipped": [skipped._asdict() for skipped in comparison.skipped],
    }


def result_chart(
    result: Result, window: Window = WHOLE_STEP, max_jobs: int = MAX_JOBS_DRAWN
) -> Json:
    caption = [duration(result.step_ms), f"bubble {percent(result.bubble)}"]
    if result.lower_bound_ms is not None:
        caption.append(f"lower bound {duration(result.lower_bound_ms)}")
    if result.layer_split:
        caption.append(f"layers {_layers(result.layer_split)}")
    return timeline_chart(result.timeline, window, usable_gib(result.outline), max_jobs) | {
        "title": result.schedule,
        "scenario": result.scenario.to_dict(),  # To ask for a window of it.
        "caption": " · ".join(caption),
        "warning": {"tight": "tight", "no": "does not fit"}.get(result.fit),
    }


def _compare_for(asked: RunnerOptions, base: Setup, own: Plan | None) -> Comparison:
    """Compare the schedules that a framework runs, each as it would run there."""
    results, skipped = [simulate(own)] if own else [], []
    for name in dict.fromkeys([*SCHEDULES, base.schedule]):
        if own and name == own.setup.schedule:
            continue
        try:
            results.append(scored(make_draft(asked.as_run(with_schedule(base, name)))))
        except InputError as error:
            skipped.append(Skipped(name, str(error)))
    if not results:
        raise InputError(next(why for name, why in skipped if name == _CLASSICS[0]), "for")
    return Comparison(ranked(results), skipped)


def _without_foreign_remedy(best: Result, asked: RunnerOptions) -> Json:
    """Return what replaces a remedy that the chosen framework cannot run."""
    if not (asked.limits and best.remedy):
        return {}
    remedied = resolve(best.setup.to_scenario().replace(**best.remedy.changes))
    if not any(asked.refusal(remedied, key) for key in best.remedy.changes):
        return {}
    advice = f"Search tries every layout that {asked.limits.title} runs."
    return {"verdict": f"No schedule fits: {excess(best)}. {advice}", "remedy": None}


def _compare_with(own: Plan, scenario: Scenario) -> Comparison:
    named = compare(scenario, [name for name in SCHEDULES if name != own.setup.schedule])
    return Comparison(ranked([*named.results, simulate(own)]), named.skipped)


def _refusals(result: Result) -> dict[str, str | None]:
    """No refusal turns on a plan's transfers, and adding those takes longer than the comparison."""
    draft = result.draft
    jobs_alone = Plan(draft.setup, draft.stages, tuple(map(tuple, draft.jobs)), draft.pairs)
    return {target: refusal(jobs_alone, target) for target in TARGETS}


def _layers(split: Sequence[int]) -> str:
    """Write a long run of equal stages as, say, 14×5."""
    runs = [(layers, len([*stages])) for layers, stages in groupby(split)]
    words = [word for n, count in runs for word in ([f"{count}×{n}"] if count > 4 else [n] * count)]
    return " ".join(map(str, words if len(words) <= 16 else [*words[:15], "…"]))


def _outlook(best: Result) -> list[str]:
    words = {"days": "{} days", "gpu_hours": "{} GPU hours", "cost": "cost {}"}
    return [words[key].format(text) for key, text in budget_figures(best).items()]


@lru_cache(maxsize=4)
def _simulated(setup: Setup) -> Result:
    """Zooming asks for one window after another of the same few timelines."""
    return simulate_draft(make_draft(setup))
