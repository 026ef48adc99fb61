"""Chooses which backwards of a plan overlap with the forward that follows them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from pipeloom.simulator.base.errors import PlanError
from pipeloom.simulator.engine.memory import fits, held_gib, usable_gib
from pipeloom.simulator.engine.scorer import OnePass, score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.overlap.cutter import Cutter, Rule
from pipeloom.simulator.schedules.jobs import Job, Pair
from pipeloom.simulator.spec.setup import Setup

Pairs = dict[Job, Pair]

# The jobs that `best` may score while it refines its choice, in about a fifth of a second.
# A count, not a clock, so that a scenario always gives the same plan.
_JOB_BUDGET = 100_000
_WORTHWHILE = 1 - 1e-9


def _rule(setup: Setup) -> Rule | None:
    """Return how the setup's pairs are cut, if it has any. The rest holds for any collective."""
    return setup.tp_overlap if setup.tp > 1 and setup.tp_overlap in ("paddle", "best") else None


def may_pair(setup: Setup) -> bool:
    return _rule(setup) is not None


def pairable(jobs: Sequence[Job]) -> Iterator[Job]:
    """Yield each backward that a forward directly follows, and that forward."""
    return (job for two in pairwise(jobs) if two[1][1] == "F" and two[0][1] in "BI" for job in two)


def add_pairs(draft: Draft) -> Draft:
    """Return the draft with the pairs that its setup asks for."""
    rule = _rule(draft.setup)
    if rule is None:
        return draft
    cutter = Cutter(draft)
    if rule == "paddle":
        return cutter.priced(_possible_pairs(draft, cutter, rule))
    return _keep_what_helps(draft, cutter)


def with_priced_pairs(draft: Draft, pairs: Mapping[Job, Pair]) -> Draft:
    if pairs and draft.setup.costs is not None:
        raise PlanError("overlapped pairs need the cost model's op lists, but costs are given.")
    return Cutter(draft).priced(pairs) if pairs else draft


def _possible_pairs(draft: Draft, cutter: Cutter, rule: Rule) -> Pairs:
    pairs = {
        job: pair
        for jobs in draft.jobs
        for job, following in pairwise(jobs)
        if job.kind in "BI" and following.kind == "F" and (pair := cutter.cut(job, following, rule))
    }
    return _without_deadlock(cutter, pairs)


def _without_deadlock(cutter: Cutter, pairs: Pairs) -> Pairs:
    """Drop each pair whose forward's input waits, through other ranks, for its own gradient."""
    backward_of = {pair.forward: backward for backward, pair in pairs.items()}
    for waiting in OnePass(cutter.priced(pairs)).deadlocks() if pairs else ():
        forward = next((job for job in waiting if job and job in backward_of), None)
        if forward is None:  # The jobs deadlock by themselves, which scoring will report.
            break
        del pairs[backward_of.pop(forward)]
    return pairs


def _keep_what_helps(draft: Draft, cutter: Cutter) -> Draft:
    """Start from no pairs, and change a group of them at a time while that helps."""
    rules: tuple[Rule, ...] = ("best", "late", "paddle")
    offers = [_that_fit(draft, cutter, _possible_pairs(draft, cutter, rule)) for rule in rules]
    step_ms, kept = score(draft), draft
    scorings = max(len(offers), _JOB_BUDGET // sum(map(len, draft.jobs)))
    for _, (group, offer) in zip(range(scorings), _moves(draft, offers)):
        pairs = {job: pair for job, pair in kept.pairs.items() if job not in group}
        pairs |= {job: offer[job] for job in group if job in offer}
        if pairs == kept.pairs:
            continue
        trial = cutter.priced(pairs)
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
    """Drop the pairs whose second live micro-batch would push a plan that fits over the limit."""
    if not pairs or not fits(draft):
        return pairs
    paired, limit_gib = cutter.priced(pairs), usable_gib(draft)
    return {
        job: pairs[job]
        for rank, jobs in enumerate(draft.jobs)
        for job, (during_gib, _) in zip(jobs, held_gib(paired, rank))
        if job in pairs and during_gib <= limit_gib
    }
