"""When each pass runs. Every rank takes the micro-batches in turn, round after round.

Round 0 carries the prompts, and each later one a new token. A micro-batch starts its next round as
soon as its own tokens are back on the first rank. Pass `round × micro_batches + micro_batch` is
numbered so in the timeline.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.costs.workload import workload_of
from pipeloom.simulator.engine.timeline import JobSpan, MemorySample, Timeline, TransferSpan
from pipeloom.simulator.inference import costs
from pipeloom.simulator.plan.actions import Message
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.jobs import Job

# The pass and the rank, the job's start and end, and those of the message that it sends.
_Visit = tuple[int, int, float, float, float, float]


class TokenTimes(NamedTuple):
    """When each micro-batch's tokens are chosen."""

    first_ms: list[float]
    last_ms: list[float]


class _Segment(NamedTuple):
    """Decoding rounds over which each rank's job time grows linearly with the keys."""

    rounds: range
    base_round: int
    base_ms: list[float]
    growth_ms: list[float]

    def job_ms(self, number: float) -> list[float]:
        later = number - self.base_round
        return [base + later * growth for base, growth in zip(self.base_ms, self.growth_ms)]

    def total_ms(self) -> list[float]:
        middle = (self.rounds.start + self.rounds.stop - 1) / 2
        return [len(self.rounds) * ms for ms in self.job_ms(middle)]


class Passes:
    def __init__(self, plan: Plan) -> None:
        setup, stages = plan.setup, plan.stages
        prompt_len, self._rounds = costs.lengths(setup)
        self.plan = plan
        self.memory = [costs.rank_memory(setup, stage) for stage in stages]
        self._count = setup.micro_batches
        self._prompt_ms = costs.job_ms(setup, stages, costs.prompt_ms(setup))
        self._prompt_link_ms = costs.link_ms(setup, prompt_len)
        self._token_link_ms = costs.link_ms(setup, 1)
        self._segments = _segments(plan)

    @cached_property
    def busy_ms(self) -> list[float]:
        """Each rank's time in jobs."""
        totals_ms = [segment.total_ms() for segment in self._segments]
        return [self._count * sum(parts) for parts in zip(self._prompt_ms, *totals_ms)]

    @property
    def lower_bound_ms(self) -> float:
        """The busiest rank's work, or one micro-batch's way through all rounds."""
        return max(*self.busy_ms, sum(self.busy_ms) / self._count)

    @cached_property
    def token_times(self) -> TokenTimes:
        count, last = self._count, len(self.memory) - 1
        first_ms, last_ms = [], [0.0] * count
        for number, rank, _, end_ms, _, _ in self._visits():
            if rank == last:
                last_ms[number % count] = end_ms
                if number < count:
                    first_ms.append(end_ms)
        return TokenTimes(first_ms, last_ms)

    @property
    def end_ms(self) -> float:
        return self.token_times.last_ms[-1]

    @gc_paused()
    def timeline(self) -> Timeline:
        ranks, returned = len(self.memory), self._count * (self._rounds - 1)
        jobs: list[list[JobSpan]] = [[] for _ in range(ranks)]
        transfers = []
        for number, rank, start_ms, end_ms, left_ms, arrived_ms in self._visits():
            jobs[rank].append(JobSpan(Job(rank, "F", number), start_ms, end_ms))
            if rank < ranks - 1 or (ranks > 1 and number < returned):
                message, target = Message(rank, "F", number), (rank + 1) % ranks
                transfers.append(TransferSpan(message, rank, target, left_ms, arrived_ms))
        memory = [
            [
                MemorySample(0.0, sum(held)),
                MemorySample(spans[self._count - 1].end_ms, sum(held) - held.workspace_gib),
            ]
            for held, spans in zip(self.memory, jobs)
        ]
        return Timeline(jobs, transfers, [[] for _ in jobs], memory)

    def _visits(self) -> Iterator[_Visit]:
        ready_ms = [0.0] * self._count
        rank_free_ms, link_free_ms = [0.0] * len(self.memory), [0.0] * len(self.memory)
        for number in range(self._rounds):
            times = list(enumerate(zip(*self._round_ms(number))))
            for micro_batch, clock in enumerate(ready_ms):
                for rank, (job_ms, link_ms) in times:
                    start_ms = max(clock, rank_free_ms[rank])
                    end_ms = rank_free_ms[rank] = start_ms + job_ms
                    left_ms = max(end_ms, link_free_ms[rank])
                    clock = link_free_ms[rank] = left_ms + link_ms
                    yield number * self._count + micro_batch, rank, start_ms, end_ms, left_ms, clock
                ready_ms[micro_batch] = clock

    def _round_ms(self, number: int) -> tuple[list[float], list[float]]:
        """Return each rank's job time and link time."""
        if number == 0:
            return self._prompt_ms, self._prompt_link_ms
        segment = next(each for each in self._segments if number in each.rounds)
        return segment.job_ms(number), self._token_link_ms


def _segments(plan: Plan) -> list[_Segment]:
    """Cut the decoding rounds wherever the keys outgrow a sliding window."""
    setup = plan.setup
    prompt_len, rounds = costs.lengths(setup)
    windows = {layer.window for layer in workload_of(setup).model.layer_specs.distinct}
    filled = {size - prompt_len for size in windows if size and 0 < size - prompt_len < rounds}
    times_ms = {
        number: costs.job_ms(setup, plan.stages, costs.decoding_ms(setup, prompt_len + number))
        for number in sorted({0, *filled, rounds})
    }
    return [
        _Segment(
            range(max(1, start), stop),
            start,
            first_ms,
            [(after - first) / (stop - start) for first, after in zip(first_ms, after_ms)],
        )
        for (start, first_ms), (stop, after_ms) in pairwise(times_ms.items())
    ]
