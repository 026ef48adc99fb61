"""Under `zero` 2 and 3, a user's stages get one process's gradients, or a refusal."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from pipeloom.executor import Pipeline
from pipeloom.executor.base import compilation
from pipeloom.executor.parallel.fsdp.unit import Unit
from pipeloom.simulator import InputError
from pipeloom.simulator.schedules import SCHEDULES
from tests.ranks import run_on_ranks
from tests.toy_stages import (
    WIDTH,
    OneProcess,
    batch,
    mlp,
    own_share,
    plan_of,
    replica_of,
    seeded,
    squared_error,
    summed_squared_error,
)


def _whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _assert_same(pipeline, whole, **tolerances):
    for index, stage in pipeline.stages.items():
        ours = {name: _whole(own.grad) for name, own in stage.named_parameters()}
        theirs = {name: own.grad for name, own in whole.stages[index].named_parameters()}
        torch.testing.assert_close(ours, theirs, **tolerances)


def _train(plan, build_stage=mlp, wrap=lambda stage: stage, **options):
    """Two steps add up, and a third follows an update by a plain optimizer."""
    inputs, targets = batch(plan.setup.global_batch_size, 3)
    pipeline = Pipeline(plan, lambda index: wrap(build_stage(index)), squared_error, **options)
    whole = OneProcess(plan, build_stage)
    models = pipeline.parameters(), nn.ModuleList(whole.stages).parameters()
    optimizers = [torch.optim.SGD(parameters, lr=0.5, weight_decay=0.1) for parameters in models]
    for step in range(3):
        loss = pipeline.step(*own_share(plan, inputs, targets))
        torch.testing.assert_close(loss, whole.step(squared_error, inputs, targets))
        if step == 1:
            evaluated = pipeline.evaluate(*own_share(plan, inputs, targets))
            torch.testing.assert_close(evaluated, loss)
            torch.testing.assert_close(pipeline.grad_norm(), whole.grad_norm())
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    _assert_same(pipeline, whole)
    return pipeline


@seeded
def _two_layers(index):
    return nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH))


def _every_schedule():
    for number, schedule in enumerate(SCHEDULES):
        keys = {"pp": 2, "dp": 2, "micro_batches": 4, "schedule": schedule}
        keys |= {"recompute": "full" if number % 3 == 0 else "none", "dp_overlap": number != 2}
        plan = plan_of(**keys, zero=2 if number % 4 == 1 else 3)
        pipeline, whole = Pipeline(plan, _two_layers, squared_error), OneProcess(plan, _two_layers)
        for _ in range(2):  # The first step is a strict one.
            pipeline.step(*own_share(plan, *batch(8)))
            whole.step(squared_error, *batch(8))
        _assert_same(pipeline, whole)


def test_every_schedule_gives_one_process_gradients():
    run_on_ranks(4, _every_schedule)


class _Awkward(nn.Module):
    """Calls its layers out of order and twice, shares a weight, and has odd parameters."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.layers[4].weight = self.layers[1].weight
        self.layers[2].requires_grad_(False)
        self.unused = nn.Linear(2, 1)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.row = nn.Parameter(torch.randn(1, WIDTH))  # Leaves two replicas no rows.
        self.reentrant = reentrant

    def forward(self, x):
        x = x + self.row
        for index in (3, 0, 1, 2, 0, 4):
            if self.reentrant is None:
                x = self.layers[index](x).tanh_()
            else:
                x = checkpoint(self.layers[index], x, use_reentrant=self.reentrant).tanh()
        return x * self.scale


def _awkward_stages():
    for zero, schedule, reentrant in (
        (3, "1F1B", None),
        (3, "ZBH1", None),
        (2, "ZBH1", None),
        (3, "1F1B", False),
        (3, "1F1B", True),
    ):
        plan = plan_of(pp=1, dp=3, micro_batches=2, schedule=schedule, zero=zero)
        pipeline = _train(plan, seeded(lambda _, own=reentrant: _Awkward(own)))
        assert pipeline.stages[0].layers[0].weight.to_local().shape == (2, WIDTH)


def test_shared_frozen_unused_and_repeated_layers():
    run_on_ranks(3, _awkward_stages)


class _Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x).tanh() if index == 0 or index % 2 == len(x) % 2 else x
        return x


def _replicas_that_differ():
    for zero, schedule, build, recompute in (
        (3, "1F1B", seeded(lambda _: _Skipping()), "none"),
        (3, "ZBV", seeded(lambda _: _Skipping()), "none"),
        (2, "ZBV", seeded(lambda _: _Skipping()), "none"),
        (3, "1F1B", mlp, "full"),
    ):
        keys = {"zero": zero, "schedule": schedule, "recompute": recompute}
        plan = plan_of(pp=2, dp=2, micro_batches=4, **keys)
        pipeline, whole = Pipeline(plan, build, summed_squared_error), OneProcess(plan, build)
        for sizes in (([1, 2, 1, 1], [2, 2, 1, 2]), ([1, 2, 2], [2])):
            parts = [[batch(rows, seed=n + rows) for n, rows in enumerate(own)] for own in sizes]
            inputs, targets = map(list, zip(*parts[replica_of(plan)]))
            expected = whole.step(summed_squared_error, *map(list, zip(*parts[0], *parts[1])))
            torch.testing.assert_close(pipeline.evaluate(inputs, targets), expected)
            torch.testing.assert_close(pipeline.step(inputs, targets), expected)
            _assert_same(pipeline, whole)


def test_replicas_may_skip_different_layers_and_micro_batches():
    run_on_ranks(4, _replicas_that_differ)


class _Deep(nn.Sequential):
    def __init__(self):
        with torch.device("meta"):
            super().__init__(*(nn.Linear(WIDTH, WIDTH) for _ in range(6)))

    def load_parameter(self, name):
        generator = torch.Generator().manual_seed(sum(name.encode()))
        return torch.randn(self.get_parameter(name).shape, generator=generator) / 3


def _most_whole_at_once(plan):
    pipeline = Pipeline(plan, lambda _: _Deep(), squared_error)
    stage, units = pipeline.stages[0], pipeline._state.sharded.units
    torch.testing.assert_close(stage[2].weight.full_tensor(), _Deep().load_parameter("2.weight"))
    weights, grads, wait, take = [0], [0], Unit.wait, Unit._take

    def count():
        firsts = [unit.gathered[0] for unit in units if unit.gathered]
        weights.append(sum(own.untyped_storage().nbytes() > 0 for own in firsts))
        grads.append(sum(own.grad is not None for own in firsts))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Unit, "wait", lambda unit: (wait(unit), count()))
        patch.setattr(Unit, "_take", lambda unit, own: (count(), take(unit, own))[1])
        pipeline.step(*own_share(plan, *batch(4, 3)))
    count()
    assert weights[-1] == 0
    return max(weights), max(grads)


def _whole_blocks():
    layouts = ((3, "1F1B"), (3, "ZBH1"), (2, "1F1B"))
    plans = (plan_of(pp=1, dp=2, micro_batches=2, zero=z, schedule=name) for z, name in layouts)
    return [*map(_most_whole_at_once, plans)]


def test_a_stage_from_the_meta_device_is_whole_one_block_at_a_time():
    assert run_on_ranks(2, _whole_blocks) == [[(1, 1), (1, 1), (6, 1)]] * 2


def _narrow_gradients():
    for zero in (0, 3):
        plan = plan_of(pp=1, dp=2, micro_batches=2, zero=zero, grad_dtype="bf16", schedule="ZBH1")
        pipeline, whole = Pipeline(plan, mlp, squared_error), OneProcess(plan, mlp)
        pipeline.step(*own_share(plan, *batch(4, 3)))
        whole.step(squared_error, *batch(4, 3))
        _assert_same(pipeline, whole, atol=3e-3, rtol=2e-2)
        grad = _whole(pipeline.stages[0][1].weight.grad)
        assert grad.dtype == torch.float32 and torch.equal(grad, grad.bfloat16().float())


def test_bf16_gradients_of_fp32_weights_are_widened_for_the_optimizer():
    run_on_ranks(2, _narrow_gradients)


def _wrapped_by_the_user():
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))

    def one_layer(stage):
        fully_shard(stage[1], mesh=mesh["dp"])
        return stage

    def all_layers(stage):
        return fully_shard(one_layer(stage), mesh=mesh["dp"])

    for schedule, zero, wrap in (("1F1B", 0, one_layer), ("ZBV", 3, all_layers)):
        plan = plan_of(pp=2, dp=2, micro_batches=4, schedule=schedule, zero=zero)
        pipeline = _train(plan, wrap=wrap, mesh=mesh)
    with pytest.raises(InputError, match="the same number of micro-batches"):
        pipeline.step(*([own] * (1 + dist.get_rank() % 2) for own in batch(1)))
    with pytest.raises(InputError, match="not sharded over exactly its replicas"):
        Pipeline(plan, lambda i: fully_shard(mlp(i), mesh=mesh["pp"]), squared_error, mesh=mesh)


def test_stages_that_the_user_has_put_under_fully_shard():
    run_on_ranks(4, _wrapped_by_the_user)


class _Misusing(nn.Module):
    def __init__(self, misuse):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.kept, self.misuse = [self.layers[0].bias], misuse

    def forward(self, x):
        hidden = x = x.detach().requires_grad_()
        for layer in self.layers:
            hidden = layer(hidden)
        return self.misuse(self, x, hidden)


def _refusals(plan):
    def step(misuse=lambda stage, x, out: out, prepare=lambda stage: None):
        pipeline = Pipeline(plan, lambda _: _Misusing(misuse), squared_error)
        prepare(pipeline.stages[0].layers[0])
        pipeline.step(*batch(2))

    for message, keys in {
        "outside the call of its block": {"misuse": lambda s, x, out: out @ s.layers[0].weight},
        "a reference from before": {"misuse": lambda s, x, out: out + s.kept[0]},
        "in place": {"misuse": lambda s, x, out: out + s.layers[2].bias.detach().add_(1)},
        "inside a forward": {"misuse": lambda s, x, out: torch.autograd.grad(out.sum(), x)[0]},
        "gradient hook": {"prepare": lambda layer: layer.bias.register_hook(print)},
        "was replaced": {"prepare": lambda layer: setattr(layer, "bias", None)},
    }.items():
        with pytest.raises(InputError, match=message):
            step(**keys)
    with pytest.raises(InputError, match="load_parameter"):
        Pipeline(plan, lambda _: nn.Linear(2, 2, device="meta"), squared_error)


def test_what_sharding_would_get_wrong_is_refused():
    run_on_ranks(2, _refusals, plan_of(pp=1, dp=2, micro_batches=2, zero=3))


def _compiled(plan):
    def build(index):
        return nn.Sequential(*(nn.Sequential(mlp(n), nn.Tanh()) for n in range(2))).bfloat16()

    pipeline, whole = Pipeline(plan, build, squared_error), OneProcess(plan, build)
    inputs, targets = (own.bfloat16() for own in batch(4, 3))
    with mock.patch.object(compilation, "BACKEND", "aot_eager"):
        pipeline.step(*own_share(plan, inputs, targets))
    whole.step(squared_error, inputs, targets)
    _assert_same(pipeline, whole, atol=5e-3, rtol=5e-2, check_dtype=False)


def test_a_compiled_16_bit_stage():
    keys = {"schedule": "ZBH1", "compile": True}
    run_on_ranks(2, _compiled, plan_of(pp=1, dp=2, micro_batches=2, zero=3, **keys))
