"""Trades time for memory on the ranks that need it: by moving layers, or by recomputing some."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations, product
from typing import NamedTuple

from pipeloom.simulator.costs.fit import memory_limits
from pipeloom.simulator.costs.prices import price
from pipeloom.simulator.engine.memory import draft_fit, peak_memory_gib, without_repeats
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.layer_split import split_layers
from pipeloom.simulator.schedules.stages import make_stages
from pipeloom.simulator.spec.setup import Setup

Counts = tuple[int, ...]  # One for each stage.

# Counts, not clocks, so that a scenario always gives the same plan.
_STAGES_PRICED = 20_000
_LAST_TRIES = 300  # Once no layer can move to a rank that stays safe.
_JOBS_SCORED = 40_000
_FEW_STAGES = 6  # Up to here, a split has few enough neighbours to try them all.
_REBALANCINGS = 2
_ROUNDING = 1e-9


def fit_split(draft: Draft, quick: bool = False) -> Draft | None:
    """Return the draft with a split that makes every rank safe at the least cost in time, or None.

    `draft` has no pairs. If it is safe, it keeps its split. With `quick`, no step is scored: the
    layers go to the least busy ranks that have room.
    """
    if draft_fit(draft) != "safe":
        fitter = _Fitter(draft)
        if not (trial := fitter.moved_layers(give_up=True)).is_safe:
            return None
        draft = replace((trial if quick else fitter.quickened(trial)).draft, jobs=draft.jobs)
    return replace(draft, setup=replace(draft.setup, layer_split=_split_of(draft)))


def safest_split(draft: Draft) -> Draft:
    """As `fit_split`, but try longer, and if no split is safe return the leanest."""
    if draft_fit(draft) == "safe":
        return draft
    fitter = _Fitter(draft)
    trial = fitter.moved_layers(give_up=False)
    return replace((fitter.quickened(trial) if trial.is_safe else trial).draft, jobs=draft.jobs)


def fit_recompute(draft: Draft) -> Draft | None:
    """Return the draft with the fewest recomputed layers that make each rank safe, or None.

    `draft` has no pairs, and its own `recompute` is replaced. Unless its split is `even` or listed,
    layers then move away from the stages that recomputation has slowed.
    """
    setup, fitter = draft.setup, _Fitter(draft)
    if setup.costs is not None:
        return None
    found: dict[Counts, Draft | None] = {}
    split = _split_of(draft)
    while split not in found and len(found) <= _REBALANCINGS:
        found[split] = fitted = fitter.recomputing(split)
        if fitted and setup.layer_split in ("balanced", "fit"):
            split = split_layers(replace(fitted.setup, layer_split="balanced"), fitter.placement)
    return _fastest([each for each in found.values() if each])


class _Trial(NamedTuple):
    draft: Draft  # Its jobs give the peaks, but not the time.
    excess_gib: list[float]  # By rank: how far the peak is above the safe limit, or 0.

    @property
    def split(self) -> Counts:
        return _split_of(self.draft)

    @property
    def is_safe(self) -> bool:
        return not any(self.excess_gib)

    @property
    def worst_first(self) -> list[float]:
        return sorted(self.excess_gib, reverse=True)


class _Fitter:
    """Tries other splits and recomputation under one job order."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._safe_gib = draft, memory_limits(draft.setup).safe_gib
        self._few_jobs = [without_repeats(jobs) for jobs in draft.jobs]
        self._tries = max(8, _STAGES_PRICED // len(draft.stages))
        self.placement = [stage.rank for stage in draft.stages]
        self._own = [
            [stage for stage, rank in enumerate(self.placement) if rank == own]
            for own in range(draft.setup.pp)
        ]

    def _try(self, setup: Setup, split: Sequence[int]) -> _Trial:
        self._tries -= 1
        stages = make_stages(self.placement, split)
        draft = Draft(setup, stages, self._few_jobs, price(setup, stages))
        return _Trial(draft, [max(0.0, gib - self._safe_gib) for gib in peak_memory_gib(draft)])

    def moved_layers(self, give_up: bool) -> _Trial:
        """Move one layer at a time off the fullest rank, to the least busy that has room."""
        setup = self._draft.setup
        trial = self._try(setup, _split_of(self._draft))
        if setup.costs is not None:  # Given sizes do not follow the layers.
            return trial
        full: set[int] = set()  # Stages that a further layer would make unsafe.
        while not trial.is_safe and (moved := self._relieved(trial, full, keep_safe=True)):
            trial = moved
        if not trial.is_safe:
            self._tries = min(self._tries, _LAST_TRIES)
        while not (trial.is_safe or give_up) and (
            moved := self._relieved(trial, set(), keep_safe=False) or self._exchanged(trial)
        ):
            trial = moved
        return trial

    def _relieved(self, trial: _Trial, full: set[int], keep_safe: bool) -> _Trial | None:
        rank, split = trial.excess_gib.index(max(trial.excess_gib)), trial.split
        stage_ms, rank_ms = self._loads_ms(trial)

        def busy(stage: int) -> tuple[float, float, float, int]:
            own = self.placement[stage]
            # Ties go to later stages, which hold fewer micro-batches at once.
            return trial.excess_gib[own], round(rank_ms[own], 9), round(stage_ms[stage], 9), -stage

        takers = sorted(range(len(split)), key=busy)
        # The longest of the rank's stages gives, so that they stay even.
        for giver in sorted(self._own[rank], key=lambda stage: -split[stage]):
            for taker in takers:
                if taker in full or self._tries <= 0 or not (new := _moved(split, giver, taker)):
                    continue
                moved, other = self._try(trial.draft.setup, new), self.placement[taker]
                if keep_safe and other != rank and moved.excess_gib[other]:
                    full.add(taker)
                elif moved.worst_first < trial.worst_first:
                    return moved
        return None

    def _exchanged(self, trial: _Trial) -> _Trial | None:
        """Try two moves at once, as when ranks must trade a large layer for a small one."""
        if len(trial.split) > _FEW_STAGES:
            return None
        splits = {two for one in _neighbours(trial.split) for two in (one, *_neighbours(one))}
        tried = (self._try(trial.draft.setup, split) for split in sorted(splits) if self._tries > 0)
        best = min(tried, key=lambda each: each.worst_first, default=trial)
        return best if best.worst_first < trial.worst_first else None

    def quickened(self, trial: _Trial) -> _Trial:
        """Make any further move that is safe and shortens the step."""
        scorings = _JOBS_SCORED // sum(map(len, self._draft.jobs))
        step_ms = self._step_ms(trial) if scorings else 0.0
        moves = self._safe_moves(trial)
        for _ in range(scorings):
            if (moved := next(moves, None)) is None:
                break
            if (ms := self._step_ms(moved)) < step_ms * (1 - _ROUNDING):
                trial, step_ms, moves = moved, ms, self._safe_moves(moved)
        return trial

    def _safe_moves(self, trial: _Trial) -> Iterator[_Trial]:
        """Yield moves from the busiest stages to the least busy first."""
        stage_ms, rank_ms = self._loads_ms(trial)
        loads = [rank_ms[rank] + ms for rank, ms in zip(self.placement, stage_ms)]
        stages, split, full = sorted(range(len(loads)), key=loads.__getitem__), trial.split, set()
        for giver, taker in product(reversed(stages), stages):
            if self._tries > 0 and taker not in full and (new := _moved(split, giver, taker)):
                if (moved := self._try(trial.draft.setup, new)).is_safe:
                    yield moved
                elif len(split) > _FEW_STAGES:
                    full.add(taker)

    def _loads_ms(self, trial: _Trial) -> tuple[list[float], list[float]]:
        """Return the time of a forward and a backward, for each stage and for each rank."""
        stage_ms = [cost.jobs["F"].ms + cost.jobs["B"].ms for cost in trial.draft.costs.stages]
        return stage_ms, [sum(stage_ms[stage] for stage in own) for own in self._own]

    def _step_ms(self, trial: _Trial) -> float:
        return score(replace(trial.draft, jobs=self._draft.jobs))

    def recomputing(self, split: Counts) -> Draft | None:
        """A rank's layers are taken evenly from its stages, or else from its first ones.

        The first stages hold the most micro-batches, but uneven stages may stall the pipeline.
        """
        in_turn = [
            [(nth, stage) for stage in own for nth in range(split[stage])] for own in self._own
        ]
        ways = [in_turn] if len(split) == len(self._own) else [[*map(sorted, in_turn)], in_turn]
        fitted = [self._fewest_recomputed(split, way) for way in ways]
        return _fastest([replace(each.draft, jobs=self._draft.jobs) for each in fitted if each])

    def _fewest_recomputed(
        self, split: Counts, in_turn: Sequence[Sequence[tuple[int, int]]]
    ) -> _Trial | None:
        """Bisect for all ranks at once, since none depends on another."""

        def attempt(totals: Sequence[int]) -> _Trial:
            counts = [0] * len(split)
            for layers, total in zip(in_turn, totals):
                for _, stage in layers[:total]:
                    counts[stage] += 1
            setup = replace(
                self._draft.setup,
                recompute="full" if any(counts) else "none",
                recompute_layers=tuple(counts) if 0 < sum(counts) < sum(split) else None,
                layer_split=split,
            )
            return self._try(setup, split)

        too_few = [0] * len(in_turn)
        needs = attempt(too_few).excess_gib
        enough = [len(layers) if excess else 0 for layers, excess in zip(in_turn, needs)]
        if not attempt(enough).is_safe:
            return None
        while any(high - low > 1 for low, high in zip(too_few, enough)):
            middle = [(low + high + 1) // 2 for low, high in zip(too_few, enough)]
            for rank, excess in enumerate(attempt(middle).excess_gib):
                (too_few if excess else enough)[rank] = middle[rank]
        return attempt(enough)


def _split_of(draft: Draft) -> Counts:
    return tuple(len(stage.layers) for stage in draft.stages)


def _moved(split: Counts, giver: int, taker: int) -> Counts | None:
    """Only the first and last stages may be left with no layers."""
    if giver == taker or split[giver] <= (0 < giver < len(split) - 1):
        return None
    return tuple(count - (stage == giver) + (stage == taker) for stage, count in enumerate(split))


def _neighbours(split: Counts) -> list[Counts]:
    moves = permutations(range(len(split)), 2)
    return [moved for giver, taker in moves if (moved := _moved(split, giver, taker))]


def _fastest(drafts: Sequence[Draft]) -> Draft | None:
    return drafts[0] if len(drafts) == 1 else min(drafts, key=score, default=None)
