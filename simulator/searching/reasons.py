"""Why a plan lost to the best one."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from math import isclose
from operator import itemgetter

from pipeloom.simulator.base.wording import duration, memory, percent
from pipeloom.simulator.engine.memory import usable_gib
from pipeloom.simulator.results.breakdown import parts_of_jobs
from pipeloom.simulator.searching.best_first import Found


def slowdown(found: Found, best: Found) -> float:
    """Return how much longer `found` takes per sequence: 0.1 is 10%."""
    own, least = found.preference[0], best.preference[0]
    return 0.0 if isclose(own, least, rel_tol=1e-9) or not least else own / least - 1


def explainer(best: Found) -> Callable[[Found], str]:
    """Return a function that says why a plan lost."""
    return partial(_why_lost, best=best, best_parts=cache(partial(_time_parts, best)))


def _why_lost(found: Found, best: Found, best_parts: Callable[[], dict[str, float]]) -> str:
    loss, excess_gib = slowdown(found, best), found.gib - usable_gib(found.outline)
    if excess_gib > 0:
        speed = f"{percent(-loss)} faster, but" if loss < 0 else "It"
        return f"{speed} does not fit: {memory(excess_gib)} too much."
    if loss < 0 and found.standing().fit != best.standing().fit:
        return f"{percent(-loss)} faster, but tight: {memory(-excess_gib)} to spare."
    if loss < 0 and found.gib > best.gib:
        speed = percent(-loss) if loss <= -0.001 else "Under 0.1%"
        return f"{speed} faster, but needs {memory(found.gib - best.gib)} more."
    if loss <= -0.001:
        return f"{percent(-loss)} faster, which is too little to prefer it."
    if loss <= 0:
        more_gib = found.gib - best.gib
        return f"No slower, but needs {memory(more_gib)} more." if more_gib > 0 else "No slower."
    own, least = _time_parts(found), best_parts()
    scale = best.outline.setup.global_batch_size / found.outline.setup.global_batch_size
    extra_ms = Counter({part: ms * scale - least[part] for part, ms in own.items()})
    (first, first_ms), (second, second_ms) = extra_ms.most_common(2)
    causes = f"{duration(first_ms)} more {first}"
    if second_ms > first_ms / 3:
        causes += f", {duration(second_ms)} more {second}"
    return f"{percent(loss) if loss >= 0.001 else 'Under 0.1%'} slower: {causes}."


def _time_parts(found: Found) -> dict[str, float]:
    """Split the mean rank's step. Unlike a result's breakdown, this needs no timeline."""
    draft = found.draft
    costs = draft.costs
    tally = Counter(map(itemgetter(0, 1), chain.from_iterable(draft.jobs)))
    alone_ms = sum(costs.stages[stage].jobs[kind].ms * n for (stage, kind), n in tally.items())
    hidden_ms = sum(
        costs.job_ms(backward) + costs.job_ms(forward) - costs.pairs[backward].end_ms
        for backward, forward, _ in draft.pairs.values()
    )
    in_jobs = parts_of_jobs(draft.jobs, costs, alone_ms - hidden_ms)
    totals_ms = {
        "compute": in_jobs["forward"] + in_jobs["backward"],
        "recomputation": in_jobs["recompute"],
        "in tp collectives": in_jobs["tensor_parallel"],
        "in the experts' all-to-alls": in_jobs["expert_parallel"],
        "in cp exchanges": in_jobs["context_parallel"],
        "waiting for FSDP": in_jobs["fsdp"],
        "in dp collectives": sum(sum(rank.collective_ms.values()) for rank in costs.ranks),
        "in the optimizer": sum(rank.optimizer_ms for rank in costs.ranks),
    }
    parts = {part: ms / draft.setup.pp for part, ms in totals_ms.items()}
    return parts | {"bubble": found.ms - sum(parts.values())}
