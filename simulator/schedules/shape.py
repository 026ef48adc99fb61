"""What a schedule may know, and the ways in which it may place stages on ranks."""

from collections.abc import Callable
from typing import NamedTuple

from pipeloom.simulator.schedules.jobs import Job


class Shape(NamedTuple):
    pp: int
    virtual_stages: int
    micro_batches: int


def looped(shape: Shape) -> tuple[int, ...]:
    """Place stages round the ranks: 0, 1, 2, 0, 1, 2."""
    return tuple(range(shape.pp)) * shape.virtual_stages


def v_shaped(shape: Shape) -> tuple[int, ...]:
    """Place stages down the ranks and back: 0, 1, 2, 2, 1, 0."""
    down = tuple(range(shape.pp))
    return tuple(
        rank for turn in range(shape.virtual_stages) for rank in (down[::-1] if turn % 2 else down)
    )


class Schedule(NamedTuple):
    name: str
    order: Callable[[Shape, int], list[Job]]  # One rank's jobs.
    description: str  # One line, for someone who is choosing a schedule.
    virtual_stages: range = range(1, 2)  # The stages per rank that it takes.
    placement: Callable[[Shape], tuple[int, ...]] = looped

    def jobs(self, shape: Shape) -> list[list[Job]]:
        return [self.order(shape, rank) for rank in range(shape.pp)]
