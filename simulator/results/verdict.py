"""A sentence or two on which plan to pick, and why."""

from collections.abc import Sequence
from contextlib import suppress
from math import isclose

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.wording import duration, memory, percent
from pipeloom.simulator.costs.fit import fit_of
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.planning.drafts import draft_schedule, with_schedule
from pipeloom.simulator.results.choice import Standing, faster_tight, in_order, tight_offer
from pipeloom.simulator.results.remedy import Remedy
from pipeloom.simulator.results.result import Result
from pipeloom.simulator.schedules import SCHEDULES

_BASELINE = "1F1B"  # The baseline: what most frameworks run by default.
_MOST_PASSES_TO_COMPARE = 2048
_TIE = 1e-9


def standing_of(result: Result) -> Standing:
    return Standing.of(result.setup, result.step_ms, max(result.peak_memory_gib))


def verdict_among(results: Sequence[Result]) -> str:
    """Recommend the first of `results`, which are in order of preference."""
    best, *others = results
    if not best.fits:
        return f"No schedule fits: {shortfall(best)}"
    verdict = f"Pick {best.schedule}: at {duration(best.step_ms)} a step it {_why(best, others)}."
    if tight := faster_tight(list(results), standing_of):
        gain = 1 - tight.step_ms / best.step_ms
        verdict += f" {tight_offer(tight.schedule, tight.step_ms, gain, tight.headroom_gib)}"
        if tight.safer and tight.safer.step_ms < best.step_ms:
            verdict += f" {_made_safe(tight.safer)}"
        return verdict
    return f"{verdict} {tight_warning(best)}" if best.fit == "tight" else verdict


def _why(best: Result, others: Sequence[Result]) -> str:
    faster = [other for other in others if other.step_ms < best.step_ms and not _ties(other, best)]
    slower = [other for other in others if other.fits and other.step_ms > best.step_ms]
    slower = [other for other in slower if not _ties(other, best)]
    tied = [other for other in others if other.fits and _ties(other, best)]
    reasons = []
    if slower:
        rival = next((other for other in slower if other.schedule == _BASELINE), slower[0])
        reasons.append(
            f"takes {percent(1 - best.step_ms / rival.step_ms)} less time than {rival.schedule}, "
            f"with a bubble of {percent(best.bubble)} against {percent(rival.bubble)}"
        )
    if tied:
        reasons.append(_tie_break(best, tied[-1]))
    if fuller := next((other for other in faster if other.fit == best.fit), None):
        reasons.append(
            f"leaves {memory(best.headroom_gib - fuller.headroom_gib)} more headroom than "
            f"{fuller.schedule} for {percent(best.step_ms / fuller.step_ms - 1)} more time"
        )
    if too_large := next((other for other in faster if not other.fits), None):
        reasons.append(f"fits where the faster {too_large.schedule} does not")
    if reasons or not others:
        return ", and ".join(reasons) or f"has a bubble of {percent(best.bubble)}"
    return f"is the only one that fits{' safely' * any(other.fits for other in others)}"


def verdict_on(result: Result) -> str:
    """Judge one plan, against the named schedules if it is small enough to try them quickly."""
    if not result.fits:
        return f"It does not fit: {shortfall(result)}"
    setup = result.setup
    fits_at = f"{result.schedule} fits, at {duration(result.step_ms)} a step"
    if result.fit == "tight":
        return f"{fits_at}. {tight_warning(result)}"
    if setup.stage_count * setup.micro_batches > _MOST_PASSES_TO_COMPARE:
        return f"{fits_at}; `pipeloom compare` ranks it against the other schedules."
    own = standing_of(result)
    rivals = {result.schedule: own}
    for name in (name for name in SCHEDULES if name != result.schedule):
        with suppress(InputError):
            draft = draft_schedule(with_schedule(setup, name))
            if fit_of(setup, peak_gib := max(peak_memory_gib(draft))) == "safe":
                rivals[name] = Standing.of(setup, score(draft), peak_gib)
    name = in_order(rivals, rivals.__getitem__)[0]
    rival = rivals[name]
    step_ms = rival.ms * setup.global_batch_size
    if rival.ms < own.ms:
        return (
            f"{fits_at}, but pick {name}: it fits too, and idles less, for a step of "
            f"{duration(step_ms)}, {percent(1 - rival.ms / own.ms)} shorter."
        )
    if own.near_tie and rival.peak_gib < own.peak_gib:
        return (
            f"{fits_at}, but pick {name}: it leaves {memory(own.peak_gib - rival.peak_gib)} more "
            f"headroom for {percent(rival.ms / own.ms - 1)} more time."
        )
    faster = f"over {own.near_tie:.0%} faster" if own.near_tie else "faster"
    return f"Pick this plan: {fits_at}, and no named schedule that fits safely is {faster}."


def tight_warning(result: Result) -> str:
    """Say that a plan is tight, and what would make it safe."""
    warning = (
        f"It is tight: with {memory(result.headroom_gib)} to spare, within the memory model's "
        f"error of {percent(result.memory_error)}, it may run out of memory."
    )
    return f"{warning} {_made_safe(result.safer)}" if result.safer else warning


def _made_safe(remedy: Remedy) -> str:
    return f"With {remedy} it is safe, at {duration(remedy.step_ms)} a step."


def excess(result: Result) -> str:
    """Say by how much a plan is too large."""
    peaks = result.peak_memory_gib
    return (
        f"{result.schedule} needs {memory(max(peaks))} on rank {peaks.index(max(peaks))}, "
        f"{memory(-result.headroom_gib)} too much"
    )


def shortfall(result: Result) -> str:
    """Say by how much a plan is too large, and what to change."""
    problem, remedy = excess(result), result.remedy
    if remedy is None:
        return f"{problem}, and no small change mends that; use more GPUs or more memory."
    advice = (
        f"{problem}; with {remedy} it fits{' tightly' * (remedy.fit == 'tight')}, at "
        f"{duration(remedy.step_ms)} a step"
    )
    if remedy.gpus == result.setup.gpus:
        return f"{advice}."
    return f"{advice} on {remedy.gpus:,} GPUs. `pipeloom size` tries every layout."


def _ties(one: Result, other: Result) -> bool:
    return isclose(one.step_ms, other.step_ms, rel_tol=_TIE)


def _tie_break(best: Result, tied: Result) -> str:
    own, other = max(best.peak_memory_gib), max(tied.peak_memory_gib)
    if own < other:
        return f"ties with {tied.schedule} in less memory ({memory(own)} against {memory(other)})"
    return f"ties with {tied.schedule}"
