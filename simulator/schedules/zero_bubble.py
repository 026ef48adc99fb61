"""One stage per rank and split backwards (Qi et al., "Zero Bubble Pipeline Parallelism", 2024).

No rank waits for a weight gradient. So later ranks hold theirs back, which sends the input
gradients up the pipeline sooner and leaves work for the time when it drains.
"""

from pipeloom.simulator.schedules.classic import eager_1f1b, one_f_one_b
from pipeloom.simulator.schedules.jobs import Job
from pipeloom.simulator.schedules.phases import split_backwards
from pipeloom.simulator.schedules.shape import Shape


def zb_h1(shape: Shape, rank: int) -> list[Job]:
    """1F1B, with each rank holding back as many Ws as keep it within rank 0's memory."""
    return split_backwards(one_f_one_b(shape, rank), lag=rank)


def zb_h2(shape: Shape, rank: int) -> list[Job]:
    """The same at twice the depth, so that forwards fill the wait for the first gradient."""
    return split_backwards(eager_1f1b(shape, rank), lag=2 * rank)
