"""Searches for the balanced split when layers differ."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

_ROUNDING = 1e-9
_SLACK = 1e-11  # For sums taken in another order. It must stay below `_ROUNDING`.
# How many partial splits may be extended: a count, so that the answer never depends on time.
_VISITS, _VISITS_PER_STAGE = 300, 10


class SplitSearch:
    """Branch and bound, for layers that differ. It is exact unless it runs out of visits.

    With several stages on a rank, the problem is as hard as bin packing.
    """

    def __init__(
        self,
        layers: list[float],
        fixed: list[float],
        placement: Sequence[int],
        slowness: dict[int, float],
    ) -> None:
        self._fixed, self._placement, self._slowness = fixed, placement, slowness
        self._count, self._last = len(layers), len(placement) - 1
        self._before = [*accumulate(layers, initial=0.0)]
        # The lightest of the layers from each one on. It is divided by, so it is kept above 0.
        lightest = accumulate(reversed(layers), min, initial=max(layers))
        self._lightest = [max(load, _ROUNDING) for load in lightest][::-1]
        self._last_stage = {rank: stage for stage, rank in enumerate(placement)}

    def fastest_ranks(self, split: tuple[int, ...], stage_limit: float) -> tuple[int, ...]:
        """Improve the slowest rank of `split`, with no stage above the limit."""
        self._restart()
        while better := self._within(self.slowest(split)[0] * (1 - _ROUNDING), stage_limit, split):
            split = better
        return split

    def fastest_stages(self, split: tuple[int, ...]) -> tuple[int, ...]:
        """Improve the slowest stage of `split`, with its slowest rank no slower."""
        self._restart()
        rank_limit = self.slowest(split)[0] * (1 + _ROUNDING)
        while better := self._within(rank_limit, self.slowest(split)[1] * (1 - _ROUNDING), split):
            split = better
        return split

    def _restart(self) -> None:
        self._visits_left = _VISITS + _VISITS_PER_STAGE * len(self._placement)
        self._dead_ends: set[object] = set()  # They stay so while the limits only tighten.

    def slowest(self, split: Sequence[int]) -> tuple[float, float]:
        """Return the times of the slowest rank and of the slowest stage."""
        ranks, stages = dict.fromkeys(self._placement, 0.0), []
        edges = pairwise(accumulate(split, initial=0))
        for rank, fixed, (start, end) in zip(self._placement, self._fixed, edges):
            stages.append((fixed + self._before[end] - self._before[start]) * self._slowness[rank])
            ranks[rank] += stages[-1]
        return max(ranks.values()), max(stages)

    def _within(
        self, rank_limit: float, stage_limit: float, near: tuple[int, ...]
    ) -> tuple[int, ...] | None:
        """Return a split whose times keep to the limits, trying those like `near` first."""
        placement, before = self._placement, self._before
        whole = {rank: rank_limit / self._slowness[rank] for rank in placement}
        rank_room, stage_room = whole.copy(), []  # The time that is left for layers.
        for rank, fixed in zip(placement, self._fixed):
            rank_room[rank] -= fixed
            stage_room.append(min(stage_limit, rank_limit) / self._slowness[rank] - fixed)
        if not (rank_limit and stage_limit) or min(*rank_room.values(), *stage_room) < 0:
            return None

        def ends(stage: int, start: int) -> Iterator[int]:
            """Yield where the stage may end, with its load taken from `rank_room` meanwhile."""
            rank = placement[stage]
            loads = (whole[r] - rank_room[r] for r in whole if self._last_stage[r] >= stage)
            state = (stage, start, *(round(load, 9) for load in loads))
            if state in self._dead_ends:
                return
            self._visits_left -= 1
            room = rank_room[rank]
            if self._may_fit(stage, start, rank_room, stage_room):
                least = self._count if stage == self._last else start + (stage > 0)
                most = self._count - max(0, self._last - stage - 1)
                reach = bisect_right(before, before[start] + min(room, stage_room[stage])) - 1
                # A rank's last stage had best take all that it can.
                aim = reach if stage == self._last_stage[rank] else start + near[stage]
                for end in sorted(range(least, min(most, reach) + 1), key=lambda e: abs(e - aim)):
                    rank_room[rank] = room - (before[end] - before[start])
                    yield end
            rank_room[rank] = room
            self._dead_ends.add(state)

        edges, stack = [0], [ends(0, 0)]  # Not recursive, since there may be thousands of stages.
        while stack and self._visits_left > 0:
            del edges[len(stack) :]
            if (end := next(stack[-1], None)) is None:
                stack.pop()
                continue
            edges.append(end)
            if len(stack) == len(placement):
                return tuple(end - start for start, end in pairwise(edges))
            stack.append(ends(len(stack), end))
        return None

    def _may_fit(
        self, stage: int, start: int, rank_room: dict[int, float], stage_room: Sequence[float]
    ) -> bool:
        """Say whether the stages from `stage` on have the time and the places for what is left."""
        lightest = self._lightest[start]
        places = dict.fromkeys(self._placement[stage:], 0)
        needed = places.copy()
        for later, rank in enumerate(self._placement[stage:], stage):
            places[rank] += int(stage_room[later] / lightest + _SLACK)
            needed[rank] += 0 < later < self._last
        layers, time = 0, 0.0
        for rank, count in places.items():
            count = min(count, int(rank_room[rank] / lightest + _SLACK))
            if count < needed[rank]:
                return False
            layers += count
            time += rank_room[rank]
        load = self._before[-1] - self._before[start]
        return layers >= self._count - start and time >= load * (1 - _SLACK)
