"""Links, types and timing on fake CUDA, whose NCCL blocks in every operation."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pipeloom.executor import Pipeline
from pipeloom.executor.base.trees import layout_of
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.comm.transport import Incoming, Outgoing, Transport
from pipeloom.executor.comm.transport.links import MAX_LINK_CTAS
from pipeloom.simulator.spec.mesh import Mesh
from tests.executor.comm.every_type import DTYPES
from tests.fake_cuda import fake_world, gpu, run_on_fake_cuda
from tests.ranks import run_on_ranks
from tests.toy_stages import (
    WIDTH,
    OneProcess,
    batch,
    mlp,
    own_share,
    plan_of,
    seeded,
    squared_error,
)


def _fused_exchange():
    groups = Groups(Mesh.of({"pp": 2}), fake_world().device, 30)
    transport, peer = Transport(groups, [(0, 1), (1, 0)]), 1 - dist.get_rank()
    own = [torch.empty(3, 5, dtype=dtype, device="cuda").t() for dtype in DTYPES]
    with gpu.never_waiting():
        _, arrived = transport.exchange(Outgoing(peer, own), Incoming(peer))
    assert layout_of(arrived) == layout_of(own)


@pytest.mark.fake_cuda
def test_a_strict_fused_exchange_of_every_type_completes():
    run_on_fake_cuda(2, _fused_exchange)


def _options_by_operation():
    Pipeline(plan_of(pp=2), mlp, squared_error).step(*batch(8))
    options = ((call.name, call.group.options) for call in gpu.calls)
    return {(name, own.is_high_priority_stream, own.config.max_ctas) for name, own in options}


@pytest.mark.fake_cuda
def test_nccl_has_priority_and_only_links_are_limited():
    links = {(name, True, MAX_LINK_CTAS) for name in ("send", "recv")}
    assert run_on_fake_cuda(2, _options_by_operation) == [links | {("broadcast", True, None)}] * 2


def _timing_events(work_queues):
    plan = plan_of(pp=2, micro_batches=2)
    with mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS=work_queues):
        pipeline = Pipeline(plan, mlp, squared_error)
        data = [tensor.cuda() for tensor in batch(2)]
        pipeline.step(*data)
        with gpu.never_waiting():
            pipeline.step(*data)
    timeline = pipeline.timeline()
    assert tuple(tuple(span.job for span in spans) for spans in timeline.jobs) == plan.jobs
    assert timeline.step_ms > 0
    return gpu.timing_events > 0


@pytest.mark.fake_cuda
@pytest.mark.parametrize(("work_queues", "timing_events"), [("1", False), ("8", True)])
def test_a_step_has_a_timeline_but_no_timing_event_with_one_work_queue(work_queues, timing_events):
    assert run_on_fake_cuda(2, _timing_events, work_queues) == [timing_events] * 2


@seeded
class _ComplexStage(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.tied = nn.Parameter(torch.full((WIDTH,), 1 + 2j))
        self.own = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
        self.register_buffer("steps", torch.randint(1, 3, (WIDTH,), dtype=torch.int16))

    def forward(self, hidden, steps=1):
        return hidden * self.tied * self.own / (self.steps + steps), self.steps


def _magnitude(output, target):
    return squared_error(output[0].abs(), target)


def _complex_step(on_cpu):
    plan, tied = plan_of(pp=2, dp=2, micro_batches=2), [[(0, "tied"), (1, "tied")]]
    data, whole = batch(4, 3), OneProcess(plan, _ComplexStage)
    whole.stages[1].tied = whole.stages[0].tied
    expected = whole.step(_magnitude, *data)
    for sharded in (False, True):
        pipeline = Pipeline(plan, _ComplexStage, _magnitude, tied=tied, shard_gradients=sharded)
        loss = pipeline.step(*own_share(plan, *data))
        if sharded:
            pipeline.gather_parameters()
        if on_cpu:
            torch.testing.assert_close(loss, expected)
            for name, parameter in pipeline.stages[pipeline.rank].named_parameters():
                rows = pipeline.owned_rows(parameter)
                grad = whole.stages[pipeline.rank].get_parameter(name).grad
                torch.testing.assert_close(parameter.grad[rows], grad[rows])
    return {call.name for call in gpu.calls}


def test_complex_parameters_and_int16_buffers_match_one_process():
    run_on_ranks(4, _complex_step, on_cpu=True)


@pytest.mark.fake_cuda
def test_complex_parameters_and_int16_buffers_keep_to_nccls_types():
    for names in run_on_fake_cuda(4, _complex_step, on_cpu=False):
        assert names >= {"send", "recv", "broadcast", "all_reduce", "reduce_scatter", "all_gather"}
