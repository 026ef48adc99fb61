"""The built-in model over tensor-parallel peers, against one process."""

import itertools

import pytest
import torch
import torch.distributed as dist

from pipeloom.executor.models import build_whole
from pipeloom.executor.parallel.tensor import has_partial_grad
from pipeloom.simulator import InputError
from pipeloom.simulator.costs.ops import stage_ops
from tests.executor.models.families import (
    DIRECT_QUERIES,
    GPT,
    LATENT,
    LLAMA,
    LOADED,
    assert_same_grads,
    batch,
    mean_loss,
    one_process,
    plan_for,
    stages_of,
    through,
    whole_grads,
)
from tests.ranks import run_on_ranks

ENDS_APART = {"pp": 3, "layer_split": [0, 2, 0]}


def check_step_names():
    for model, tp, sequence_parallel, flash, recompute in itertools.product(
        (GPT, LLAMA, LOADED, LATENT, DIRECT_QUERIES),
        (1, 2),
        (False, True),
        (False, True),
        ("none", "selective"),
    ):
        keys = {"sequence_parallel": sequence_parallel, "flash_attention": flash}
        plan = plan_for(model, tp=tp, recompute=recompute, **keys, **ENDS_APART)
        for stage in stages_of(plan, group=dist.group.WORLD if tp > 1 else None, initialize=False):
            names = [step.name for step in stage.steps] + ["loss"] * stage.stage.has_head
            assert names == [op.name for op in stage_ops(plan.setup, stage.stage, "F")]


def test_steps_are_the_cost_models_ops():
    run_on_ranks(2, check_step_names)


def check_gradients(model, cases):
    group, (inputs, targets) = dist.group.WORLD, batch()
    expected_loss, expected = one_process(plan_for(model), inputs, targets)
    for keys in cases:
        plan = plan_for(model, tp=group.size(), **keys, **ENDS_APART)
        stages = stages_of(plan, group=group)
        loss = mean_loss(plan, through(stages, inputs), targets, group)
        loss.backward()
        torch.testing.assert_close(loss, expected_loss)
        assert_same_grads(whole_grads(stages, group), expected, case=keys)


@pytest.mark.parametrize(
    ("model", "tp"),
    [(GPT, 4), (LOADED, 2), (LATENT, 2), (DIRECT_QUERIES, 2)],
    ids=["gpt", "loaded", "latent", "direct"],
)
def test_gradients_with_dropout_equal_one_process(model, tp):
    cases = [
        {"sequence_parallel": sharded, "recompute": recompute, "flash_attention": flash}
        | {"tp_overlap": overlap}
        for sharded in (False, True)
        for recompute, flash, overlap in (
            ("none", True, "weight_grad"),
            ("selective", False, "none"),
            ("full", True, "best"),
            (["attention", "norms"], True, "weight_grad"),
            (["attention", "mlp", "norms"], False, "none"),
        )
    ]
    run_on_ranks(tp, check_gradients, model | {"dropout": 0.1}, cases)


def partial_parameters(sequence_parallel):
    plan = plan_for(LOADED | {"layers": 1}, tp=2, sequence_parallel=sequence_parallel)
    (stage,) = stages_of(plan, group=dist.group.WORLD)
    named = stage.named_parameters()
    return {name.removeprefix("layers.0.") for name, p in named if has_partial_grad(p)}


def test_norms_are_marked_for_summing_the_final_one_too():
    head_norms = {"q_norm.weight", "k_norm.weight"}
    norms = {"attention_norm.weight", "mlp_norm.weight", "final_norm.weight"}
    assert run_on_ranks(2, partial_parameters, False)[0] == head_norms
    biases = {"out_proj.bias", "down_proj.bias"}
    assert run_on_ranks(2, partial_parameters, True)[0] == head_norms | norms | biases


@torch.no_grad()
def check_decoding(model):
    plan, (tokens, _) = plan_for(model, tp=2), batch()
    (stage,) = stages_of(plan, group=dist.group.WORLD)
    cache = stage.make_cache(2, max_length=8)
    parts = [stage.whole_logits(stage(part, cache=cache)) for part in tokens.split([4, 2, 1, 1], 1)]
    torch.testing.assert_close(torch.cat(parts, 1), build_whole(plan)(tokens))


@pytest.mark.parametrize("model", [LOADED, LATENT, DIRECT_QUERIES])
def test_decoding_gathers_the_logits_without_the_padding(model):
    run_on_ranks(2, check_decoding, model)


def check_odd_sequence():
    (stage,) = stages_of(plan_for(GPT, tp=2, sequence_parallel=True), group=dist.group.WORLD)
    with pytest.raises(InputError, match="tp 2 to divide the sequence length, 7"):
        stage(batch(2, 7)[0])


def test_a_sequence_that_tp_does_not_divide_is_refused():
    run_on_ranks(2, check_odd_sequence)
