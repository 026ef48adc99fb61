"""Backwards start at their final scale, and every leaf that they reach gets its true gradient."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from pipeloom.executor import Pipeline
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.executor.training.trainer import Trainer
from pipeloom.simulator import InputError, Scenario
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.training.runs import STAGES, execute, world_of_pool
from tests.ranks import run_on_ranks
from tests.toy_stages import (
    WIDTH,
    OneProcess,
    assert_same_grads,
    batch,
    mlp,
    own_share,
    plan_of,
    replica_of,
    seeded,
    squared_error,
)

ROWS = 14  # Uneven in 3 micro-batches, with one replica or two.


def positives(target):
    return (target > 0).sum()


def error_on_positives(output, target):
    return ((output - target).square() * (target > 0)).sum(), positives(target)


def mean_of(loss):
    return loss[0] / loss[1] if isinstance(loss, tuple) else loss


def pieces(plan, *tensors):
    """Return the micro-batches of all replicas."""
    split = [
        [own for share in tensor.tensor_split(plan.setup.dp) for own in share.tensor_split(3)]
        for tensor in tensors
    ]
    return list(zip(*split))


class Inject(torch.autograd.Function):
    """Gives an auxiliary loss a fixed gradient, as a router's balancing loss gets."""

    @staticmethod
    def forward(ctx, hidden, auxiliary):
        return hidden.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.tensor(0.3)


class NoticesTheScale(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.layer, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, x):
        hidden = self.layer(x)
        hidden.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        return Inject.apply(hidden, self.router(x).square().mean())


class OwnBackward:
    """Runs the backward of one term by itself, through a weight that its result's graph lacks."""

    def __init__(self, loss_fn):
        self.loss_fn, self.probe = loss_fn, nn.Parameter(torch.ones(WIDTH))

    def __call__(self, output, target):
        (0.2 * (output.detach() * self.probe).square().mean()).backward()
        return self.loss_fn(output, target)


def _noticing(plan):
    build, (inputs, targets) = seeded(NoticesTheScale), batch(ROWS)
    for loss_fn, count in ((squared_error, None), (error_on_positives, positives)):
        ours, theirs = OwnBackward(loss_fn), OwnBackward(loss_fn)
        pipeline, whole = Pipeline(plan, build, ours, count=count), OneProcess(plan, build)
        for _ in range(2):
            pipeline.step(*own_share(plan, inputs, targets))
            for x, y in pieces(plan, inputs, targets):
                loss = theirs(whole(x), y)
                (loss[0] / count(targets) if count else loss * len(y) / ROWS).backward()
            assert_same_grads(pipeline, whole)
            if len(plan.stages) - 1 in pipeline.stages:
                torch.testing.assert_close(ours.probe.grad, theirs.probe.grad)


LAYOUTS = pytest.mark.parametrize("keys", [{"schedule": "1F1B"}, {"dp": 2, "schedule": "ZBV"}])


def run(function, keys, *args):
    plan = plan_of(**{"pp": 2, "micro_batches": 3} | keys)
    return run_on_ranks(plan.setup.gpus, function, plan, *args)


@LAYOUTS
def test_injected_losses_hooks_and_nested_backwards_see_the_final_scale(keys):
    run(_noticing, keys)


class HeadLoss(nn.Module):
    def __init__(self, loss_fn):
        super().__init__()
        self.loss_fn, self.head = loss_fn, mlp(9)

    def forward(self, output, target):
        return self.loss_fn(self.head(output), target)


def _with_temperature(temperature, loss_fn, output, target):
    return loss_fn(output * temperature, target)


class Surroundings:
    """Trained tensors that no stage lists."""

    def __init__(self, loss_fn):
        self.encoder, self.head = mlp(8), HeadLoss(loss_fn)
        self.temperature = torch.tensor(0.7, requires_grad=True)
        self.shift = nn.Parameter(torch.full((WIDTH,), 0.1))
        self.inputs = batch(ROWS)[0].requires_grad_()
        self.loss_fn = partial(_with_temperature, self.temperature, self.head)

    def build(self, index):
        stage = mlp(index)
        if index == 1:
            stage.register_forward_hook(lambda module, inputs, output: output + self.shift)
        return stage

    def grads(self, stages, last):
        weights = [*self.encoder.parameters()] * (0 in stages) + [self.shift] * (1 in stages)
        weights += [self.temperature, *self.head.parameters()] * (last in stages)
        return [weight.grad for weight in weights]


def _outside_leaves(plan):
    last, targets = len(plan.stages) - 1, batch(ROWS)[1]
    for loss_fn, count, scales in (
        (squared_error, None, (1.0, 1.0, 48.0)),
        (error_on_positives, None, (1.0, 1.0, torch.tensor(48.0))),
        (error_on_positives, positives, (48.0, 1.0)),
    ):
        ours, theirs = Surroundings(loss_fn), Surroundings(loss_fn)
        pipeline = Pipeline(plan, ours.build, ours.loss_fn, count=count)
        whole = OneProcess(plan, theirs.build)
        for scale in scales:
            x, y = own_share(plan, ours.inputs, targets)
            pipeline.step(ours.encoder(x), y, loss_scale=scale)
            mean_of(theirs.loss_fn(whole(theirs.encoder(theirs.inputs)), targets)).backward()
            assert_same_grads(pipeline, whole)
            grads = (side.grads(pipeline.stages, last) for side in (ours, theirs))
            torch.testing.assert_close(*grads)
        if 0 in pipeline.stages:
            expected = torch.zeros(ROWS, WIDTH)
            own_share(plan, expected)[0].copy_(*own_share(plan, theirs.inputs.grad))
            torch.testing.assert_close(ours.inputs.grad, expected)


@LAYOUTS
def test_weights_outside_the_stages_are_summed_and_a_trained_input_is_a_replicas_own(keys):
    run(_outside_leaves, keys)


def _added_later(plan):
    ours, theirs = HeadLoss(error_on_positives), HeadLoss(error_on_positives)
    with torch.no_grad():
        ours.head[1].weight += replica_of(plan)
    pipeline, whole = Pipeline(plan, mlp, ours, shard_gradients=True), OneProcess(plan, mlp)
    inputs, targets = batch(ROWS)
    pipeline.step(*own_share(plan, inputs, targets))
    for module in (ours, *pipeline.stages.values()):
        module.zero_grad()
    for stage in pipeline.stages.values():
        stage.append(nn.PReLU(WIDTH, init=0.25 + replica_of(plan)))
    for stage in whole.stages:
        stage.append(nn.PReLU(WIDTH))
    in_stages = [p for stage in pipeline.stages.values() for p in stage.parameters()]
    has_loss = len(plan.stages) - 1 in pipeline.stages
    listed = in_stages + [*ours.parameters()] * has_loss
    assert [*map(id, pipeline.parameters())] == [*map(id, in_stages)]
    assert [*map(id, pipeline.parameters(outside=True))] == [*map(id, listed)]

    pipeline.step(*own_share(plan, inputs, targets))
    mean_of(theirs(whole(inputs), targets)).backward()
    expected = [p for index in pipeline.stages for p in whole.stages[index].parameters()]
    for own, other in zip(listed, [*expected, *theirs.parameters()]):
        rows = pipeline.owned_rows(own)
        torch.testing.assert_close(own.grad[rows], other.grad[rows])
    assert pipeline.owned_rows(listed[-1]) == slice(0, WIDTH) or not has_loss
    torch.testing.assert_close(pipeline.grad_norm(), whole.grad_norm())
    whole.stages.append(theirs)
    torch.testing.assert_close(pipeline.grad_norm(outside=True), whole.grad_norm())


def test_an_adapter_added_later_and_a_loss_module_under_sharded_gradients():
    run(_added_later, {"dp": 2, "schedule": "ZBH1"})


def _wrong_counts(plan):
    data = own_share(plan, *batch(ROWS))
    for loss_fn, message in (
        (error_on_positives, f"it gave {ROWS} and the loss counted {positives(batch(ROWS)[1])}"),
        (squared_error, r"loss_fn returns in \(sum, count\)"),
    ):
        pipeline = Pipeline(plan, mlp, loss_fn, count=len)
        with pytest.raises(InputError, match=message):
            pipeline.step(*data)
        assert all(parameter.grad is None for parameter in pipeline.parameters())
    pipeline = Pipeline(plan, mlp, error_on_positives, count=positives)
    assert pipeline.step(data[0], -data[1].abs()) == 0
    assert not any(parameter.grad.any() for parameter in pipeline.parameters())


def test_a_wrong_count_is_refused_on_every_rank_and_a_count_of_zero_gives_zeros():
    run(_wrong_counts, {"dp": 2})


def _failing_step(plan):
    with pytest.raises(InputError, match="count= takes a function"):
        Pipeline(plan, mlp, squared_error, count=3)
    with pytest.raises(InputError, match=r"count= must return a number .* not shape \[5, 6\]"):
        Pipeline(plan, mlp, error_on_positives, count=torch.sign).step(*batch(ROWS))
    around, (inputs, targets) = Surroundings(squared_error), batch(2)
    pipeline = Pipeline(plan, around.build, around.loss_fn)
    pipeline.step(around.encoder(inputs), targets)
    before = copy.deepcopy(around.grads(pipeline.stages, 1))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        pipeline.step([around.encoder(inputs)] * 2 + [inputs[:, :2]], [targets] * 3)
    torch.testing.assert_close(around.grads(pipeline.stages, 1), before, rtol=0, atol=0)


def test_a_failed_step_leaves_the_gradients_outside_the_stages():
    run(_failing_step, {"pp": 1, "schedule": "ZBV"})


def _unlike_weights(plan):
    gain = nn.Parameter(torch.tensor(1.0 + replica_of(plan)))
    pipeline = Pipeline(plan, mlp, lambda output, target: squared_error(gain * output, target))
    with pytest.raises(InputError, match=r"loss_fn.gain, of shape \[\].* same values"):
        pipeline.step(*batch(3))


def test_an_outside_weight_that_differs_between_replicas_is_refused():
    run(_unlike_weights, {"pp": 1, "dp": 2})


def _half_precision_leaf(plan):
    """Unscaled, the gradient between the two products would be 0 in fp16, and so would 2**-26."""
    gain, inputs = nn.Parameter(torch.ones(1, dtype=torch.float16)), torch.full((3, 1), 2.0**14)

    def loss_fn(output, _):
        return (output.half() * gain).float().mean() * 2.0**-28

    Pipeline(plan, lambda _: nn.Identity(), loss_fn).step(inputs, loss_scale=2.0**26)
    return gain.grad.item()


def test_a_loss_scale_beyond_fp16s_range_is_divided_out_of_an_fp16_leaf():
    assert run(_half_precision_leaf, {"pp": 1}) == [pytest.approx(2.0**-14, rel=0.01)]


def test_own_stages_give_a_count_and_verify_at_the_final_scale():
    scenario = Scenario(pp=2, micro_batches=3)
    assert execute(scenario, stages=f"{STAGES}:with_a_count", steps=1, verify=True)["ok"]


def _first_step_warns(run):
    with pytest.warns(UserWarning, match=r"shape \[4\], but are neither trained nor saved"):
        Trainer(world_of_pool(), run).step(1)


def test_a_run_says_that_it_does_not_train_a_weight_outside_its_stages():
    request = RunOptions(stages=f"{STAGES}:with_a_weight_in_the_loss")
    run_on_ranks(1, _first_step_warns, resolve_run(Scenario(), request))
