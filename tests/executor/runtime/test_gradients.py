"""Sums over replicas, tied copies and tensor-parallel peers."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from pipeloom.executor import Pipeline
from pipeloom.executor.parallel.data import buckets
from pipeloom.executor.parallel.tensor.sharding import mark_partial_grad
from tests.ranks import run_on_ranks
from tests.toy_stages import (
    WIDTH,
    OneProcess,
    assert_matches,
    assert_same_grads,
    batch,
    mlp,
    own_share,
    plan_of,
    replica_of,
    seeded,
    squared_error,
)

VOCAB = 11


def _tied_training(plan):
    last = len(plan.stages) - 1

    @seeded
    def build(index):
        if index == 0:
            return nn.Embedding(VOCAB, WIDTH)
        return nn.Linear(WIDTH, VOCAB, bias=False) if index == last else mlp(index)

    loss_fn = nn.functional.cross_entropy
    pipeline = Pipeline(plan, build, loss_fn, tied=[[(0, "weight"), (last, "weight")]])
    whole = OneProcess(plan, build)
    whole.stages[last].weight = whole.stages[0].weight
    every_parameter = list(nn.ModuleList(whole.stages).parameters())
    optimizers = [torch.optim.Adam(own, 0.01) for own in (pipeline.parameters(), every_parameter)]
    for _ in range(10):
        tokens, labels = torch.randint(VOCAB, (2, 12))
        pipeline.step(*own_share(plan, tokens, labels))
        whole.step(loss_fn, tokens, labels)
        assert_same_grads(pipeline, whole, rtol=1e-3, atol=1e-5)
        torch.testing.assert_close(pipeline.grad_norm(), whole.grad_norm())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return [stage.weight.detach() for index, stage in pipeline.stages.items() if index in (0, last)]


@pytest.mark.parametrize(
    "keys", [{"pp": 3}, {"pp": 2, "schedule": "ZBV"}, {"pp": 2, "dp": 2, "schedule": "ZBH1"}]
)
def test_tied_copies_stay_equal_and_count_once(keys):
    plan = plan_of(micro_batches=3, **keys)
    results = run_on_ranks(plan.setup.gpus, _tied_training, plan)
    first, *others = (copy for copies in results for copy in copies)
    assert len(others) == 2 * plan.setup.dp - 1
    assert all(torch.equal(first, other) for other in others)


def _order_of_reductions(plan):
    """Return what the rank was doing as each bucket started. Every parameter is a bucket."""
    all_reduce, during = dist.all_reduce, []

    def spy(*args, async_op=False, **kwargs):
        if async_op:
            during.append((pipeline.activity.description, first_layer.weight.grad is None))
        return all_reduce(*args, async_op=async_op, **kwargs)

    with mock.patch.object(buckets, "BUCKET_BYTES", 1):
        pipeline = assert_matches(plan)
    first_layer = pipeline.stages[0][0]
    with mock.patch.object(dist, "all_reduce", spy):
        pipeline.step(*batch(1))
        del during[:]
        pipeline.step([batch(1)[0]], [batch(1)[1]])
    return during


def test_buckets_start_inside_the_last_backward_unless_dp_overlap_is_off():
    overlapped, _ = run_on_ranks(2, _order_of_reductions, plan_of(dp=2, micro_batches=2))
    assert [doing for doing, _ in overlapped] == ["running 0B0"] * 6
    assert overlapped[0] == ("running 0B0", True)  # The backward has yet to reach the first layer.
    plan = plan_of(dp=2, micro_batches=2, dp_overlap=False)
    exposed, _ = run_on_ranks(2, _order_of_reductions, plan)
    assert [doing for doing, _ in exposed] == ["in the gradients phase"] * 6


class Branching(nn.Module):
    """Uses one layer twice, and another on the second replica alone."""

    def __init__(self, index):
        super().__init__()
        self.rare, self.twice = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        y = self.twice(self.twice(x).tanh()) * self.gain
        return self.rare(y) if x.size(1) == 2 else y


def _branching(plan, sharded):
    def loss_fn(output, target):
        return (output - target).square().sum(), target.numel()

    build, data = seeded(Branching), [batch(4, length) for length in (1, 2, 3)][: plan.setup.dp]
    with mock.patch.object(buckets, "BUCKET_BYTES", 100):
        pipeline = Pipeline(plan, build, loss_fn, shard_gradients=sharded)
        whole = OneProcess(plan, build)
        for _ in range(2):
            pipeline.step(*data[replica_of(plan)])
            whole.step(loss_fn, *map(list, zip(*data)))
    torch.testing.assert_close(pipeline.grad_norm(), whole.grad_norm())
    owned = 0
    for index, stage in pipeline.stages.items():
        for ours, theirs in zip(stage.parameters(), whole.stages[index].parameters()):
            rows, expected = pipeline.owned_rows(ours), torch.zeros_like(torch.atleast_1d(ours))
            expected[rows] = torch.atleast_1d(theirs.grad)[rows]
            torch.testing.assert_close(torch.atleast_1d(ours.grad), expected)
            owned += expected[rows].numel()
            torch.atleast_1d(ours.detach())[rows] -= expected[rows]
            theirs.detach().sub_(theirs.grad)
    pipeline.gather_parameters()
    for index, stage in pipeline.stages.items():
        torch.testing.assert_close(stage.state_dict(), whole.stages[index].state_dict())
    return owned / sum(parameter.numel() for parameter in pipeline.parameters())


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("keys", [{"dp": 3}, {"pp": 2, "dp": 2, "schedule": "ZBV"}])
def test_replicas_that_use_different_parameters_and_sharded_gradients(keys, sharded):
    plan = plan_of(micro_batches=2, zero=int(sharded), **keys)
    shares = run_on_ranks(plan.setup.gpus, _branching, plan, sharded)
    assert sum(shares) == pytest.approx(plan.setup.pp if sharded else plan.setup.gpus)


def _weights_from_other_seeds(plan):
    torch.manual_seed(dist.get_rank())
    return Pipeline(plan, lambda _: nn.Linear(2, 2), squared_error).stages[0].state_dict()


def test_replicas_start_from_the_first_one():
    torch.testing.assert_close(*run_on_ranks(2, _weights_from_other_seeds, plan_of(dp=2)))


def _sequence_shards(plan):
    """Each tp peer takes half of the sequence through replicated layers."""

    def build(index):
        stage = mlp(index)
        for parameter in stage.parameters():
            mark_partial_grad(parameter)
        return stage

    pipeline = Pipeline(plan, build, lambda output, target: squared_error(output, target) / 2)
    whole, data = OneProcess(plan, mlp), batch(4, 6)
    for _ in range(2):
        pipeline.step(*(tensor.chunk(2, dim=1)[dist.get_rank() % 2] for tensor in data))
        whole.step(squared_error, *data)
        assert_same_grads(pipeline, whole)


def test_partial_gradients_are_summed_over_tp_once():
    plan = plan_of(pp=2, tp=2, micro_batches=2, sequence_parallel=True)
    run_on_ranks(4, _sequence_shards, plan)


def _dtensor_stages(plan):
    axes = {axis: size for axis, size in plan.setup.mesh if size > 1}
    mesh = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
    styles = {"1": ColwiseParallel(), "3": RowwiseParallel()}

    @seeded
    def build(index):
        layers = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH)
        return nn.Sequential(*layers)

    def build_sharded(index):
        return parallelize_module(build(index), mesh["tp"], styles)

    pipeline, whole = (
        Pipeline(plan, build_sharded, squared_error, mesh=mesh),
        OneProcess(plan, build),
    )
    data = batch(4, 3)
    for _ in range(2):
        pipeline.step(*own_share(plan, *data))
        whole.step(squared_error, *data)
    torch.testing.assert_close(pipeline.grad_norm(), whole.grad_norm())
    for index, stage in pipeline.stages.items():
        grads = [getattr(p.grad, "full_tensor", p.grad.clone)() for p in stage.parameters()]
        torch.testing.assert_close(grads, [p.grad for p in whole.stages[index].parameters()])


@pytest.mark.parametrize("keys", [{"pp": 2, "schedule": "ZBH1"}, {"dp": 2}])
def test_stages_sharded_as_dtensors_on_the_users_mesh(keys):
    run_on_ranks(4, _dtensor_stages, plan_of(tp=2, micro_batches=2, **keys))
