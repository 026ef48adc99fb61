"""Builds an order by simulating the step, with each rank choosing its next job as it goes.

A rank sees the jobs whose input has arrived or is being made. Of two that would collide, it first
runs the one that leaves the step shorter by their tails, even if that means waiting for it.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from pipeloom.simulator.planning.auto.problem import Problem, StageWork
from pipeloom.simulator.planning.auto.tails import FORWARD, INPUT, WEIGHT, Tails
from pipeloom.simulator.schedules.jobs import Job, Kind


class Policy(NamedTuple):
    """How one stage's jobs are chosen."""

    reserved: int  # For how many micro-batches the rank's earlier stages must leave it room.
    whole: range  # The micro-batches whose backward is not split.
    forward_bias_ms: float  # Added to its forwards' tails.
    weight_bias_ms: float  # Added to its weight gradients' tails.
    waiting_bias_ms: float  # Added to the cost of keeping the rank idle for one of its jobs.


class Order(NamedTuple):
    step_ms: float
    jobs: list[list[Job]]


# When a job could start, its negated tail, its duration, its stage and its pass.
_Option = tuple[float, float, float, int, int]


def greedy_order(problem: Problem, tails: Tails, policies: Sequence[Policy]) -> Order | None:
    """Return an order that fits, or None if the room is too tight for this method."""
    stages = [
        _Stage(work, problem.micro_batches, stage_tails, policy)
        for work, stage_tails, policy in zip(problem.stages, tails, policies)
    ]
    stages[0].arrivals[FORWARD][:-1] = [0.0] * problem.micro_batches
    ranks = [_Rank(problem, rank, stages) for rank in range(len(problem.room_gib))]
    _simulate(problem, stages, ranks)
    if stages[0].backwards < problem.micro_batches:
        return None
    step_ms = max(rank.free_ms + ms for rank, ms in zip(ranks, problem.closing_ms))
    return Order(step_ms, [rank.jobs for rank in ranks])


class _Stage:
    def __init__(
        self, work: StageWork, micro_batches: int, tails: list[list[float]], policy: Policy
    ) -> None:
        self.work, self.tails, self.policy = work, tails, policy
        self.least_ms = work.least_ms
        # Activations and gradients, by micro-batch. The one past the last never arrives.
        self.arrivals = [[inf] * (micro_batches + 1) for _ in (FORWARD, INPUT)]
        self.forwards = self.backwards = 0
        self.held: deque[int] = deque()  # The micro-batches whose W is still to run.


class _Rank:
    def __init__(self, problem: Problem, rank: int, stages: Sequence[_Stage]) -> None:
        self._stages = {index: stages[index] for index in reversed(problem.stages_on[rank])}
        self._micro_batches = problem.micro_batches
        self._room_gib = problem.safe_room_gib(rank)
        self._workspace_gib = problem.room_gib[rank] - self._room_gib
        work_ms = sum(sum(stage.least_ms) for stage in self._stages.values())
        self._left_ms = problem.micro_batches * work_ms + problem.closing_ms[rank]
        self.free_ms = 0.0
        self.wake_ms = 0.0  # When it next looks for a job.
        self.jobs: list[Job] = []

    def choose(self, now_ms: float) -> _Option | None:
        options = self._options(now_ms)
        if not options:
            return None
        options.sort()
        best = options[0]
        for other in options[1:]:
            start, tail, ms = best[0], -best[1], best[2]
            other_start, other_tail, other_ms = other[0], -other[1], other[2]
            if other_start == start:
                if other_tail - other_ms > tail - ms:
                    best = other
            elif other_start < start + ms:
                left = self._left_ms + self._stages[other[3]].policy.waiting_bias_ms
                if_waited = other_start + max(other_tail, other_ms + tail, left)
                if if_waited < start + max(tail, ms + other_tail, left):
                    best = other
        return best

    def _options(self, now_ms: float) -> list[_Option]:
        options = []
        room_gib = self._room_gib
        for index, stage in self._stages.items():
            work, tails, policy = stage.work, stage.tails, stage.policy
            forward, backward = stage.forwards, stage.backwards
            if (arrival := stage.arrivals[INPUT][backward]) < inf:
                tail = tails[INPUT][backward]
                options.append((max(arrival, now_ms), -tail, work.ms["I"], index, INPUT))
            arrival = stage.arrivals[FORWARD][forward]
            if arrival < inf and work.activation_gib <= room_gib:
                tail = tails[FORWARD][forward] + policy.forward_bias_ms
                options.append((max(arrival, now_ms), -tail, work.ms["F"], index, FORWARD))
            if stage.held:
                tail = tails[WEIGHT][backward - len(stage.held)] + policy.weight_bias_ms
                options.append((now_ms, -tail, work.ms["W"], index, WEIGHT))
            # Without this, earlier stages could take all the room, and no backward would begin.
            unclaimed = min(backward + policy.reserved, self._micro_batches) - forward
            if unclaimed > 0:
                room_gib -= unclaimed * work.activation_gib
        return options

    def run(self, index: int, pass_: int, now_ms: float) -> int:
        """Run a stage's next job of a pass, and return its micro-batch."""
        stage = self._stages[index]
        work = stage.work
        kind: Kind
        if pass_ == FORWARD:
            kind, micro_batch = "F", stage.forwards
            stage.forwards += 1
            self._room_gib -= work.activation_gib
        elif pass_ == WEIGHT:
            kind, micro_batch = "W", stage.held.popleft()
            self._room_gib += work.weight_grad_gib
        else:
            micro_batch = stage.backwards
            stage.backwards += 1
            can_split = work.workspace_gib["I"] <= self._room_gib + self._workspace_gib
            self._room_gib += work.activation_gib
            can_split = can_split and work.weight_grad_gib <= self._room_gib
            if not can_split or micro_batch in stage.policy.whole:
                kind = "B"
                self._left_ms -= stage.least_ms[WEIGHT]
            else:
                kind = "I"
                stage.held.append(micro_batch)
                self._room_gib -= work.weight_grad_gib
        self._left_ms -= stage.least_ms[pass_]
        self.free_ms = self.wake_ms = now_ms + work.ms[kind]
        self.jobs.append(Job(index, kind, micro_batch))
        return micro_batch


def _simulate(problem: Problem, stages: Sequence[_Stage], ranks: Sequence[_Rank]) -> None:
    wakes = [(0.0, number) for number in range(len(ranks))]
    link_free_ms: dict[tuple[int, int], float] = defaultdict(float)
    while wakes:
        now_ms, number = heappop(wakes)
        rank = ranks[number]
        if now_ms != rank.wake_ms:
            continue
        option = rank.choose(now_ms)
        if option is None:
            rank.wake_ms = inf
            continue
        start_ms, _, _, index, pass_ = option
        if start_ms > now_ms:  # Something more urgent may turn up by then.
            rank.wake_ms = start_ms
            heappush(wakes, (start_ms, number))
            continue
        micro_batch = rank.run(index, pass_, now_ms)
        heappush(wakes, (rank.free_ms, number))
        work = stages[index].work
        if pass_ == FORWARD and index + 1 == len(stages):
            stages[index].arrivals[INPUT][micro_batch] = rank.free_ms
            continue
        if pass_ == FORWARD:
            target, delay_ms = stages[index + 1], work.forward_delay_ms
        elif pass_ == INPUT and index > 0:
            target, delay_ms = stages[index - 1], work.backward_delay_ms
        else:
            continue
        arrival_ms = rank.free_ms + delay_ms
        if problem.links_queue:
            link = number, target.work.rank
            arrival_ms = link_free_ms[link] = max(arrival_ms, link_free_ms[link] + delay_ms)
        target.arrivals[pass_][micro_batch] = arrival_ms
        peer = ranks[target.work.rank]
        if (wake_ms := max(arrival_ms, peer.free_ms)) < peer.wake_ms:
            peer.wake_ms = wake_ms
            heappush(wakes, (wake_ms, target.work.rank))
