"""One stage per rank and whole backwards. These schedules differ only in their warm-up."""

from pipeloom.simulator.schedules.jobs import Job
from pipeloom.simulator.schedules.phases import alternate, passes
from pipeloom.simulator.schedules.shape import Shape


def f_then_b(shape: Shape, rank: int) -> list[Job]:
    """Every forward, then every backward."""
    return _in_order(shape, rank, warm_up=shape.micro_batches)


def one_f_one_b(shape: Shape, rank: int) -> list[Job]:
    """The shortest warm-up that fills the pipeline, and so the least memory."""
    return _in_order(shape, rank, warm_up=shape.pp - rank)


def eager_1f1b(shape: Shape, rank: int) -> list[Job]:
    """1F1B with a deeper warm-up, so that a transfer has a whole job to hide behind."""
    return _in_order(shape, rank, warm_up=2 * (shape.pp - rank) - 1)


def _in_order(shape: Shape, stage: int, warm_up: int) -> list[Job]:
    batch = range(shape.micro_batches)
    return alternate(passes(stage, "F", batch), passes(stage, "B", batch), warm_up)
