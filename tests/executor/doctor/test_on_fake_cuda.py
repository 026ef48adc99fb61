"""The doctor's CUDA branches keep NCCL's rules. Fake tensors have no values, so no time is real."""

import pytest

from pipeloom.executor.doctor.checks import run_checks
from pipeloom.executor.doctor.report import Check, Options
from tests.fake_cuda import fake_world, gpu, run_on_fake_cuda


def _checks(*names):
    world, events = fake_world(), []
    world.report = events.append
    run_checks(world, Options(names, seconds=600, timeout_s=120))
    checks = {event.name: event for event in events if isinstance(event, Check)}
    return checks, {call.name for call in gpu.calls}


@pytest.mark.fake_cuda
def test_links_and_overlap_are_timed_over_nccl():
    checks, calls = run_on_fake_cuda(3, _checks, "links", "overlap")[0]
    assert checks["backend"].detail.startswith("nccl")
    assert "preset assumes" in checks["links inside a node"].detail
    assert checks["overlap inside a node"].judged
    assert {"send", "recv"} <= calls
