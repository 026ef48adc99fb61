"""Finds how many GPUs a training needs: to fit, and to meet a deadline."""

from collections.abc import Callable, Iterable
from math import isfinite, prod

from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.base.limits import MAX_GPUS
from pipeloom.simulator.results.result import Result
from pipeloom.simulator.searching.question import read_question
from pipeloom.simulator.sizing.answer import Sizing, SkippedCount
from pipeloom.simulator.sizing.counts import Counts
from pipeloom.simulator.spec.mesh import AXES
from pipeloom.simulator.spec.scenario import Scenario

__all__ = ["Sizing", "size"]

MAX_COUNTS = 64
_DOUBLINGS_SHOWN = 3


@gc_paused()
def size(
    scenario: Scenario,
    gpus: Iterable[int] | None = None,
    *,
    days: float | None = None,
    framework: str | None = None,
    progress: Callable[[int], None] | None = None,
) -> Sizing:
    """Return the best plan on each count of `gpus`, and the fewest GPUs that fit or meet `days`.

    By default the counts are those fewest, and a few doublings. Keys that are set stay fixed, and
    `framework` is as for `search`. `progress(count)` is called before each, and may raise to stop.
    """
    asked = None if gpus is None else _checked_counts(gpus)
    _check(scenario, days)
    notes = []
    if scenario.model_fields_set >= {"tp", "pp", "dp"}:
        scenario = scenario.replace(dp=None)
        notes.append("The scenario's tp and pp stay, and dp follows the number of GPUs.")
    unit = prod(getattr(scenario, axis) for axis in AXES)
    base = read_question(scenario, unit, framework).base
    counts = Counts(scenario, base, framework, progress or (lambda _: None))
    for count in asked or ():
        counts.plan(count)
    to_fit = counts.fewest_to_fit()
    if counts.refusals and counts.refusals.keys() == counts.plans.keys():
        raise counts.refusals[min(asked or counts.refusals)]
    safe = to_fit and counts.fewest_safe(to_fit)
    shown = asked or _default_counts(counts, to_fit, safe, days)
    sizes = [counts.plan(n) or counts.leanest(n) for n in shown if n not in counts.refusals]
    skipped = [SkippedCount(n, str(counts.refusals[n])) for n in shown if n in counts.refusals]
    notes += [_batch_note(scenario, sizes), *counts.notes]
    if base.tokens is None:
        notes.append("Set tokens and gpu_hour_price to see the days and the cost.")
    return Sizing(sizes, skipped, to_fit, safe, days, notes + base.pricing_notes)


def _checked_counts(gpus: Iterable[int]) -> list[int]:
    counts = sorted(set(gpus))
    if not counts or counts[0] < 1:
        raise InputError("gpus should be counts of at least 1, such as 16,32,64.", "gpus")
    if counts[-1] > MAX_GPUS:
        raise LimitError(f"gpus: {counts[-1]:,} is above the limit of {MAX_GPUS:,}.", "gpus")
    if len(counts) > MAX_COUNTS:
        raise LimitError(
            f"gpus: {len(counts):,} counts are above the limit of {MAX_COUNTS}.", "gpus"
        )
    return counts


def _check(scenario: Scenario, days: float | None) -> None:
    if scenario.model is None:
        raise InputError("size needs a model, as in --model llama3-70b.", "model")
    if scenario.costs is not None:
        raise InputError(
            "costs hold for one layout, so size cannot use them. Remove them.", "costs"
        )
    if days is not None and not (isfinite(days) and days > 0):
        raise InputError(f"days should be above 0; it is {days:g}.", "days")
    if days is not None and scenario.tokens is None:
        raise InputError("a deadline needs the training's length, as in --tokens 2T.", "tokens")


def _default_counts(
    counts: Counts, to_fit: int | None, safe: int | None, days: float | None
) -> list[int]:
    if to_fit is None:  # Show how near the largest count came.
        return sorted(counts.plans.keys() - counts.refusals.keys())[-1:]
    shown, count = {to_fit, safe or to_fit}, safe or to_fit
    for _ in range(_DOUBLINGS_SHOWN):
        if counts.plan(count := counts.doubled(count) or count):
            shown.add(count)
    if days is not None:
        shown.add(counts.for_deadline(days, to_fit))
    return sorted(shown)


def _batch_note(scenario: Scenario, sizes: list[Result]) -> str:
    if batch := scenario.global_batch_size:
        return (
            f"Every count takes the same {batch:,} sequences a step, so its dp must divide that, "
            "and more GPUs leave each pipeline fewer micro-batches."
        )
    why = "micro_batches is fixed" if scenario.micro_batches else "No global_batch_size was given"
    batches = sorted({result.setup.global_batch_size for result in sizes})
    span = f", from {batches[0]:,} to {batches[-1]:,} sequences" if len(batches) > 1 else ""
    return (
        f"{why}, so the batch follows the number of GPUs{span}. Compare tokens per second, not "
        "steps, or set global_batch_size to train the same way on every count."
    )
