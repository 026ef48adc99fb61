"""Chooses which backwards of a plan overlap with the forward that follows them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from math import inf

from pipeloom.simulator.base.errors import PlanError
from pipeloom.simulator.costs.fit import memory_limits
from pipeloom.simulator.engine.memory import held_gib, peak_memory_gib
from pipeloom.simulator.engine.scorer import OnePass, score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.overlap.cutter import Cutter, Rule
from pipeloom.simulator.planning.overlap.lists import pairs_for_tp
from pipeloom.simulator.planning.overlap.orders import pairable_orders
from pipeloom.simulator.schedules.jobs import Job, Pair
from pipeloom.simulator.spec.setup import Setup

Pairs = dict[Job, Pair]

# The jobs that `best` may score while it refines its choice, in about a fifth of a second.
# A count, not a clock, so that a scenario always gives the same plan.
_JOB_BUDGET = 100_000
_EXPERT_JOB_BUDGET = 20_000  # Less, since those pairs also try several orders.
_WORTHWHILE = 1 - 1e-9


def may_pair(setup: Setup) -> bool:
    return setup.ep_overlap or pairs_for_tp(setup)


def pairable(jobs: Sequence[Job]) -> Iterator[Job]:
    """Yield each backward that a forward directly follows, and that forward."""
    return (job for two in pairwise(jobs) if two[1][1] == "F" and two[0][1] in "BI" for job in two)


def add_pairs(draft: Draft) -> Draft:
    """Return the draft with the pairs that its setup asks for."""
    setup = draft.setup
    if not may_pair(setup):
        return draft
    cutter = Cutter(draft)
    if setup.ep_overlap:
        return _add_expert_pairs(draft, cutter)
    if setup.tp_overlap == "paddle":
        return cutter.priced(draft, _possible_pairs(draft, cutter, "paddle"))
    rules: list[Rule] = ["best", "late", "paddle"]
    offers = [_offer(draft, cutter, rule) for rule in rules]
    return _keep_what_helps(draft, cutter, offers, _JOB_BUDGET)


def _add_expert_pairs(draft: Draft, cutter: Cutter) -> Draft:
    """Pair for the all-to-alls, and then try the cuts that `tp_overlap` asks for."""
    draft, pairs = _best_order(draft, cutter)
    offers = [pairs, _offer(draft, cutter, "experts_late")]
    paired = _keep_what_helps(draft, cutter, offers, _EXPERT_JOB_BUDGET)
    if not pairs_for_tp(draft.setup):
        return paired
    rules: list[Rule] = ["all", "best", "late"] if draft.setup.tp_overlap == "best" else ["paddle"]
    offers = [_offer(draft, cutter, rule) for rule in rules]
    return _keep_what_helps(paired, cutter, offers, _JOB_BUDGET)


def _best_order(draft: Draft, cutter: Cutter) -> tuple[Draft, Pairs]:
    """Return the draft, or the variant of its order that is faster once paired, with the pairs."""
    best = draft, _offer(draft, cutter, "experts")
    best_ms = 0.0  # Not worth finding until there is a variant.
    for jobs in pairable_orders(draft.jobs, [stage.rank for stage in draft.stages]):
        best_ms = best_ms or min(score(draft), score(cutter.priced(*best)))
        order = replace(draft, jobs=jobs)
        if _limit_gib(order) <= _limit_gib(draft) and (pairs := _offer(order, cutter, "experts")):
            with suppress(PlanError):
                if (step_ms := score(cutter.priced(order, pairs))) < best_ms * _WORTHWHILE:
                    best, best_ms = (order, pairs), step_ms
    return best


def _offer(draft: Draft, cutter: Cutter, rule: Rule) -> Pairs:
    return _that_fit(draft, cutter, _possible_pairs(draft, cutter, rule))


def with_priced_pairs(draft: Draft, pairs: Mapping[Job, Pair]) -> Draft:
    if pairs and draft.setup.costs is not None:
        raise PlanError("overlapped pairs need the cost model's op lists, but costs are given.")
    return Cutter(draft).priced(draft, pairs) if pairs else draft


def _possible_pairs(draft: Draft, cutter: Cutter, rule: Rule) -> Pairs:
    pairs = {
        job: pair
        for jobs in draft.jobs
        for job, following in pairwise(jobs)
        if job.kind in "BI" and following.kind == "F" and (pair := cutter.cut(job, following, rule))
    }
    return _without_deadlock(draft, cutter, pairs)


def _without_deadlock(draft: Draft, cutter: Cutter, pairs: Pairs) -> Pairs:
    """Drop each pair whose forward's input waits, through other ranks, for its own gradient."""
    backward_of = {pair.forward: backward for backward, pair in pairs.items()}
    for waiting in OnePass(cutter.priced(draft, pairs)).deadlocks() if pairs else ():
        forward = next((job for job in waiting if job and job in backward_of), None)
        if forward is None:  # The jobs deadlock by themselves, which scoring will report.
            break
        del pairs[backward_of.pop(forward)]
    return pairs


def _keep_what_helps(draft: Draft, cutter: Cutter, offers: list[Pairs], job_budget: int) -> Draft:
    """Start from the draft's pairs, and change a group of them at a time while that helps."""
    step_ms, kept = score(draft), draft
    scorings = max(len(offers), job_budget // sum(map(len, draft.jobs)))
    for _, (group, offer) in zip(range(scorings), _moves(draft, offers)):
        offered = {job: offer[job] for job in group if job in offer}
        if offered == {job: kept.pairs[job] for job in group if job in kept.pairs}:
            continue
        pairs, costs = dict(kept.pairs), dict(kept.costs.pairs)
        for job in group & pairs.keys():
            del pairs[job], costs[job]
        pairs |= offered
        costs |= cutter.priced(draft, offered).costs.pairs
        trial = replace(draft, pairs=pairs, costs=replace(draft.costs, pairs=costs))
        try:
            trial_ms = score(trial)
        except PlanError:  # Pairs from two rules may wait for each other.
            continue
        # A pair that gains nothing still costs memory, so dropping it needs only a tie.
        fewer = len(pairs) < len(kept.pairs)
        if trial_ms < step_ms * _WORTHWHILE or (fewer and trial_ms <= step_ms):
            step_ms, kept = trial_ms, trial
    return kept


def _moves(draft: Draft, offers: list[Pairs]) -> Iterator[tuple[set[Job], Pairs]]:
    """Yield backwards and the pairs to give them: all of them, then by rank, then singly."""
    backwards = dict.fromkeys(job for offer in offers for job in offer)
    yield from ((set(backwards), offer) for offer in offers)
    by_rank = [{job for job in jobs if job in backwards} for jobs in reversed(draft.jobs)]
    for group in (*by_rank, *by_rank[::-1], *({job} for job in backwards)):
        yield from ((group, offer) for offer in ({}, *offers))


def _that_fit(draft: Draft, cutter: Cutter, pairs: Pairs) -> Pairs:
    """Drop the pairs whose second live micro-batch would make a safe plan tight, or any too big."""
    if not pairs or (limit_gib := _limit_gib(draft)) == inf:
        return pairs
    paired = cutter.priced(draft, pairs)
    return {
        job: pairs[job]
        for rank, jobs in enumerate(draft.jobs)
        for job, (during_gib, _) in zip(jobs, held_gib(paired, rank))
        if job in pairs and during_gib <= limit_gib
    }


def _limit_gib(draft: Draft) -> float:
    """Return the highest peak with the same fit as the draft's."""
    peak_gib = max(peak_memory_gib(draft))
    return next((limit for limit in memory_limits(draft.setup) if peak_gib <= limit), inf)
