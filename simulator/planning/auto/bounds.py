"""A step time that no order of a problem's jobs can beat."""

from collections.abc import Sequence
from itertools import accumulate

from pipeloom.simulator.planning.auto.problem import Problem
from pipeloom.simulator.planning.auto.tails import FORWARD, Depth, find_tails


def lower_bound_ms(problem: Problem) -> float:
    stages = problem.stages
    tails = find_tails(problem, greatest_depths(problem))
    there = [stage.ms["F"] + stage.forward_delay_ms for stage in stages]
    back = [stage.least_ms[1] + stage.backward_delay_ms for stage in reversed(stages)]
    # When the first micro-batch can reach each stage, and when its gradient can.
    reach_ms = list(accumulate(there + back, initial=0.0))
    bounds = [tails[0][FORWARD][0], *_link_bounds(problem, reach_ms)]
    for rank, own in enumerate(problem.stages_on):
        last = own[-1]
        after_forwards_ms = tails[last][FORWARD][problem.micro_batches - 1] - stages[last].ms["F"]
        moments = reach_ms[own[0]], reach_ms[2 * len(stages) - 1 - last], after_forwards_ms
        bounds.append(_rank_bound(problem, rank, *moments))
    return max(bounds)


def greatest_depths(problem: Problem) -> list[Depth]:
    """Return how far ahead each stage could run, if it had its rank's room almost to itself."""
    depths = []
    for index, stage in enumerate(problem.stages):
        # Whatever is in flight here is also in flight on the rank's earlier stages.
        earlier = (other for other in problem.stages_on[stage.rank] if other < index)
        each_gib = stage.activation_gib + sum(problem.stages[s].activation_gib for s in earlier)
        room_gib = problem.room_gib[stage.rank] - stage.workspace_gib["F"]
        waiting = problem.copies(room_gib - each_gib, stage.least_weight_grad_gib)
        depths.append(
            Depth(
                max(1, problem.copies(room_gib, each_gib)), min(waiting + 1, problem.micro_batches)
            )
        )
    return depths


def _rank_bound(
    problem: Problem, rank: int, first_forward_ms: float, first_backward_ms: float, after_ms: float
) -> float:
    """Room limits the work done before a rank's first backward, and left after its last forward."""
    stages = [problem.stages[index] for index in problem.stages_on[rank]]
    count, room_gib = problem.micro_batches, problem.room_gib[rank]
    work_ms = count * sum(sum(stage.least_ms) for stage in stages)
    forwards = [(stage.ms["F"], stage.activation_gib) for stage in stages]
    backwards = [(sum(stage.least_ms[1:]), stage.activation_gib) for stage in stages]
    weights = [(stage.least_ms[2], stage.least_weight_grad_gib) for stage in stages]
    filled_ms = min(_most_work_ms(forwards, room_gib), count * sum(ms for ms, _ in forwards))
    left_ms = min(_most_work_ms(backwards + weights, room_gib), work_ms)
    lost_at_start_ms = max(first_forward_ms, first_backward_ms - filled_ms)
    lost_at_end_ms = max(problem.closing_ms[rank], after_ms - left_ms)
    if count * sum(gib for _, gib in forwards) > room_gib:
        return lost_at_start_ms + work_ms + lost_at_end_ms
    # Every forward may run before any backward, and then the two waits are the same one.
    return work_ms + max(
        lost_at_start_ms + problem.closing_ms[rank], first_forward_ms + lost_at_end_ms
    )


def _most_work_ms(jobs: Sequence[tuple[float, float]], room_gib: float) -> float:
    """Return a ceiling on the time of as many jobs as fit, given each kind's time and size."""
    if not all(gib for _, gib in jobs):
        return float("inf")
    by_size = room_gib * max(ms / gib for ms, gib in jobs)
    by_count = room_gib // min(gib for _, gib in jobs) * max(ms for ms, _ in jobs)
    return min(by_size, by_count)


def _link_bounds(problem: Problem, reach_ms: Sequence[float]) -> list[float]:
    """The last message over a link that queues leaves after all the others have crossed."""
    if not problem.links_queue:
        return []
    alone_ms = reach_ms[-1] + problem.closing_ms[problem.stages[0].rank]
    slowest_ms = max(stage.forward_delay_ms for stage in problem.stages)
    return [alone_ms + (problem.micro_batches - 1) * slowest_ms]
