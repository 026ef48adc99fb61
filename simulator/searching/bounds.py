"""Lower bounds on a step's time and peak memory, each tighter and slower than the one before.

None may exceed the true figure of any plan that it stands for, or the search could miss that plan.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import inf
from typing import NamedTuple

from pipeloom.simulator.costs.step import StepCosts
from pipeloom.simulator.schedules.shape import Shape
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.searching.outline import Outline, Tally, outline_of
from pipeloom.simulator.searching.pairs import Savings
from pipeloom.simulator.spec.setup import Setup

_ROUNDING = 1 - 1e-9  # Sums taken in another order differ in their last digits.


class Want(NamedTuple):
    """A kind of plan that the search still looks for."""

    cap_gib: float
    limit_ms: float = inf  # Per sequence.
    mends: bool = False  # Whether it counts plans that would first have to be made to fit.


class Bound(NamedTuple):
    ms: float
    gib: float
    resident_gib: float = 0.0  # No split and no recomputation needs less.
    activation_gib_ms: float = 0.0  # The mean rank's activations, summed over the step's time.
    redo_ms: float = inf  # An estimate of what recomputing every layer would add.

    def ms_within(self, cap_gib: float) -> float:
        """With less room, fewer micro-batches are in flight, so the step takes longer."""
        if self.gib > cap_gib:
            return inf
        if not self.activation_gib_ms:
            return self.ms
        return max(self.ms, self.activation_gib_ms / (cap_gib - self.resident_gib))

    def ms_for(self, want: Want) -> float:
        """A share of the activations is freed by recomputing that share of the layers."""
        ms, room_gib = self.ms_within(want.cap_gib), want.cap_gib - self.resident_gib
        if not want.mends or ms == self.ms or room_gib <= 0:
            return ms
        needed_gib = max(self.gib - self.resident_gib, self.activation_gib_ms / (self.ms or 1))
        return min(ms, self.ms + self.redo_ms * (1 - room_gib / needed_gib))


class Priced:
    """Priced stages, which bound the schedules that place them that way."""

    def __init__(
        self,
        setup: Setup,
        stages: tuple[Stage, ...],
        costs: StepCosts,
        savings_ms: Savings | None,
        estimates: bool = False,
    ) -> None:
        self.stages, self.costs = stages, costs
        self._setup = setup
        # Under `ep_overlap` pairing may swap jobs, so the schedule's order gives only an estimate.
        self._uses_order = estimates or not setup.ep_overlap
        self._shape = setup.shape
        self._closing_ms = _closing_ms(costs)
        self._ms = [{kind: job.ms for kind, job in cost.jobs.items()} for cost in costs.stages]
        self.savings_ms = savings_ms
        onward_ms = (*costs.transfer_ms, 0.0)
        # From the step's start to when a micro-batch can reach each stage, and the far end.
        self._reach_ms = [
            *accumulate((ms["F"] + t for ms, t in zip(self._ms, onward_ms)), initial=0.0)
        ]
        self._finish_ms = self._least_finish_ms()
        resident_gib = max(sum(rank.resident_gib.values()) for rank in costs.ranks)
        # For any job order: each rank waits for its first input, and then has its work to do.
        self.bound = Bound(self._step_ms(self._finish_ms), _ROUNDING * resident_gib)
        self._ranks = {0, max(range(setup.pp), key=self._finish_ms.__getitem__)}

    def schedule_bound(self, schedule: str) -> Bound:
        """Bound a named schedule, from the job order of the first rank and of the busiest."""
        if not self._uses_order:
            return self.bound
        outlines = {rank: outline_of(schedule, self._shape, rank) for rank in self._ranks}
        splits = any(kind == "I" for each in outlines.values() for _, kind in each.jobs)
        backward_ms = [min(ms["I"], ms["B"]) if splits else ms["B"] for ms in self._ms]
        # From the start of each stage's backward until its gradient has passed the first stage.
        drain_ms = [*accumulate(map(sum, zip(backward_ms, (0.0, *self.costs.transfer_ms))))]
        finish_ms = self._finish_ms.copy()
        for rank, outline in outlines.items():
            last = outline.last_backward
            end_ms = self._last_backward_end_ms(outline, drain_ms)
            finish_ms[rank] = max(finish_ms[rank], end_ms + self._total_ms(outline.left_over))
            finish_ms[0] = max(
                finish_ms[0], end_ms + drain_ms[last.stage] - backward_ms[last.stage]
            )
        gib = max(self._warm_up_gib(rank, outline) for rank, outline in outlines.items())
        return Bound(self._step_ms(finish_ms), max(self.bound.gib, _ROUNDING * gib))

    def can_pair(self, schedule: str) -> bool:
        ranks = range(self._setup.pp)
        return any(outline_of(schedule, self._shape, rank).paired for rank in ranks)

    def warm_up_bound(self, schedule: str) -> Bound:
        """Most candidates are too large by the first rank's warm-up alone, which is soon known."""
        if not self._uses_order:
            return self.bound
        outline = outline_of(schedule, short_step(self._shape), 0)
        gib = self._warm_up_gib(0, outline)
        return self.bound._replace(gib=max(self.bound.gib, _ROUNDING * gib))

    def _last_backward_end_ms(self, outline: Outline, drain_ms: Sequence[float]) -> float:
        """A rank idles where it has too little to do while a micro-batch makes its round trip."""

        def gradient_due_ms(stage: int) -> float:
            return self._reach_ms[-1] + drain_ms[-1] - drain_ms[stage]

        first_stage = min(stage for stage, _ in outline.warm_up)
        fill_ms = self._reach_ms[first_stage]
        due_ms = gradient_due_ms(outline.first_backward.stage)
        early_idle_ms = max(0.0, due_ms - fill_ms - self._total_ms(outline.warm_up))
        forward, backward = outline.last_forward, outline.last_backward
        late_idle_ms = 0.0
        if forward.micro_batch == backward.micro_batch:
            sent_ms = self._reach_ms[forward.stage] + self._ms[forward.stage]["F"]
            trip_ms = gradient_due_ms(backward.stage) - sent_ms
            late_idle_ms = max(0.0, trip_ms - self._total_ms(outline.cool_down))
        idle_ms = (sum if outline.alternates else max)((early_idle_ms, late_idle_ms))
        work_ms = self._total_ms(outline.jobs) - self._total_ms(outline.left_over)
        if saving_ms := self.savings_ms:
            paired = outline.jobs if self._setup.ep_overlap else outline.paired
            work_ms -= sum(n * saving_ms[stage][kind] for (stage, kind), n in paired.items())
        return fill_ms + work_ms + idle_ms

    def _least_finish_ms(self) -> list[float]:
        finish_ms = [0.0] * self._setup.pp
        for index, (stage, ms) in enumerate(zip(self.stages, self._ms)):
            if self.savings_ms:
                ms = {kind: ms[kind] - self.savings_ms[index][kind] for kind in ms}
            start_ms = finish_ms[stage.rank] or self._reach_ms[index]
            each_ms = ms["F"] + min(ms["B"], ms["I"] + ms["W"])
            finish_ms[stage.rank] = start_ms + self._setup.micro_batches * each_ms
        return finish_ms

    def _warm_up_gib(self, rank: int, outline: Outline) -> float:
        stages, (first, kind, _) = self.costs.stages, outline.first_backward
        held_gib = sum(
            n * stages[stage].activation_gib for (stage, _), n in outline.warm_up.items()
        )
        resident_gib = sum(self.costs.ranks[rank].resident_gib.values())
        return resident_gib + held_gib + stages[first].jobs[kind].workspace_gib

    def _total_ms(self, tally: Tally) -> float:
        return sum(count * self._ms[stage][kind] for (stage, kind), count in tally.items())

    def _step_ms(self, finish_ms: Sequence[float]) -> float:
        return _ROUNDING * max(end + ms for end, ms in zip(finish_ms, self._closing_ms))


def short_step(shape: Shape) -> Shape:
    """A shorter step, of whole groups, warms up no deeper, and its jobs are far sooner listed."""
    pp, count, micro_batches = shape
    groups = 4 if count <= 2 else 2  # With more stages on a rank, a group has more jobs.
    return Shape(pp, count, min(micro_batches, groups * pp))


def _closing_ms(costs: StepCosts) -> list[float]:
    """Return the least time from each rank's last job to the step's end."""
    gathers_ms = [rank.collective_ms.get("parameters", 0.0) for rank in costs.ranks]
    update_ms = max(rank.optimizer_ms + ms for rank, ms in zip(costs.ranks, gathers_ms))
    return [
        sum(rank.collective_ms.values()) - ms + update_ms
        for rank, ms in zip(costs.ranks, gathers_ms)
    ]
