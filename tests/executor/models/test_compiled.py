"""`compile: true`, against the eager model in one process."""

import pytest
import torch

from pipeloom.executor.base import compilation
from pipeloom.executor.models import build_stage, build_whole
from pipeloom.executor.models.steps import walk
from pipeloom.simulator import InputError
from tests.executor.models.families import (
    GPT,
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
from tests.executor.models.graphs import counted_graphs


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        (GPT | {"dropout": 0.1}, {}),
        (LOADED | {"dropout": 0.1}, {"flash_attention": False, "recompute": "selective"}),
    ],
    ids=["gpt", "loaded"],
)
def test_layers_and_micro_batches_share_their_graphs_and_keep_their_masks(model, keys):
    inputs, targets = batch(6, 7)

    def graphs_after(layers, counter):
        plan = plan_for(model | {"layers": layers}, compile=True, **keys)
        stages = stages_of(plan)
        parts = [through(stages, part, micro_batch=k) for k, part in enumerate(inputs.split(2))]
        mean_loss(plan, torch.cat(parts), targets).backward()
        assert_same_grads(whole_grads(stages), one_process(plan, inputs, targets)[1])
        return counter.frame_count

    with counted_graphs() as counter:
        assert 5 <= graphs_after(2, counter) == graphs_after(11, counter) <= 10


def test_sixteen_bit_weights_keep_fp32_gradients_when_compiled():
    plan, (inputs, targets) = plan_for(LLAMA, compile=True, dtype="bf16"), batch()
    with counted_graphs():
        stage = build_stage(plan, 0)
        for parameter in stage.parameters():
            parameter.grad_dtype = torch.float32
            parameter.grad = torch.zeros(parameter.shape)
        mean_loss(plan, stage(inputs), targets).backward()
    expected = one_process(plan_for(LLAMA), inputs, targets)[1]
    assert_same_grads(whole_grads([stage]), expected, tolerance=0.1)


@torch.no_grad()
def test_decoding_compiles_for_its_first_token_only():
    plan, (tokens, _) = plan_for(LOADED, compile=True), batch(3, 15)
    with counted_graphs("eager") as counter:
        stage, logits, graphs = build_stage(plan, 0), [], []
        cache = stage.make_cache(3, max_length=15)
        for part in tokens.split([5] + [1] * 10, 1):
            logits.append(stage(part, cache=cache))
            graphs.append(counter.frame_count)
    assert 0 < graphs[0] < graphs[1] == graphs[-1]
    torch.testing.assert_close(torch.cat(logits, 1), build_whole(plan)(tokens))


@torch.no_grad()
def test_changing_lengths_stop_compiling():
    plan = plan_for(LLAMA, compile=True)
    with counted_graphs("eager") as counter:
        stage, whole, graphs = build_stage(plan, 0), build_whole(plan), []
        for length in (5, 7, 3, 9, 11):
            tokens, _ = batch(2, length)
            torch.testing.assert_close(stage(tokens), whole(tokens))
            graphs.append(counter.frame_count)
    assert graphs[1] == graphs[-1]


def test_more_graphs_than_torchs_limit_are_all_compiled():
    with counted_graphs("eager") as counter:
        doubled = compilation.compiled(lambda values: 2 * values)
        for dimensions in range(12):
            assert doubled(torch.ones([1] * dimensions)).item() == 2
    assert counter.frame_count == 12


def test_steps_are_never_compiled_together_across_a_cut():
    plan = plan_for(GPT | {"layers": 1}, compile=True, flash_attention=False)
    tokens, _ = batch()
    with counted_graphs("eager"):
        stage = build_stage(plan, 0)
        cut = [step.name for step in stage.steps].index("softmax") + 1
        eager, whole, split = (
            list(walk(part.segments, part.make_context(tokens), (tokens,), cuts))[cut - 1]
            for part, cuts in ((build_whole(plan), ()), (stage, ()), (stage, (cut,)))
        )
    torch.testing.assert_close(split, eager)
    assert len(whole) == 4  # Still the residual, queries, keys and values.


def test_a_missing_compiler_is_named():
    from torch._inductor import config

    missing = config.patch({"cpp.cxx": ("no-such-compiler",)})
    with missing, pytest.raises(InputError, match=r"needs a C\+\+ compiler.*CXX"):
        build_stage(plan_for(GPT, compile=True), 0)
