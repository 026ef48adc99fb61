"""Ways to learn when a device reached a point in its work, without making the host wait.

A clock serves one step. Its times are on this host's `perf_counter`, in milliseconds.
"""

import os
from bisect import bisect_left
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from time import perf_counter
from typing import Any, Protocol

import torch

# An event, with the host's time just before it was recorded, or just after the device passed it.
_Timed = tuple[torch.cuda.Event, float]
_Watched = tuple[torch.cuda.Event, Future[float]]


class Clock(Protocol):
    def stamp(self) -> Any:
        """Note the point that the host has reached in issuing work."""

    def times_ms(self, stamps: Sequence[Any]) -> list[float]:
        """Wait until the device has passed the stamps, and return when it did."""

    def last_passed(self, stamps: Sequence[Any]) -> int:
        """Return the index of the stamp that the device is at. Any thread may ask."""


def has_one_work_queue() -> bool:
    """With one queue for all streams, a timing event makes compute wait for posted transfers."""
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1"


def clock_for(device: torch.device, may_serialize: bool = False) -> Clock:
    if device.type != "cuda":
        return HostClock()
    if has_one_work_queue() and not may_serialize:
        return WatchedEventClock(device)
    return TimingEventClock(device)


class HostClock:
    stamp = staticmethod(perf_counter)

    def times_ms(self, stamps: Sequence[float]) -> list[float]:
        return [1000 * at for at in stamps]

    def last_passed(self, stamps: Sequence[float]) -> int:
        return -1


class _EventClock:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def last_passed(self, stamps: Sequence[_Timed | _Watched]) -> int:
        try:
            with torch.cuda.device(self._device):
                return max(0, bisect_left(stamps, True, key=lambda at: not at[0].query()) - 1)
        except RuntimeError:  # After a fault on the device every call fails, but it must be told.
            return -1


class TimingEventClock(_EventClock):
    """CUDA's own time stamps, tied to the host's clock within their step, since the two drift.

    No event happens before it is recorded, and one on an idle stream happens at once. So the tie
    is the earliest that puts no event too soon, and an extra event on an idle stream makes it
    tight even if the host is always ahead.
    """

    _on_idle_stream: _Timed | None = None

    def stamp(self) -> _Timed:
        if self._on_idle_stream is None:
            self._on_idle_stream = _timed(_idle_stream(self._device))
        return _timed(torch.cuda.current_stream(self._device))

    def times_ms(self, stamps: Sequence[_Timed]) -> list[float]:
        if self._on_idle_stream is None:
            return []
        events, recorded_s = zip(self._on_idle_stream, *stamps)
        for event in events:
            event.synchronize()
        elapsed_ms = [events[0].elapsed_time(event) for event in events]
        origin_ms = max(1000 * at - elapsed for at, elapsed in zip(recorded_s, elapsed_ms))
        return [origin_ms + elapsed for elapsed in elapsed_ms[1:]]


class WatchedEventClock(_EventClock):
    """Events without timing. A thread sleeps until each has passed, then reads the host's clock.

    Its times are late by as long as that thread takes to wake and to get the interpreter's lock.
    """

    def stamp(self) -> _Watched:
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._device))
        return event, _watcher(self._device).submit(_time_when_passed, event)

    def times_ms(self, stamps: Sequence[_Watched]) -> list[float]:
        return [1000 * passed_s.result() for _, passed_s in stamps]


def _timed(stream: torch.cuda.Stream) -> _Timed:
    event, now_s = torch.cuda.Event(enable_timing=True), perf_counter()
    event.record(stream)
    return event, now_s


def _time_when_passed(event: torch.cuda.Event) -> float:
    event.synchronize()
    return perf_counter()


@cache
def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@cache
def _watcher(device: torch.device) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "cuda-events", torch.cuda.set_device, (device,))
