"""Several stages per rank, placed round the ranks.

The micro-batches travel in groups. A rank takes a whole group through one of its stages before it
turns to the next, by when the group's first micro-batch has come round again.
"""

from itertools import accumulate, pairwise

from pipeloom.simulator.schedules.jobs import Job, make_job
from pipeloom.simulator.schedules.phases import alternate, split_backwards
from pipeloom.simulator.schedules.shape import Shape


def interleaved_1f1b(shape: Shape, rank: int) -> list[Job]:
    """1F1B over groups of about `pp` micro-batches (Narayanan et al., 2021)."""
    return _in_groups(shape, rank, _smallest_groups(shape), lead=2 * (shape.pp - rank) - 1)


def interleaved_zero_bubble(shape: Shape, rank: int) -> list[Job]:
    """ZBH1's warm-up and late weight gradients, over the same groups."""
    jobs = _in_groups(shape, rank, _smallest_groups(shape), lead=shape.pp - rank)
    return split_backwards(jobs, lag=rank)


def looped_bfs(shape: Shape, rank: int) -> list[Job]:
    """Breadth first: one group, and every forward before any backward (Lamy-Poirier, 2023)."""
    return _in_groups(shape, rank, [range(shape.micro_batches)], lead=shape.micro_batches)


def _smallest_groups(shape: Shape) -> list[range]:
    """A group of fewer than `pp` would leave ranks idle, so the others share the remainder."""
    groups = max(1, shape.micro_batches // shape.pp)
    size, larger = divmod(shape.micro_batches, groups)
    edges = accumulate((size + (group < larger) for group in range(groups)), initial=0)
    return [range(start, end) for start, end in pairwise(edges)]


def _in_groups(shape: Shape, rank: int, groups: list[range], lead: int) -> list[Job]:
    """Warm up until the first group reaches the rank's last stage, and for `lead` more forwards."""
    stages = range(rank, shape.pp * shape.virtual_stages, shape.pp)
    forwards = [make_job((stage, "F", i)) for group in groups for stage in stages for i in group]
    backwards = [
        make_job((stage, "B", i)) for group in groups for stage in stages[::-1] for i in group
    ]
    return alternate(forwards, backwards, warm_up=len(groups[0]) * (len(stages) - 1) + lead)
