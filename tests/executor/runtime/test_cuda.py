"""Steps and transfers on a real GPU, over NCCL and through host memory. One GPU is enough."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pipeloom.executor.base.trees import layout_of
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.comm.transport import Incoming, Outgoing, Transport
from pipeloom.executor.comm.transport.links import MAX_LINK_CTAS
from pipeloom.executor.runtime.recording import Recording
from pipeloom.simulator.spec.mesh import Mesh
from tests.executor.comm.every_type import assert_same_values, tensors_of_every_type
from tests.executor.comm.test_collectives import check_broadcast, check_complex_sum
from tests.ranks import replace_ranks, run_on_ranks
from tests.toy_stages import assert_matches, batch, plan_of, seeded

pytestmark = pytest.mark.gpu

NAMES = {"nccl": "nccl", "gloo": "gloo through host memory"}
BACKENDS = pytest.mark.parametrize("backend", NAMES)
# 35 MiB in fp64. NCCL buffers a small message, which would hide a wrong order.
LARGE = (4500, 1021)
SECOND = 2 * 10**9  # Roughly, in the cycles of `torch.cuda._sleep`.


def _steps(plan, may_wait):
    pipeline = assert_matches(plan, device="cuda")
    data = [tensor.cuda() for tensor in batch(plan.setup.micro_batches, 3)]
    pipeline.step(*data)
    torch.cuda.set_sync_debug_mode("default" if may_wait else "error")
    try:
        pipeline.step(*data)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    timeline = pipeline.timeline()
    assert tuple(tuple(span.job for span in spans) for spans in timeline.jobs) == plan.jobs
    assert 0 < timeline.rank_span_ms <= timeline.step_ms
    return pipeline.backend


@BACKENDS
@pytest.mark.parametrize(
    "keys", [{"schedule": "ZBV"}, {"pp": 2}, {"pp": 2, "schedule": "ZBV"}, {"pp": 2, "dp": 2}]
)
def test_steps_match_one_process_and_on_nccl_never_wait_for_the_device(keys, backend):
    plan = plan_of(micro_batches=4, **keys)
    names = run_on_ranks(plan.setup.gpus, _steps, plan, backend == "gloo", backend=backend)
    assert set(names) == {NAMES[backend]}


@seeded
def _norm(index):
    return nn.Sequential(nn.LayerNorm(LARGE[1], dtype=torch.float64), nn.Tanh())


def _large_steps(plan):
    draw = torch.Generator().manual_seed(0)
    data = torch.randn(2, plan.setup.micro_batches, *LARGE, dtype=torch.float64, generator=draw)
    assert_matches(plan, _norm, tuple(data), device="cuda")


@pytest.mark.parametrize("schedule", ["FThenB", "1F1B", "Interleaved1F1B", "ZBV"])
def test_messages_too_large_to_be_buffered_cross_nccl(schedule):
    plan = plan_of(pp=3, micro_batches=3, schedule=schedule)
    run_on_ranks(3, _large_steps, plan, backend="nccl", timeout_s=240)


def _both_ways():
    groups = Groups(Mesh.of({"pp": 2}), _gpu(), 60)
    return groups, Transport(groups, [(0, 1), (1, 0)])


def _gpu():
    return torch.device("cuda", torch.cuda.current_device())


def _fused_exchanges():
    (_, transport), rank = _both_ways(), dist.get_rank()
    large = torch.arange(LARGE[0] * LARGE[1], device=_gpu())
    own = large + rank, tensors_of_every_type(rank, _gpu())
    parts = Outgoing(1 - rank, own), Incoming(1 - rank, layout_of(own))
    strict = transport.exchange(*parts)
    for _, (arrived, odd) in strict, [future.wait() for future in transport.post(*parts)]:
        assert torch.equal(arrived, large + 1 - rank)
        assert_same_values(odd, tensors_of_every_type(1 - rank))


@BACKENDS
def test_a_fused_exchange_carries_large_messages_and_every_type(backend):
    run_on_ranks(2, _fused_exchanges, backend=backend)


@pytest.mark.parametrize("check", [check_broadcast, check_complex_sum])
def test_collectives_take_the_types_that_nccl_lacks(check):
    run_on_ranks(2, check, "cuda", backend="nccl")


def _nccl_options():
    groups, transport = _both_ways()
    link, collectives = (
        group._get_backend(_gpu()).options
        for group in (transport._links[0, 1].group, groups.pp.group)
    )
    assert link.is_high_priority_stream and collectives.is_high_priority_stream
    assert link.config.max_ctas == MAX_LINK_CTAS != collectives.config.max_ctas


def test_nccl_has_priority_and_a_link_few_thread_blocks():
    run_on_ranks(2, _nccl_options, backend="nccl")


def _job_beside_a_posted_receive():
    """A kernel that spins on another stream stands for the receive, with its work's event."""
    torch.cuda._sleep(1)  # Loading a kernel waits for the whole device.
    torch.cuda.synchronize()
    link_stream, recording = torch.cuda.Stream(priority=-1), Recording(_gpu())
    with torch.cuda.stream(link_stream):
        torch.cuda._sleep(4 * SECOND)
    arrived = link_stream.record_event()
    before_ms = 1000 * time.perf_counter()
    with recording.during("closing", "job"):
        torch.cuda._sleep(SECOND // 10)
    start, end = recording.marks()
    assert not arrived.query(), "the job waited for the receive"
    assert before_ms - 1 <= start.time_ms < end.time_ms <= 1000 * time.perf_counter() + 1
    torch.cuda.synchronize()


@pytest.mark.parametrize("work_queues", ["1", "8"])
def test_recording_a_job_does_not_make_it_wait_for_a_transfer(monkeypatch, work_queues):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", work_queues)
    replace_ranks()  # CUDA reads that as it starts.
    try:
        run_on_ranks(1, _job_beside_a_posted_receive)
    finally:
        replace_ranks()
