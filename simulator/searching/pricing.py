"""The middle levels of the search: a layout's stages are split and priced, under one schedule."""

from collections.abc import Hashable, Iterator
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from pipeloom.simulator.costs.blocks import block_costs
from pipeloom.simulator.costs.prices import price
from pipeloom.simulator.costs.step import StepCosts
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.drafts import draft_schedule
from pipeloom.simulator.planning.layer_split import split_layers
from pipeloom.simulator.planning.overlap.pairs import may_pair
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.schedules.jobs import JobLists
from pipeloom.simulator.schedules.shape import Shape
from pipeloom.simulator.schedules.stages import Stage, make_stages
from pipeloom.simulator.searching.bounds import Bound, Priced, short_step
from pipeloom.simulator.searching.branches import Branch, Level
from pipeloom.simulator.searching.pairs import gains_from_pairs, savings_ms
from pipeloom.simulator.searching.space import Space
from pipeloom.simulator.searching.timing import FREED_BY_SPLIT, Timing
from pipeloom.simulator.spec.setup import Setup

_LONG_STEP = 8  # In groups of `pp` micro-batches.
_ROUNDING_GIB = 1e-6
_SURE_SHARE = 0.75  # Of the time that a rank's further layers take. A bubble may hide the rest.


class _Candidate(NamedTuple):
    setup: Setup
    placement: tuple[int, ...]
    # The candidates of one layout and placement share their splits and prices, with pairs or not.
    alike: Hashable
    bound: Bound


class Pricing:
    def __init__(self, space: Space, timing: Timing, estimates: bool) -> None:
        self._space, self._timing, self._estimates = space, timing, estimates
        self._variants = lru_cache(maxsize=256)(partial(_variants, space))
        self._splits: dict[Hashable, tuple[int, ...]] = {}
        self._prices: dict[Hashable, tuple[tuple[Stage, ...], StepCosts]] = {}
        self._priced: dict[Hashable, Priced] = {}

    def place(self, layout: Setup, order: tuple[str, int], wider: Bound) -> Iterator[Branch]:
        rules = self._space.splits(layout)
        for variant, unpaired in self._variants(layout):
            if (setup := self._space.plan(variant, order)) is None:
                continue
            if setup.own_jobs is not None:
                for rule in rules:
                    draft = draft_schedule(setup.replace(layer_split=rule))
                    yield from self._timing.time(draft, wider)
                continue
            placement = SCHEDULES[setup.schedule].placement(setup.shape)
            candidate = _Candidate(setup, placement, (unpaired, placement), wider)
            yield (first := self._split(candidate, rules[0]))
            for rule in rules[1:]:
                yield from self._other_split(candidate, rule, rules[0], first)

    def _other_split(
        self, candidate: _Candidate, rule: Any, first_rule: Any, first: Branch
    ) -> Iterator[Branch]:
        own, other = self._layers(candidate, rule), self._layers(candidate, first_rule)
        if own == other:
            return
        if not self._estimates:
            yield self._split(candidate, rule)
            return
        # An even split is seldom faster, so it waits its turn behind the balanced one.
        assert isinstance(first.bound, Bound)
        pp = candidate.setup.pp
        gib = first.bound.gib * min(1.0, sum(own[::pp]) / max(1, sum(other[::pp])))
        ms = first.bound.ms + _added_ms(candidate, own, other)
        bound = first.bound._replace(ms=ms, gib=max(gib, candidate.bound.gib))
        yield first._replace(bound=bound, open=lambda: iter([self._split(candidate, rule)]))

    def _layers(self, candidate: _Candidate, rule: Any) -> tuple[int, ...]:
        if (split := self._splits.get(key := (candidate.alike, rule))) is None:
            setup = candidate.setup.replace(layer_split=rule)
            split = self._splits[key] = split_layers(setup, candidate.placement)
        return split

    def _split(self, candidate: _Candidate, rule: Any) -> Branch:
        setup, split = candidate.setup, self._layers(candidate, rule)
        key, estimates = (candidate.alike, split), self._timing.estimates_pairs
        pairing = setup.tp_overlap, setup.ep_overlap, gains_from_pairs(setup, setup.schedule)
        if (priced := self._priced.get((key, pairing))) is None:
            if key not in self._prices:
                stages = make_stages(candidate.placement, split)
                self._prices[key] = stages, price(setup, stages)
            stages, costs = self._prices[key]
            savings = savings_ms(setup, stages, estimates) if may_pair(setup) else None
            priced = Priced(setup, stages, costs, savings, estimates)
            self._priced[key, pairing] = priced
        bound = _tightened(candidate, priced.warm_up_bound(setup.schedule))
        opening = partial(self._outline, candidate, rule, priced)
        return self._timing.branch(Level.PLACED, setup, bound, opening)

    def _outline(self, candidate: _Candidate, rule: Any, priced: Priced) -> Iterator[Branch]:
        setup = candidate.setup
        needs_pairs = self._space.only_adds_pairs(setup) and not setup.ep_overlap
        if not needs_pairs or priced.can_pair(setup.schedule):
            bound = _tightened(candidate, priced.schedule_bound(setup.schedule))
            weighs = (
                self._estimates and rule != "fit" and setup.micro_batches > _LONG_STEP * setup.pp
            )
            opening = partial(self._weigh if weighs else self._draft, setup, rule, priced, bound)
            yield self._timing.branch(Level.PLACED, setup, bound, opening)

    def _weigh(self, setup: Setup, rule: Any, priced: Priced, bound: Bound) -> Iterator[Branch]:
        """A short step has the peaks of a long one on every rank, at a small part of the work."""
        jobs = _few_jobs(setup.schedule, short_step(setup.shape))
        gib = max(peak_memory_gib(Draft(setup, priced.stages, jobs, priced.costs)))
        bound = bound._replace(gib=max(bound.gib, gib - _ROUNDING_GIB))
        opening = partial(self._draft, setup, rule, priced, bound)
        yield self._timing.branch(Level.PLACED, setup, bound, opening)

    def _draft(self, setup: Setup, rule: Any, priced: Priced, bound: Bound) -> Iterator[Branch]:
        if rule == "fit":
            return self._timing.time(draft_schedule(setup), bound)
        draft = Draft(setup.replace(layer_split=rule), priced.stages, (), priced.costs)
        return self._timing.time(draft, bound, priced.savings_ms)


@lru_cache(maxsize=64)
def _few_jobs(schedule: str, shape: Shape) -> JobLists:
    return SCHEDULES[schedule].jobs(shape)


def _variants(space: Space, layout: Setup) -> list[tuple[Setup, Setup]]:
    """Return each way to send, with a setup whose jobs cost the same outside pairs."""
    overlap = "weight_grad" if layout.tp_overlap == "best" else layout.tp_overlap
    return [
        (each, each.replace(ep_overlap=False, tp_overlap=overlap) if may_pair(each) else each)
        for each in space.transfers(layout)
    ]


def _added_ms(candidate: _Candidate, split: tuple[int, ...], balanced: tuple[int, ...]) -> float:
    """Estimate what a split adds to the step if it makes the head's rank the busiest."""
    setup, placement = candidate.setup, candidate.placement
    if setup.slow_ranks:
        return 0.0
    blocks = block_costs(setup)
    layer_ms = [*blocks.layers.map(attrgetter("ms"))]

    def loads_ms(counts: tuple[int, ...]) -> list[float]:
        loads = [0.0] * setup.pp
        loads[placement[-1]] = blocks.head.ms
        for rank, (start, end) in zip(placement, pairwise(accumulate(counts, initial=0))):
            loads[rank] += sum(layer_ms[start:end])
        return loads

    added_ms = loads_ms(split)[placement[-1]] - max(loads_ms(balanced)) - blocks.embedding.ms
    return _SURE_SHARE * setup.micro_batches * max(0.0, added_ms)


def _tightened(candidate: _Candidate, bound: Bound) -> Bound:
    """Add what the layout's bound knows: the least memory, and what freeing some costs."""
    wider, gib = candidate.bound, bound.gib
    if candidate.setup.layer_split == "fit":  # `bound` is for the split from which that starts.
        gib *= 1 - 2 * FREED_BY_SPLIT
    return Bound(max(bound.ms, wider.ms), max(gib, wider.gib), *wider[2:])
