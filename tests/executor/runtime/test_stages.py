"""A plan's settings on a user's own stages."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

from pipeloom.executor import Pipeline
from pipeloom.executor.autograd import weight_grads
from pipeloom.executor.base import compilation
from tests.ranks import run_on_ranks
from tests.toy_stages import (
    WIDTH,
    OneProcess,
    assert_matches,
    assert_same_grads,
    batch,
    mlp,
    plan_of,
    seeded,
    squared_error,
)


def _jobs_with_weight_grads(plan):
    pipeline = Pipeline(plan, mlp, squared_error)
    add, jobs = weight_grads.add_linear_grads, []

    def spy(*args):
        jobs.append(pipeline.activity.description.removeprefix("running "))
        add(*args)

    with mock.patch.object(weight_grads, "add_linear_grads", spy):
        pipeline.step(*batch(2))
    return jobs


def test_the_weight_gradients_of_plain_linear_layers_wait_for_w():
    plan = plan_of(pp=2, micro_batches=2, schedule="ZBH2")
    for jobs, listed in zip(run_on_ranks(2, _jobs_with_weight_grads, plan), plan.jobs):
        assert jobs == [str(job) for job in listed if job.kind == "W" for _ in range(2)]


def _outside_a_step(plan):
    forward = nn.Linear.forward
    pipeline = Pipeline(plan, mlp, squared_error)
    pipeline.step(*batch(2))
    (index, stage), *_ = pipeline.stages.items()
    plain, (inputs, _) = mlp(index), batch(2, 3)
    assert nn.Linear.forward is forward
    assert (type(stage[1]), repr(stage)) == (nn.Linear, repr(plain))
    torch.testing.assert_close(stage.state_dict(), plain.state_dict())
    copies = copy.deepcopy(stage), pickle.loads(pickle.dumps(stage)), torch.jit.script(stage)
    assert b"pipeloom" not in pickle.dumps(stage)
    grads = [
        torch.autograd.grad(module(inputs).sum(), list(module.parameters()))
        for module in (plain, stage, *copies)
    ]
    torch.testing.assert_close(grads[1:], [grads[0]] * 4)


def test_deferral_leaves_the_module_an_ordinary_one():
    run_on_ranks(2, _outside_a_step, plan_of(pp=2, schedule="ZBH2"))


def _changing_a_weight_before_its_backward(plan):
    def change(layer, *_):
        with torch.no_grad():
            layer.weight.mul_(2)

    pipeline = Pipeline(plan, mlp, squared_error)
    pipeline.stages[1][3].register_forward_hook(change)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pipeline.step(*batch(2))


def test_a_weight_changed_before_its_backward_is_refused_as_in_torch():
    run_on_ranks(1, _changing_a_weight_before_its_backward, plan_of(pp=1, schedule="ZBV"))


def _compiled(plans):
    """Return how often a compiled graph ran, for each plan."""
    runs = []

    def backend(graph, examples):
        function = torch._dynamo.lookup_backend("aot_eager")(graph, examples)
        return lambda *args: runs.append(1) or function(*args)

    counts = []
    with mock.patch.object(compilation, "BACKEND", backend):
        for plan in plans:
            pipeline = assert_matches(plan)  # Also of the parameters' names.
            counts.append(len(runs) / len(pipeline.stages))
            runs.clear()
        _in_16_bits(plans[0], torch.bfloat16, 1.0, 1.0)
    torch._dynamo.reset()
    return [*counts, len(runs)]


def test_compile_runs_each_forward_as_one_graph_with_the_same_gradients():
    keys = {"pp": 2, "micro_batches": 2, "compile": True}
    plans = [plan_of(**keys), plan_of(**keys, schedule="ZBV", recompute="full")]
    assert run_on_ranks(2, _compiled, plans) == [[4, 8, 4]] * 2


def _with_dropout(plan):
    build = seeded(lambda index: nn.Sequential(mlp(index), nn.Dropout(0.1), mlp(index + 9)))
    pipeline, calls = Pipeline(plan, build, squared_error), []
    for stage in pipeline.stages.values():
        stage.register_forward_pre_hook(lambda *_: calls.append(pipeline.micro_batch))
    torch.manual_seed(1)
    pipeline.step(*batch(8, 5))
    return [parameter.grad for parameter in pipeline.parameters()], sorted(calls)


@pytest.mark.parametrize("schedule", ["1F1B", "ZBH2"])
def test_full_recomputation_gives_the_same_gradients_under_dropout(schedule):
    plans = [
        plan_of(pp=2, micro_batches=2, schedule=schedule, recompute=r) for r in ("none", "full")
    ]
    for kept, recomputed in zip(*(run_on_ranks(2, _with_dropout, plan) for plan in plans)):
        torch.testing.assert_close(kept[0], recomputed[0])
        assert (kept[1], recomputed[1]) == ([0, 1], [0, 0, 1, 1])


def _in_16_bits(plan, parameter_type, loss_scale, tiny):
    def loss_fn(output, target):
        output_types.add(output.dtype)
        return squared_error(output.float(), target) * tiny

    def build(index):
        return mlp(index)[1:].to(parameter_type)

    pipeline, output_types = Pipeline(plan, build, loss_fn), set()
    inputs, targets = batch(8, 3)
    for _ in range(2):
        loss = pipeline.step(inputs.to(parameter_type), targets, loss_scale=loss_scale)
    found = set(output_types)
    whole = OneProcess(plan, lambda index: build(index).float())
    for _ in range(2):
        torch.testing.assert_close(loss, whole.step(loss_fn, inputs, targets), rtol=0.02, atol=0)
    assert_same_grads(pipeline, whole, rtol=0.05, atol=0.01 * tiny)
    return found


@pytest.mark.parametrize(
    ("keys", "parameter_type", "computes_in"),
    [
        ({}, torch.float32, torch.float32),
        ({}, torch.bfloat16, torch.bfloat16),
        ({"dtype": "bf16"}, torch.float32, torch.bfloat16),
        ({"dtype": "bf16", "recompute": "full", "fp32_residual": True}, None, torch.bfloat16),
    ],
)
def test_a_chosen_dtype_is_applied_and_gradients_stay_fp32(keys, parameter_type, computes_in):
    plan = plan_of(pp=2, micro_batches=4, schedule="ZBH1", **keys)
    results = run_on_ranks(2, _in_16_bits, plan, parameter_type or torch.float32, 1.0, 1.0)
    assert results[1] == {computes_in}


def test_a_loss_scale_keeps_tiny_fp16_gradients_and_is_divided_out():
    plan = plan_of(pp=2, micro_batches=4, dtype="fp16")
    run_on_ranks(2, _in_16_bits, plan, torch.float16, torch.tensor(2.0**16), 1e-6)


def _overflowing(plan):
    pipeline = Pipeline(plan, lambda _: nn.Linear(WIDTH, WIDTH), squared_error)
    loss = pipeline.step(*batch(4), loss_scale=2.0**40)
    return bool(loss.isfinite()), all(p.grad.isfinite().all() for p in pipeline.parameters())


def test_an_overflow_shows_in_the_gradients():
    assert run_on_ranks(2, _overflowing, plan_of(pp=2, dtype="fp16")) == [(True, False)] * 2
