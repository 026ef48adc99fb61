"""Lower bounds on a step's time and peak memory, each tighter and slower than the one before.

None may exceed the true figure of any plan that it stands for, or the search could miss that plan.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil, inf
from typing import NamedTuple

from pipeloom.simulator.base.limits import GIB
from pipeloom.simulator.costs.blocks import BlockCost, block_costs
from pipeloom.simulator.costs.resident_memory import parameter_bytes
from pipeloom.simulator.costs.step import StepCosts
from pipeloom.simulator.planning.overlap.pairs import may_pair
from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.searching.outline import Outline, Tally, outline_of
from pipeloom.simulator.searching.pairs import Savings
from pipeloom.simulator.spec.models.parameters import shared_parameters
from pipeloom.simulator.spec.setup import Setup

_ROUNDING = 1 - 1e-9  # Sums taken in another order differ in their last digits.
_SHORT_STEP_GROUPS = 4


class Bound(NamedTuple):
    ms: float
    gib: float
    resident_gib: float = 0.0
    activation_gib_ms: float = 0.0  # The mean rank's activations, summed over the step's time.

    def ms_within(self, cap_gib: float) -> float:
        """With less room, fewer micro-batches are in flight, so the step takes longer."""
        if self.gib > cap_gib:
            return inf
        if not self.activation_gib_ms:
            return self.ms
        return max(self.ms, self.activation_gib_ms / (cap_gib - self.resident_gib))


def layout_bound(setup: Setup, share_saved: float = 1.0) -> Bound:
    """Bound every schedule and split. At best, the ranks share the work and the memory evenly.

    With pairs that hide less than all of the collectives, `share_saved`, it is an estimate.
    """
    if setup.model is None or setup.costs is not None:
        return Bound(0.0, 0.0)
    blocks, pp = block_costs(setup), setup.pp
    hidden = share_saved if may_pair(setup) else 0.0

    def least_ms(block: BlockCost, *ways: tuple[Kind, ...]) -> float:
        return min(
            sum(job.ms - hidden * job.collective_ms for job in map(block.jobs.__getitem__, way))
            for way in ways
        )

    def busy_ms(block: BlockCost) -> float:
        return least_ms(block, ("F", "B"), ("F", "I", "W"))

    layers = blocks.least_layers.counts()
    layer_ms, head_ms = [(busy_ms(layer), count) for layer, count in layers], busy_ms(blocks.head)
    work_ms = busy_ms(blocks.embedding) + sum(ms * count for ms, count in layer_ms) + head_ms
    work_ms += 2 * pp * blocks.job_overhead_ms
    slowness = [*dict(setup.slow_ranks).values(), *[1.0] * (pp - len(setup.slow_ranks))]
    busiest_ms = max(
        work_ms / sum(1 / factor for factor in slowness),
        _fullest_rank(layer_ms, pp, head_ms) * min(slowness),
    )

    # A layer's activations are held while their micro-batch goes through it and the later layers.
    trips = blocks.least_layers.map(
        lambda layer: (layer.activation_gib, least_ms(layer, ("F", "B"), ("F", "I")))
    )
    round_trip_ms = activation_gib = held_gib_ms = 0.0
    for (gib, fastest_ms), count in trips.runs(reversed(trips.order)):
        ms = fastest_ms * min(slowness)
        held_gib_ms += count * gib * (round_trip_ms + ms * (count + 1) / 2)
        round_trip_ms += count * ms
        activation_gib += count * gib

    def held_gib(block: BlockCost) -> float:
        return _ROUNDING * sum(parameter_bytes(setup, block.parameters).values()) / GIB

    ends = [blocks.head] if shared_parameters(setup.model) else [blocks.embedding, blocks.head]
    held = [(held_gib(layer), layer.activation_gib, count) for layer, count in layers]
    resident_gib = (sum(map(held_gib, ends)) + sum(gib * count for gib, _, count in held)) / pp
    layer_gib = [(gib + activations, count) for gib, activations, count in held]
    return Bound(
        ms=_ROUNDING * max(setup.micro_batches * busiest_ms, round_trip_ms),
        gib=max(
            resident_gib + activation_gib / pp,
            _fullest_rank(layer_gib, pp, held_gib(blocks.head)),
        ),
        resident_gib=resident_gib,
        activation_gib_ms=setup.micro_batches * held_gib_ms / pp,
    )


def _fullest_rank(layers: Sequence[tuple[float, int]], pp: int, head: float) -> float:
    """Return a load that some rank reaches, since layers are whole and one rank has the head.

    `layers` are loads with their counts. Each gives a bound: leave out the lighter layers, and
    take the heavier ones to weigh as much as it.
    """

    def if_alike(load: float, count: int) -> float:
        if pp == 1:
            return count * load + head
        return min(
            max(own * load + head, ceil((count - own) / (pp - 1)) * load)
            for own in range(ceil(count / pp) + 1)
        )

    return max(
        if_alike(load, sum(count for other, count in layers if other >= load)) for load, _ in layers
    )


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
        # A shorter step, of whole groups, warms up no deeper, and its jobs are far sooner listed.
        count = min(self._shape.micro_batches, _SHORT_STEP_GROUPS * self._shape.pp)
        outline = outline_of(schedule, self._shape._replace(micro_batches=count), 0)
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


def _closing_ms(costs: StepCosts) -> list[float]:
    """Return the least time from each rank's last job to the step's end."""
    gathers_ms = [rank.collective_ms.get("parameters", 0.0) for rank in costs.ranks]
    update_ms = max(rank.optimizer_ms + ms for rank, ms in zip(costs.ranks, gathers_ms))
    return [
        sum(rank.collective_ms.values()) - ms + update_ms
        for rank, ms in zip(costs.ranks, gathers_ms)
    ]
