"""The same steps on CUDA: over NCCL with two GPUs, and through host memory on one."""

import pytest
import torch

from tests.ranks import run_on_ranks
from tests.toy_stages import assert_matches, batch, plan_of

pytestmark = pytest.mark.gpu


def _on_cuda(plan, may_wait):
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


def test_a_step_never_waits_for_the_device():
    plan = plan_of(schedule="ZBV", micro_batches=4)
    assert run_on_ranks(1, _on_cuda, plan, may_wait=False, backend="nccl") == ["nccl"]


@pytest.mark.parametrize("keys", [{"pp": 2}, {"pp": 2, "schedule": "ZBV"}, {"dp": 2}])
def test_ranks_that_share_a_gpu(keys):
    backends = run_on_ranks(2, _on_cuda, plan_of(**keys), may_wait=True)
    assert backends == ["gloo through host memory"] * 2


@pytest.mark.parametrize("keys", [{"pp": 2}, {"pp": 2, "schedule": "ZBV"}, {"dp": 2}])
def test_nccl(keys):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    backends = run_on_ranks(2, _on_cuda, plan_of(**keys), may_wait=False, backend="nccl")
    assert backends == ["nccl"] * 2
