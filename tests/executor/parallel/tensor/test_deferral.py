"""The sharded layers in a pipeline that splits its backwards, against the same layers alone."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pipeloom.executor import Pipeline
from pipeloom.executor.parallel.tensor import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from tests.executor.models.graphs import counted_graphs
from tests.ranks import run_on_ranks
from tests.toy_stages import plan_of

MICRO_BATCHES = 3


class Stage(nn.Module):
    def __init__(self, sequence_parallel, around):
        super().__init__()
        torch.manual_seed(0)
        group, keys = dist.group.WORLD, {"sequence_parallel": sequence_parallel}
        self.embedding = VocabParallelEmbedding(7, 5, group, **keys)
        self.column = ColumnParallelLinear(5, 6, group, **keys)
        self.row = RowParallelLinear(6, 5, group, **keys)
        self.around, self.seen = around, []

    def forward(self, tokens):
        return self.around(self, tokens)

    def plain(self, tokens):
        return self.row(self.column(self.embedding(tokens)).tanh())


def with_a_nested_grad(stage, tokens):
    """Its backward looks at a gradient of the weights, which must not reach `.grad`."""

    def look(_):
        with torch.enable_grad():
            grads = torch.autograd.grad(stage.plain(tokens).sum(), list(stage.parameters()))
        stage.seen.append(sum(grad.norm() for grad in grads))

    output = stage.plain(tokens)
    output.register_hook(look)
    return output


def with_inputs_changed_after_their_backward(stage, tokens):
    embedded = stage.embedding(tokens)
    hidden = 1 * embedded
    inner = 1 * stage.column(hidden).tanh()

    def overwrite(_):
        hidden.data.zero_()
        inner.data.zero_()

    embedded.register_hook(overwrite)
    return stage.row(inner)


def with_computed_weights(stage, tokens):
    def call(layer, inputs):
        doubled = {name: 2 * parameter for name, parameter in layer.named_parameters()}
        return torch.func.functional_call(layer, doubled, (inputs,))

    return call(stage.row, call(stage.column, call(stage.embedding, tokens)).tanh())


def add_hooks(stage):
    for parameter in stage.parameters():
        parameter.register_hook(lambda grad: grad.clamp(-0.01, 0.01))


def add_post_accumulate_hooks(stage):
    for parameter in stage.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: stage.seen.append(p.grad.norm()))


def add_hooks_on_one_peer(stage):
    if dist.get_rank() == 0:
        stage.column.weight.register_hook(lambda grad: stage.seen.append(grad.norm()))


def loss_of(output, _):
    return output.square().mean()


def check(around, prepare, sequence_parallel, **keys):
    keys |= {"micro_batches": MICRO_BATCHES, "sequence_parallel": sequence_parallel}
    plan = plan_of(tp=2, schedule="ZBH1", **keys)
    assert "W" in {job.kind for job in plan.jobs[0]}
    stage = Stage(sequence_parallel, around)
    alone, tokens = copy.deepcopy(stage), torch.randint(7, (MICRO_BATCHES, 6))
    prepare(stage), prepare(alone)
    Pipeline(plan, lambda _: stage, loss_of).step(tokens, tokens)
    for part in tokens.split(1):
        (loss_of(alone(part), None) / MICRO_BATCHES).backward()
    grads, expected = ([p.grad for p in each.parameters()] for each in (stage, alone))
    torch.testing.assert_close((grads, stage.seen), (expected, alone.seen))


def check_habits():
    arounds = (with_a_nested_grad, with_inputs_changed_after_their_backward, with_computed_weights)
    hooks = (add_hooks, add_post_accumulate_hooks, add_hooks_on_one_peer)
    cases = [(around, id) for around in arounds] + [(Stage.plain, add) for add in hooks]
    for (around, prepare), sequence_parallel in itertools.product(cases, (False, True)):
        check(around, prepare, sequence_parallel)


def test_deferral_does_not_show():
    run_on_ranks(2, check_habits)


def check_compiled():
    with counted_graphs():
        for sequence_parallel in (False, True):
            check(Stage.plain, id, sequence_parallel, compile=True)


def test_a_users_sharded_stage_can_be_compiled():
    run_on_ranks(2, check_compiled, timeout_s=300)


def test_a_second_derivative_is_refused_and_not_taken_for_zero():
    layer, inputs = ColumnParallelLinear(3, 5, None), torch.ones(2, 3, requires_grad=True)
    output = layer(inputs).sum()
    (slope,) = torch.autograd.grad(output, inputs, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        (output + slope.square().sum()).backward()
