"""Batches, losses and boundaries of every kind match one process."""

import copy
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from pipeloom.executor import Pipeline
from pipeloom.executor.comm.transport import Transport
from pipeloom.executor.parallel.data import buckets
from tests.ranks import run_on_ranks
from tests.toy_stages import (
    WIDTH,
    OneProcess,
    assert_matches,
    assert_same_grads,
    batch,
    check_matches,
    mlp,
    plan_of,
    replica_of,
    seeded,
    squared_error,
    summed_squared_error,
)

BOTH_BACKWARDS = pytest.mark.parametrize("schedule", ["1F1B", "ZBV"])


def _uneven(plan):
    sizes = []

    def loss_fn(output, target):
        sizes.append(len(output))
        return squared_error(output, target)

    assert_matches(plan, data=batch(8), loss_fn=loss_fn, steps=1)
    return sizes[:-1]  # The last is the one-process batch.


def test_a_batch_of_8_splits_unevenly_into_3_micro_batches():
    assert run_on_ranks(2, _uneven, plan_of(pp=2, micro_batches=3)) == [[], [3, 3, 2]]


@pytest.mark.parametrize(("dp", "rows"), [(1, 3), (2, 3), (2, 1)])
def test_a_batch_smaller_than_the_number_of_micro_batches(dp, rows):
    plan = plan_of(pp=2, dp=dp, micro_batches=8, schedule="ZBV")
    run_on_ranks(2 * dp, check_matches, plan, data=batch(rows))


def _counted_tokens(output, target):
    """A token's loss is its target in value, but has a gradient."""
    counted, energy = target > 0, output.square().mean(-1)
    return ((target + energy - energy.detach()) * counted).sum(), counted.sum()


def _counted(plan, shares):
    inputs = [batch(1, 100, seed=seed)[0] for seed in range(3)]
    targets = [torch.zeros(1, 100) for _ in inputs]
    targets[0][:, :10], targets[1][:, :90] = 1, 3
    pipeline, whole = Pipeline(plan, mlp, _counted_tokens), OneProcess(plan, mlp)
    own = shares[replica_of(plan)]
    loss = pipeline.step([inputs[i] for i in own], [targets[i] for i in own])
    whole.step(_counted_tokens, inputs, targets)
    assert_same_grads(pipeline, whole)
    counted = float(pipeline.count)
    nothing = pipeline.step([inputs[2]], [targets[2]])
    assert_same_grads(pipeline, whole)
    return float(loss), counted, float(nothing)


@pytest.mark.parametrize("shares", [[[0, 1, 2]], [[0, 2], [1]], [[2, 2, 2], [0, 1]]])
def test_micro_batches_and_replicas_weigh_by_their_counted_tokens(shares):
    plan = plan_of(pp=2, dp=len(shares), micro_batches=3)
    for result in run_on_ranks(plan.setup.gpus, _counted, plan, shares):
        assert result == pytest.approx((2.8, 100, 0))


def _two_steps(plan):
    pipeline, whole = Pipeline(plan, mlp, summed_squared_error), OneProcess(plan, mlp)
    for rows in (4, 10):
        inputs, targets = batch(2, rows, seed=rows)
        pipeline.step(inputs[replica_of(plan)], targets[replica_of(plan)])
        whole.step(squared_error, inputs, targets)
        assert_same_grads(pipeline, whole)


def test_a_second_step_adds_and_does_not_rescale_the_first():
    run_on_ranks(4, _two_steps, plan_of(pp=2, dp=2, micro_batches=2))


def _changing_lengths(plan, loss_fn):
    pipeline, whole = Pipeline(plan, mlp, loss_fn), OneProcess(plan, mlp)
    strict_steps = []
    for lengths in ([128] * 3, [129] * 3, [128] * 3, [128, 129, 7], [7, 128, 129], [7]):
        inputs, targets = map(list, zip(*(batch(2, length, seed=length) for length in lengths)))
        loss = pipeline.step(inputs, targets)
        torch.testing.assert_close(loss, whole.step(summed_squared_error, inputs, targets))
        assert_same_grads(pipeline, whole)
        strict_steps.append(pipeline._steps.shapes["step"].strict)
    return strict_steps


@pytest.mark.parametrize("loss_fn", [squared_error, summed_squared_error])
def test_sequence_lengths_change_between_steps_and_inside_one(loss_fn):
    plan = plan_of(pp=3, micro_batches=3, schedule="Eager1F1B")
    for strict_steps in run_on_ranks(3, _changing_lengths, plan, loss_fn):
        assert strict_steps == [True, True, False, True, False, False]


class KeepsPositiveRows(nn.Linear):
    def forward(self, x):
        return super().forward(x[x[:, 0] > 0])


def _shapes_from_data(plan):
    build = seeded(lambda index: (nn.Linear if index else KeepsPositiveRows)(WIDTH, WIDTH))

    def loss_fn(output, _):
        return output.square().sum(), len(output)

    pipeline, whole = Pipeline(plan, build, loss_fn), OneProcess(plan, build)
    for seed in range(3):
        inputs, _ = batch(20, seed=seed)
        pipeline.step(inputs, None)
        whole.step(loss_fn, [inputs], [None])
        assert_same_grads(pipeline, whole)


def test_shapes_that_depend_on_the_data_keep_their_headers():
    run_on_ranks(2, _shapes_from_data, plan_of(pp=2, micro_batches=4))


class Masked(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.linear, self.index = nn.Linear(WIDTH, WIDTH), index

    def forward(self, hidden, mask=None, scale=None):
        if self.index == 0:
            mask, scale = (hidden[..., :1] > 0).int(), hidden.abs().mean(-1, keepdim=True)
        assert mask.dtype == torch.int32
        assert not scale.requires_grad
        return self.linear(hidden) * mask + scale, mask, scale


def _error_of_first(output, target):
    return squared_error(output[0], target)


def _masked(plan):
    assert_matches(plan, seeded(Masked), loss_fn=_error_of_first)


@BOTH_BACKWARDS
def test_a_boundary_with_a_mask_and_a_float_without_gradient(schedule):
    run_on_ranks(3, _masked, plan_of(pp=3, micro_batches=3, schedule=schedule))


class Nested(nn.Module):
    """Takes its boundary whole, passes one tensor on untouched, and never uses another."""

    def __init__(self, index):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, state):
        if isinstance(state, torch.Tensor):
            state = {"hidden": state, "more": (self.linear(state).mT, None, [torch.empty(0), 2.5])}
        skip, nothing, (empty, factor) = state["more"]
        assert (nothing, empty.shape) == (None, (0,))
        hidden = self.linear(state["hidden"]) + factor * skip.mT
        return {"hidden": hidden.tanh(), "more": state["more"], "unused": 2 * hidden}


def _nested(plan):
    assert_matches(plan, seeded(Nested), loss_fn=lambda out, y: squared_error(out["hidden"], y))


@BOTH_BACKWARDS
def test_a_nested_boundary(schedule):
    run_on_ranks(2, _nested, plan_of(pp=2, micro_batches=2, schedule=schedule))


def _frozen(plan):
    pipeline, whole = Pipeline(plan, mlp, squared_error), OneProcess(plan, mlp)
    data, count = batch(8), len(plan.stages)
    for frozen in ({0, 2}, {0, 2}, set(), {0, 1}, {0, 2}, set(range(count - 1)), {count - 1}):
        for index, stage in (*pipeline.stages.items(), *enumerate(whole.stages)):
            stage.requires_grad_(index not in frozen).zero_grad()
        pipeline.step(*data)
        whole.step(squared_error, *data)
        assert_same_grads(pipeline, whole)


@pytest.mark.parametrize("keys", [{"pp": 4}, {"pp": 2, "dp": 2, "schedule": "ZBV"}])
def test_frozen_stages_also_when_they_change_between_steps(keys):
    run_on_ranks(4, _frozen, plan_of(micro_batches=4, **keys))


def _odd_layers(plan):
    """The first layer works in place, one stage has no parameters, and one layer is never used."""

    def build(index):
        stage = nn.Sequential(nn.LeakyReLU(inplace=index in (1, 2)))
        if index != 2:
            stage.extend([nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH)])
        stage[0].unused = nn.Linear(1, 1)
        return stage

    assert_matches(plan, seeded(build))


@pytest.mark.parametrize("dp", [1, 2])
def test_in_place_layers_and_unused_parameters(dp):
    run_on_ranks(2 * dp, _odd_layers, plan_of(pp=2, dp=dp, micro_batches=2, schedule="ZBV"))


def _inputs_alive_at_each_forward(plan, first_layer):
    """Return how many received inputs stage 1 still holds, and whether it gets them uncopied."""
    pipeline = Pipeline(plan, lambda _: nn.Sequential(first_layer, mlp(0)), squared_error)
    storages, alive, leaves = [], [], set()

    def count(module, inputs):
        alive.append(sum(ref() is not None for ref in storages))
        storages.append(weakref.ref(inputs[0].untyped_storage()))
        leaves.add(inputs[0].is_leaf)

    pipeline.step(*batch(3))
    pipeline.stages[pipeline.rank].register_forward_pre_hook(count)
    pipeline.step(*batch(3))
    return alive, leaves


@pytest.mark.parametrize(
    ("first_layer", "expected"),
    [(nn.Linear(WIDTH, WIDTH), ([0, 1, 2], {True})), (nn.Tanh(), ([0, 0, 0], {False}))],
    ids=["saved", "not saved"],
)
def test_an_input_is_copied_only_if_that_lets_it_go_early(first_layer, expected):
    plan = plan_of(pp=2, micro_batches=3, schedule="FThenB")
    assert run_on_ranks(2, _inputs_alive_at_each_forward, plan, first_layer)[1] == expected


class AddsPositions(nn.Linear):
    """Autograd gives both tables a view of the very gradient that W and the next rank need."""

    def __init__(self, index):
        super().__init__(WIDTH, WIDTH)
        self.inner = nn.Linear(WIDTH, WIDTH)
        self.before, self.after = (nn.Parameter(torch.randn(3, WIDTH)) for _ in range(2))

    def forward(self, x):
        return self.inner(x + self.before[None]) + self.after[None]


def _positions(plan):
    assert_matches(plan, seeded(AddsPositions), data=batch(4, 3))


def test_a_first_gradient_that_shares_memory_with_a_deferred_one():
    run_on_ranks(2, _positions, plan_of(pp=2, micro_batches=4, schedule="ZBH2"))


def _positions_summed_in_place(plan):
    with mock.patch.object(buckets, "BUCKET_BYTES", 1):
        assert_matches(plan, seeded(AddsPositions), data=batch(2, 3))


def test_a_bucket_does_not_sum_a_gradient_that_the_backward_still_needs():
    run_on_ranks(2, _positions_summed_in_place, plan_of(dp=2, micro_batches=1))


def _most_alive(plan):
    """Count the storages of stage outputs and of transfer buffers at the start of each job."""
    storages, most = [], [0]

    def track(tensors):
        storages.extend(weakref.ref(tensor.untyped_storage()) for tensor in tensors)

    class Tracking(Transport):
        def post(self, *parts):
            futures = super().post(*parts)
            track(buffer for future in futures for buffer in future.buffers)
            return futures

    def count(*_):
        most[0] = max(most[0], len({id(alive) for ref in storages if (alive := ref())}))

    pipeline = Pipeline(plan, mlp, cross_entropy)
    pipeline._steps.transport.__class__ = Tracking
    data = batch(plan.setup.micro_batches)
    pipeline.step(*data)
    for stage in pipeline.stages.values():
        stage.register_forward_pre_hook(count)
        stage.register_forward_hook(lambda module, inputs, output: track([output]))
    pipeline.step(*data)
    assert not any(ref() for ref in storages)
    return most[0]


def test_live_logits_and_buffers_do_not_grow_with_the_micro_batches():
    few, many = (run_on_ranks(2, _most_alive, plan_of(pp=2, micro_batches=m)) for m in (4, 32))
    assert 0 < max(many) <= 4
    assert max(many) <= max(few) + 1


def test_a_sent_activation_is_freed_long_before_its_backward():
    plan = plan_of(pp=2, micro_batches=16, schedule="FThenB")
    assert run_on_ranks(2, _most_alive, plan)[0] <= 3  # Of 16.


def _evaluation(plan):
    build = seeded(lambda index: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.5)))
    pipeline, whole = Pipeline(plan, build, squared_error), OneProcess(plan, build)
    inputs, targets = batch(2, 5)
    for stage in whole.stages:
        stage.eval()
    own = inputs[replica_of(plan)], targets[replica_of(plan)]
    for _ in range(2):
        pipeline.step(*own)
        before = copy.deepcopy([parameter.grad for parameter in pipeline.parameters()])
        loss = pipeline.evaluate(*own)
        torch.testing.assert_close(loss, squared_error(whole(inputs), targets))
        torch.testing.assert_close([parameter.grad for parameter in pipeline.parameters()], before)
        assert all(stage[1].training for stage in pipeline.stages.values())
    return {span.job.kind for spans in pipeline.timeline().jobs for span in spans}


def test_evaluate_runs_the_forwards_alone_in_evaluation_mode():
    plan = plan_of(pp=2, dp=2, micro_batches=4, schedule="ZBV")
    assert run_on_ranks(4, _evaluation, plan) == [{"F"}] * 4
