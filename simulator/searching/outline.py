"""A rank's job order, reduced to the few counts that bound its time and memory.

An outline does not depend on costs, so all candidates of one schedule and shape share it.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from pipeloom.simulator.planning.overlap.pairs import pairable
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.schedules.jobs import Job, Kind
from pipeloom.simulator.schedules.shape import Shape

Tally = Mapping[tuple[int, Kind], int]  # Jobs by stage and kind.


class Outline(NamedTuple):
    jobs: Tally
    first_backward: Job
    warm_up: Tally  # The forwards before it.
    last_forward: Job
    last_backward: Job
    cool_down: Tally  # The jobs between those two.
    left_over: Tally  # The weight gradients after the last backward.
    alternates: bool  # Whether the last forward comes after the first backward.
    paired: Tally  # Each backward that a forward directly follows, and that forward.


@lru_cache(maxsize=8192)
def outline_of(schedule: str, shape: Shape, rank: int) -> Outline:
    jobs = SCHEDULES[schedule].order(shape, rank)
    kinds = "".join(map(itemgetter(1), jobs)).replace("I", "B")
    first_backward, last_backward = kinds.find("B"), kinds.rfind("B")
    last_forward = kinds.rfind("F")
    return Outline(
        jobs=_tally(jobs),
        first_backward=jobs[first_backward],
        warm_up=_tally(jobs[:first_backward]),
        last_forward=jobs[last_forward],
        last_backward=jobs[last_backward],
        cool_down=_tally(jobs[last_forward + 1 : last_backward]),
        left_over=_tally(jobs[last_backward + 1 :]),
        alternates=last_forward > first_backward,
        paired=_tally(pairable(jobs)) if "BF" in kinds else {},
    )


def _tally(jobs: Iterable[Job]) -> Tally:
    return Counter(map(itemgetter(0, 1), jobs))
