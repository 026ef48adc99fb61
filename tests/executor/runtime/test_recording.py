"""A recording on CUDA, against a mocked device whose clock and progress the test sets."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from pipeloom.executor.base import clocks
from pipeloom.executor.runtime.recording import Recording
from tests.toy_stages import plan_of

GPU = torch.device("cuda", 0)
ONE_QUEUE = "CUDA_DEVICE_MAX_CONNECTIONS"


@pytest.fixture
def device(monkeypatch):
    """Times are in true seconds, as the host's clock has them. The device's runs 0.1% fast."""
    state = SimpleNamespace(now=0.0, busy_until=0.0, events=[], waiters=set(), broken=False)
    moved = threading.Condition()

    class Event:
        def __init__(self, enable_timing=False, blocking=False):
            self.is_timing = enable_timing
            state.events.append(self)

        def record(self, stream):
            self.at = max(state.now, state.busy_until if stream == "compute" else 0)

        def query(self):
            if state.broken:
                raise RuntimeError("CUDA error: device-side assert triggered")
            return self.at <= state.now

        def synchronize(self):
            state.waiters.add(threading.current_thread())
            with moved:
                assert moved.wait_for(lambda: self.at <= state.now, timeout=30)

        def elapsed_time(self, other):
            assert self.is_timing and other.is_timing
            return 1001 * (other.at - self.at)

    def advance(to):
        with moved:
            state.now = to
            moved.notify_all()

    state.advance = advance
    monkeypatch.delenv(ONE_QUEUE, raising=False)
    monkeypatch.setattr(clocks, "perf_counter", lambda: state.now)
    monkeypatch.setattr(clocks, "_idle_stream", lambda _: "idle")
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: "compute")
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    yield state
    advance(float("inf"))
    clocks._watcher(GPU).shutdown()
    clocks._watcher.cache_clear()


def _record(device, jobs, backlog_s=0.0, **options):
    """Issue jobs of 10 ms at once, behind earlier work."""
    recording, device.busy_until = Recording(GPU, **options), device.now + backlog_s
    for job in jobs:
        recording.mark("running", job)
        device.busy_until += 0.01
    return recording


@pytest.mark.parametrize("backlog_s", [0, 0.05])
def test_every_step_is_tied_to_the_hosts_clock_however_late_it_is_read(device, backlog_s):
    recordings = {}
    for start_s in (10, 1000):
        device.advance(start_s)
        recordings[start_s] = _record(device, "abc", backlog_s)
    assert not device.waiters
    device.advance(5000)
    for start_s, recording in recordings.items():
        expected = [1000 * (start_s + backlog_s) + 10 * index for index in range(3)]
        assert [mark.time_ms for mark in recording.marks()] == pytest.approx(expected, abs=0.1)


def test_one_work_queue_gets_times_without_timing_events(device, monkeypatch):
    monkeypatch.setenv(ONE_QUEUE, "1")
    recording = _record(device, "ab", backlog_s=1)
    for at_s, (_, _, (_, passed)) in zip((1.0, 1.01), recording._entries):
        assert not passed.done()
        device.advance(at_s)
        passed.result(30)
    assert [mark.time_ms for mark in recording.marks()] == pytest.approx([1000, 1010])
    assert not any(event.is_timing for event in device.events)
    assert threading.current_thread() not in device.waiters
    _record(device, "a", may_serialize=True)
    assert device.events[-1].is_timing


@pytest.mark.parametrize("queues", ["1", "8"])
def test_a_fault_names_the_job_that_the_device_is_at_and_not_the_hosts(device, monkeypatch, queues):
    monkeypatch.setenv(ONE_QUEUE, queues)
    plan = plan_of(micro_batches=2)
    recording, found = _record(device, plan.jobs[0], backlog_s=1), []
    for at_s, device.broken in ((0, False), (1.005, False), (1.015, False), (1.015, True)):
        device.advance(at_s)
        found.append(recording.activity(plan, (0,)).description.removeprefix("running "))
    assert found == ["0F0", "0F0", "0B0", "0B1"]
