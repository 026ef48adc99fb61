"""A recording is the list of moments at which a rank began something, in one step.

It is cheap enough to be always on: a clock reading on a CPU, and on CUDA an event that no step
awaits. `measured_timeline.py` joins the ranks' recordings; fault messages read the end.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch

from pipeloom.executor.base.clocks import HostClock, clock_for
from pipeloom.executor.comm.faults import Activity
from pipeloom.simulator.plan.actions import input_of, output_of
from pipeloom.simulator.plan.plan import Plan

# A state's subject: the job that is running or has just finished; the message that is awaited; the
# name of a closing span, or of a wait for other ranks, with the ranks that take part in it.
# "reducing" is the end of a job under FSDP. The last two are of a collective beside the compute,
# and leave the rank in the state that it was in.
State = Literal[
    "running", "finished", "reducing", "receiving", "sending", "closing", "waiting", "idle",
    "started", "awaited",
]  # fmt: skip
BESIDE: tuple[State, ...] = ("started", "awaited")
_Entry = tuple[State, Any, Any]  # With its subject, and the clock's stamp.


class Mark(NamedTuple):
    state: State
    subject: Any
    time_ms: float


class Recording:
    def __init__(
        self, device: torch.device, timed: bool = True, may_serialize: bool = False
    ) -> None:
        """`may_serialize` is for timing work that overlaps nothing: it always gets exact times."""
        self.timed = timed
        self._clock = clock_for(device, may_serialize) if timed else HostClock()
        self._stamp = self._clock.stamp
        self._entries: list[_Entry] = []

    @property
    def has_times(self) -> bool:
        return self.timed and bool(self._entries)

    def mark(self, state: State, subject: object = None) -> None:
        self._entries.append((state, subject, self._stamp()))

    @contextmanager
    def during(self, state: State, name: str, peers: tuple[int, ...] = ()) -> Iterator[None]:
        self.mark(state, Activity(name, peers))
        yield
        self.mark("idle")

    def marks(self) -> list[Mark]:
        """Return the marks on this host's `perf_counter`. On CUDA, this waits for the last one."""
        times_ms = self._clock.times_ms([stamp for _, _, stamp in self._entries])
        return [
            Mark(state, subject, at) for (state, subject, _), at in zip(self._entries, times_ms)
        ]

    def activity(self, plan: Plan, world_ranks: tuple[int, ...]) -> Activity | None:
        """Return what the device is at, which the host may be ahead of. Any thread may ask."""
        entries = [entry for entry in self._entries[:] if entry[0] not in BESIDE]
        if not entries:
            return None
        state, subject, _ = entries[self._clock.last_passed([stamp for _, _, stamp in entries])]
        return _describe(state, subject, plan, world_ranks)


def _describe(
    state: State, subject: Any, plan: Plan, world_ranks: tuple[int, ...]
) -> Activity | None:
    if state == "idle":
        return None
    if state in ("closing", "waiting"):
        name, peers = subject
        return Activity(f"in the {name} phase" if state == "closing" else name, peers)
    if state == "running":
        return Activity(f"running {subject}")
    if state == "reducing":
        return Activity(f"reducing the gradients of {subject}")
    if state == "finished":
        return Activity(f"posting the transfers that follow {subject}")
    placement = plan.placement
    source, target = placement[subject.stage], placement[subject.target_stage]
    if state == "sending":
        job = next(job for job in plan.jobs[source] if output_of(job, len(placement)) == subject)
        return Activity(f"waiting after {job} to send {subject}", (world_ranks[target],))
    job = next(job for job in plan.jobs[target] if input_of(job, len(placement)) == subject)
    return Activity(f"waiting in {job} for {subject}", (world_ranks[source],))
