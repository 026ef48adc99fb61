"""Tells a slow stage from a slow machine, and finds the layer split that evens the stages."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median, median_low
from typing import Literal, NamedTuple

from pipeloom.simulator.analysis.steps import TracedStep
from pipeloom.simulator.base.wording import duration
from pipeloom.simulator.engine.timeline import work_ms

_NOTABLY_SLOWER = 1.05
_MOST_NAMED = 3
_PARTS_PER_STAGE = 100  # Stand in for layers where their number is not known.


class Slow(NamedTuple):
    kind: Literal["stage", "machine"]
    pp_rank: int
    dp_rank: int | None  # None for a stage.
    stage: int | None  # None for a machine.
    ms: float  # Its compute in a step.
    others_ms: float

    @property
    def ratio(self) -> float:
        return self.ms / self.others_ms


class EvenSplit(NamedTuple):
    shares: list[float]  # Of the layers, by stage.
    layers: list[int] | None
    step_ms: float


class Imbalance:
    def __init__(self, steps: Sequence[TracedStep]) -> None:
        self._replicas = list(steps[0].replicas)
        self._placement = steps[0].replicas[self._replicas[0]].placement
        by_step: defaultdict[tuple[int, int], list[float]] = defaultdict(lambda: [0.0] * len(steps))
        for index, step in enumerate(steps):
            for dp_rank, replica in step.replicas.items():
                for spans in replica.timeline.jobs:
                    for span in spans:
                        by_step[dp_rank, span.job.stage][index] += work_ms(span)
        stages = range(len(self._placement))
        self._stage_ms = {
            dp_rank: [median(by_step[dp_rank, stage]) for stage in stages]
            for dp_rank in self._replicas
        }
        # The lower median, so that one slow machine of two does not count as its stage's time.
        self._typical_ms = list(map(median_low, zip(*self._stage_ms.values())))
        self.slow_stages = _slowest_first(self._find_slow_stages())
        self.slow_machines = _slowest_first(self._find_slow_machines())

    @property
    def sentences(self) -> list[str]:
        sentences = list(map(self._stage_sentence, self.slow_stages[:_MOST_NAMED]))
        if sentences and len(self._replicas) == 1:
            sentences.append(
                f"The slowest is pp rank {self.slow_stages[0].pp_rank}: with one replica, the "
                "cause may be its work or its machine."
            )
        pp = len(set(self._placement))
        dp_ranks = [slow.dp_rank for slow in self.slow_machines]
        whole = [dp_rank for dp_rank in self._replicas if dp_ranks.count(dp_rank) == pp > 1]
        sentences += [
            f"The replica of dp rank {dp_rank} is slow at every stage: its data takes longer, or "
            "all its machines do."
            for dp_rank in whole[:_MOST_NAMED]
        ]
        machines = [slow for slow in self.slow_machines if slow.dp_rank not in whole]
        sentences += [
            f"One machine is slow: pp rank {slow.pp_rank} of dp rank {slow.dp_rank} computes for "
            f"{duration(slow.ms)} a step, against {duration(slow.others_ms)} in other replicas."
            for slow in machines[:_MOST_NAMED]
        ]
        if more := sum(len(each[_MOST_NAMED:]) for each in (self.slow_stages, whole, machines)):
            sentences.append(f"Others that are slow: {more}.")
        return sentences or ["No rank computes notably longer than the others."]

    def even_layers(self, layers: Sequence[int] | None) -> tuple[list[int], list[int]]:
        """Return the present split and the one whose slowest stage is fastest.

        All layers are taken to cost the same. What a stage takes beyond its layers, such as the
        head and the loss, stays with it.
        """
        present = list(layers or [_PARTS_PER_STAGE] * len(self._typical_ms))
        layer_ms = per_layer_ms(dict(enumerate(self._typical_ms)), present)
        split, times = list(present), list(self._typical_ms)
        for _ in range(sum(present)):
            movable = [stage for stage, count in enumerate(split) if count > 1]
            giver = max(movable, key=times.__getitem__, default=None)
            taker = times.index(min(times))
            if giver is None or times[taker] + layer_ms >= times[giver]:
                break
            for stage, change in ((giver, -1), (taker, 1)):
                split[stage] += change
                times[stage] += change * layer_ms
        return present, split

    def _stage_sentence(self, slow: Slow) -> str:
        where = " in every replica" if len(self._replicas) > 1 else ""
        return (
            f"Stage {slow.stage} is slow{where}: it computes for {duration(slow.ms)} a step, "
            f"against {duration(slow.others_ms)} for the other stages."
        )

    def _find_slow_stages(self) -> list[Slow]:
        return [
            Slow("stage", rank, None, stage, self._typical_ms[stage], others_ms)
            for stage, rank in enumerate(self._placement)
            if (others_ms := _others_ms(self._typical_ms, stage))
            and all(_is_slow(times, stage) for times in self._stage_ms.values())
        ]

    def _find_slow_machines(self) -> list[Slow]:
        found = []
        for rank in sorted(set(self._placement)):
            times = [
                sum(ms for ms, owner in zip(stage_ms, self._placement) if owner == rank)
                for stage_ms in self._stage_ms.values()
            ]
            found += [
                Slow("machine", rank, dp_rank, None, times[index], _others_ms(times, index))
                for index, dp_rank in enumerate(self._replicas)
                if _is_slow(times, index)
            ]
        return found


def per_layer_ms(stage_ms: Mapping[int, float], layers: Sequence[int]) -> float:
    """Most stages hold nothing but layers."""
    return median_low(
        [ms / layers[stage] for stage, ms in stage_ms.items() if layers[stage]] or [0]
    )


def _others_ms(times: Sequence[float], index: int) -> float:
    return median([*times[:index], *times[index + 1 :]] or [0.0])


def _is_slow(times: Sequence[float], index: int) -> bool:
    return times[index] > _NOTABLY_SLOWER * _others_ms(times, index) > 1e-6


def _slowest_first(found: list[Slow]) -> list[Slow]:
    return sorted(found, key=lambda slow: -slow.ratio)
