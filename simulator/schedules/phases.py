"""The pieces from which schedules are put together."""

from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import count

from pipeloom.simulator.schedules.jobs import Job, Kind, make_job

# A job without its micro-batch: it stands for the oldest one that is due for that pass.
Pass = tuple[int, Kind]


def passes(stage: int, kind: Kind, micro_batches: Iterable[int]) -> list[Job]:
    return [make_job((stage, kind, micro_batch)) for micro_batch in micro_batches]


def alternate(forwards: list[Job], backwards: list[Job], warm_up: int) -> list[Job]:
    """Run `warm_up` forwards, then a backward and a forward in turn, then the other backwards."""
    later = forwards[warm_up:]
    steady = [job for turn in zip(backwards, later) for job in turn]
    return forwards[:warm_up] + steady + backwards[len(later) :]


def split_backwards(jobs: list[Job], lag: int) -> list[Job]:
    """Split each backward, and hold its W back until `lag` more input gradients have left."""
    split = []
    held: deque[Job] = deque()
    for job in jobs:
        if job.kind != "B":
            split.append(job)
            continue
        split.append(make_job((job.stage, "I", job.micro_batch)))
        held.append(make_job((job.stage, "W", job.micro_batch)))
        if len(held) > lag:
            split.append(held.popleft())
    return [*split, *held]


def numbered(order: Iterable[Pass], micro_batches: int) -> list[Job]:
    """Give each pass its micro-batch, and leave out those past the last one.

    A valid order stays valid when whole micro-batches are left out of it. So a schedule whose
    phases need a full pipeline serves a short step too.
    """
    forwards: dict[int, count[int]] = defaultdict(count)
    backwards: dict[int, count[int]] = defaultdict(count)
    held: dict[int, deque[int]] = defaultdict(deque)
    jobs = []
    for stage, kind in order:
        if kind == "W":
            micro_batch = held[stage].popleft()
        else:
            micro_batch = next((forwards if kind == "F" else backwards)[stage])
        if kind == "I":
            held[stage].append(micro_batch)
        if micro_batch < micro_batches:
            jobs.append(make_job((stage, kind, micro_batch)))
    return jobs
