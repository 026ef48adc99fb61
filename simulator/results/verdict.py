"""One sentence on which plan to pick, and why."""

from collections.abc import Sequence
from contextlib import suppress
from math import isclose

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.wording import duration, memory, percent
from pipeloom.simulator.engine.memory import fits
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.planning.drafts import draft_schedule, with_schedule
from pipeloom.simulator.results.result import Result
from pipeloom.simulator.schedules import SCHEDULES

_BASELINE = "1F1B"  # The baseline: what most frameworks run by default.
_MOST_PASSES_TO_COMPARE = 2048
_TIE = 1e-9


def verdict_among(results: Sequence[Result]) -> str:
    """Recommend the first of `results`, which are in order of preference."""
    best, *others = results
    if not best.fits:
        return f"No schedule fits: {shortfall(best)}"
    pick = f"Pick {best.schedule}: at {duration(best.step_ms)} a step it"
    slower = [other for other in others if other.fits and not _ties(other, best)]
    too_large = [other for other in others if not other.fits and other.step_ms < best.step_ms]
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
    if too_large:
        reasons.append(f"fits where the faster {too_large[0].schedule} does not")
    fallback = "is the only one that fits" if others else f"has a bubble of {percent(best.bubble)}"
    return f"{pick} {', and '.join(reasons) or fallback}."


def verdict_on(result: Result) -> str:
    """Judge one plan, against the named schedules if it is small enough to try them quickly."""
    if not result.fits:
        return f"It does not fit: {shortfall(result)}"
    setup = result.setup
    fits_at = f"{result.schedule} fits, at {duration(result.step_ms)} a step"
    if setup.stage_count * setup.micro_batches > _MOST_PASSES_TO_COMPARE:
        return f"{fits_at}; `pipeloom compare` ranks it against the other schedules."
    rivals = []
    for name in SCHEDULES:
        with suppress(InputError):
            if fits(draft := draft_schedule(with_schedule(setup, name))):
                rivals.append((score(draft), name))
    step_ms, name = min(rivals, default=(result.step_ms, result.schedule))
    if step_ms >= result.step_ms * (1 - _TIE) or name == result.schedule:
        return f"Pick this plan: {fits_at}, and no named schedule that fits is faster."
    return (
        f"{fits_at}, but pick {name}: it fits too, and idles less, for a step of "
        f"{duration(step_ms)}, {percent(1 - step_ms / result.step_ms)} shorter."
    )


def shortfall(result: Result) -> str:
    """Say by how much a plan is too large, and what to change."""
    peaks = result.peak_memory_gib
    problem = (
        f"{result.schedule} needs {memory(max(peaks))} on rank {peaks.index(max(peaks))}, "
        f"{memory(-result.headroom_gib)} too much"
    )
    if result.remedy is None:
        return f"{problem}, and no small change mends that; use more GPUs or more memory."
    return f"{problem}; with {result.remedy} it fits, at {duration(result.remedy.step_ms)} a step."


def _ties(one: Result, other: Result) -> bool:
    return isclose(one.step_ms, other.step_ms, rel_tol=_TIE)


def _tie_break(best: Result, tied: Result) -> str:
    own, other = max(best.peak_memory_gib), max(tied.peak_memory_gib)
    if own < other:
        return f"ties with {tied.schedule} in less memory ({memory(own)} against {memory(other)})"
    return f"ties with {tied.schedule}"
