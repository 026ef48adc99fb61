"""A job's tail is the least time from its start to the end of the step.

Tails are lower bounds, and they say how urgent each job is.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pipeloom.simulator.planning.auto.problem import Problem

FORWARD, INPUT, WEIGHT = PASSES = range(3)

# By stage, pass and micro-batch. A whole backward counts as the input gradient.
Tails = list[list[list[float]]]


class Depth(NamedTuple):
    """How many micro-batches a stage may have begun, and not yet taken through a backward half."""

    before_input: int
    before_weight: int


def find_tails(problem: Problem, depths: Sequence[Depth]) -> Tails:
    """Follow each job's longest chain of dependents, given that forwards wait for room."""
    count = problem.micro_batches
    # A second half of zeros stands for the micro-batches past the last.
    tails: Tails = [[[0.0] * 2 * count for _ in PASSES] for _ in problem.stages]
    _follow_chains(problem, depths, tails, [count - 1])
    for stage, depth in enumerate(depths):
        _count_work(problem, stage, depth, tails[stage])
    _follow_chains(problem, depths, tails, range(count - 1, -1, -1))
    return tails


def _follow_chains(
    problem: Problem, depths: Sequence[Depth], tails: Tails, micro_batches: Sequence[int]
) -> None:
    stages = [
        (passes, work.least_ms, depth, work, problem.closing_ms[work.rank])
        for passes, work, depth in zip(tails, problem.stages, depths)
    ]
    for k in micro_batches:
        after = 0.0  # The tail of the job that takes this one's output.
        for (f, i, w), (_, input_ms, weight_ms), depth, work, closing_ms in stages:
            w[k] = max(w[k], weight_ms + max(w[k + 1], f[k + depth.before_weight], closing_ms))
            after = max(after + work.backward_delay_ms, w[k], i[k + 1], f[k + depth.before_input])
            after = i[k] = max(i[k], input_ms + after)
        for (f, _, _), (forward_ms, _, _), _, work, _ in reversed(stages):
            after = f[k] = max(f[k], forward_ms + max(after + work.forward_delay_ms, f[k + 1]))


def _count_work(problem: Problem, stage: int, depth: Depth, tails: list[list[float]]) -> None:
    """A rank does one job at a time, so all that must lie between two of its jobs adds up."""
    count, work = problem.micro_batches, problem.stages[stage]
    ms = work.least_ms
    forward_ms, input_ms, weight_ms = ms
    # lead[a][b]: by how many micro-batches pass b's first dependent of a job of pass a is ahead.
    lead = ((0, 0, 0), (depth.before_input, 0, 0), (depth.before_weight, depth.before_weight, 0))
    siblings = [(other, problem.stages[other].least_ms) for other in problem.stages_on[work.rank]]
    earlier_ms = sum(i + w for other, (_, i, w) in siblings if other < stage)
    later_ms = sum(f + i + w for other, (f, i, w) in siblings if other > stage)
    after_last = [tails[pass_][count - 1] - ms[pass_] for pass_ in PASSES]
    for pass_, last in ((pass_, last) for pass_ in PASSES for last in PASSES):
        f, i, w = (count - lead[pass_][other] - lead[other][last] for other in PASSES)
        floors = [
            after_last[last]
            + (forward_ms * (f - k) if f > k else 0.0)
            + (input_ms * (i - k) if i > k else 0.0)
            + (weight_ms * (w - k) if w > k else 0.0)
            for k in range(count - lead[pass_][last])
        ]
        if last == WEIGHT and len(siblings) > 1:
            earlier, later = count - lead[pass_][INPUT], count - lead[pass_][FORWARD]
            floors = [
                floor + earlier_ms * max(earlier - k, 0) + later_ms * max(later - k, 0)
                for k, floor in enumerate(floors)
            ]
        tails[pass_][: len(floors)] = map(max, tails[pass_], floors)
