"""A recording is the list of moments at which a rank began something, in one step.

It is cheap enough to be always on: a clock reading on a CPU, and an event on CUDA that nobody waits
for. `measuring.py` turns the ranks' recordings into a timeline, and fault messages read the end.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, Literal, NamedTuple

import torch

from pipeloom.executor.faults import Activity
from pipeloom.simulator.actions import input_of, output_of
from pipeloom.simulator.plan import Plan

# A state's subject: the job that is running or has just finished; the message that is awaited; the
# name of a closing span, or of an exchange that is no work, with the ranks that take part in it.
State = Literal["running", "finished", "receiving", "sending", "closing", "meeting", "idle"]
_Entry = tuple[State, Any, Any]  # With its subject, and a clock reading or a CUDA event.


class Mark(NamedTuple):
    state: State
    subject: Any
    time_ms: float


class Recording:
    def __init__(self, device: torch.device, timed: bool = True) -> None:
        self.timed = timed
        self._device = device
        self._on_cuda = timed and device.type == "cuda"
        self._stamp: Callable[[], Any] = self._event if self._on_cuda else perf_counter
        if not timed:
            self._stamp = float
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
        """Return the marks on this host's `perf_counter`. On CUDA, this waits for the stream."""
        if not self._on_cuda:
            return [Mark(state, subject, 1000 * at) for state, subject, at in self._entries]
        torch.cuda.current_stream(self._device).synchronize()
        now = self._event()
        now.synchronize()
        first = self._entries[0][2]
        first_ms = 1000 * perf_counter() - first.elapsed_time(now)
        return [
            Mark(state, subject, first_ms + first.elapsed_time(event))
            for state, subject, event in self._entries
        ]

    def activity(self, plan: Plan, world_ranks: tuple[int, ...]) -> Activity | None:
        """Return what the rank is at. Any thread may ask."""
        entries = self._entries[:]
        if not entries:
            return None
        state, subject, _ = entries[self._reached(entries) if self._on_cuda else -1]
        return _describe(state, subject, plan, world_ranks)

    def _reached(self, entries: list[_Entry]) -> int:
        """The host runs ahead, so return the index of the last event that the device has passed."""
        try:
            with torch.cuda.device(self._device):
                return max(
                    0, bisect_left(entries, True, key=lambda entry: not entry[2].query()) - 1
                )
        except RuntimeError:  # After a fault on the device every call fails, but it must be told.
            return -1

    def _event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


def _describe(
    state: State, subject: Any, plan: Plan, world_ranks: tuple[int, ...]
) -> Activity | None:
    if state == "idle":
        return None
    if state in ("closing", "meeting"):
        name, peers = subject
        return Activity(f"in the {name} phase" if state == "closing" else name, peers)
    if state == "running":
        return Activity(f"running {subject}")
    if state == "finished":
        return Activity(f"posting the transfers that follow {subject}")
    placement = plan.placement
    source, target = placement[subject.stage], placement[subject.target_stage]
    if state == "sending":
        job = next(job for job in plan.jobs[source] if output_of(job, len(placement)) == subject)
        return Activity(f"waiting after {job} to send {subject}", (world_ranks[target],))
    job = next(job for job in plan.jobs[target] if input_of(job, len(placement)) == subject)
    return Activity(f"waiting in {job} for {subject}", (world_ranks[source],))
