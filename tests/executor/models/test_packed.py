"""Packed sequences: each sample is computed as if it were alone."""

from itertools import pairwise

import pytest
import torch
from torch import nn

from pipeloom.executor import Pipeline
from pipeloom.executor.base.packed import PackedTokens
from pipeloom.executor.models import build_whole
from pipeloom.simulator import InputError
from tests.executor.models.families import (
    GPT,
    LATENT,
    LOADED,
    assert_same_grads,
    batch,
    one_process,
    packed_positions,
    plan_for,
)
from tests.executor.models.layouts import check_against_one_process
from tests.executor.models.test_order import interleaved, plan_with
from tests.ranks import run_on_ranks


def one_by_one(model, tokens, positions):
    rows = []
    for row, places in zip(tokens, positions):
        starts = [*(places == 0).nonzero().flatten().tolist(), len(row)]
        rows.append(torch.cat([model(row[None, a:b])[0] for a, b in pairwise(starts)]))
    return torch.stack(rows)


@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize("model", [GPT, LOADED, LATENT], ids=["gpt", "loaded", "latent"])
def test_loss_and_gradients_equal_those_of_the_samples_alone(model, flash):
    plan = plan_for(model, seq_len=14, flash_attention=flash)
    (tokens, targets), positions = batch(3, 14), packed_positions(3, 14)
    loss, grads = one_process(plan, tokens, targets, positions=positions, packed=True)
    whole = build_whole(plan)
    logits = one_by_one(whole, tokens, positions)
    expected = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    expected.backward()
    torch.testing.assert_close(loss, expected)
    assert_same_grads(grads, {name: weight.grad for name, weight in whole.named_parameters()})


@pytest.mark.parametrize("family", ["gpt2", "mistral", "latent-v2"])
@torch.no_grad()
def test_logits_equal_transformers(saved, family):
    reference, folder = saved(family)
    (tokens, _), positions = batch(3, 14), packed_positions(3, 14)
    logits = build_whole(plan_for(folder))(tokens, positions=positions, packed=True)
    expected = one_by_one(lambda sample: reference(sample).logits, tokens, positions)
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


def test_no_mask_or_score_is_saved():
    tokens, sizes = batch(1, 128)[0], []
    whole = build_whole(plan_for(LATENT | {"context": 128}))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: 0):
        whole(tokens, positions=packed_positions(1, 128), packed=True)
    assert max(sizes) < 128 * 128 / 2


def test_positions_reach_every_stage_and_every_pair():
    paired = plan_with(GPT, schedule="Eager1F1B", tp_overlap="paddle", sequence_parallel=True)
    assert interleaved(paired)
    keys = {"pp": 2, "dp": 2, "micro_batches": 2}
    plans = [paired, plan_for(LOADED | {"layers": 4}, schedule="ZBV", recompute="full", **keys)]
    run_on_ranks(4, check_against_one_process, [(plan, True) for plan in plans])


class AddsPositions(nn.Linear):
    def forward(self, hidden, positions):
        return super().forward(hidden) + positions


def own_stages():
    plan = plan_for(GPT, pp=2, micro_batches=2, recompute="full")
    layers = [AddsPositions(8, 8), AddsPositions(8, 8)]
    inputs, targets = PackedTokens(torch.randn(4, 8), packed_positions(4)), torch.randn(4, 8)
    hidden = layers[1](layers[0](*inputs), inputs.positions)
    loss = Pipeline(plan, layers.__getitem__, nn.functional.mse_loss).step(inputs, targets)
    torch.testing.assert_close(loss, nn.functional.mse_loss(hidden, targets))


def test_your_own_stages_get_the_positions():
    run_on_ranks(2, own_stages)


def stage_without_positions():
    pipeline = Pipeline(plan_for(GPT), lambda _: nn.Linear(8, 8), nn.functional.mse_loss)
    with pytest.raises(InputError, match="stage 0's forward takes no `positions`"):
        pipeline.step(PackedTokens(torch.ones(2, 8), packed_positions()), torch.ones(2, 8))


def test_a_stage_that_takes_no_positions_is_refused():
    run_on_ranks(1, stage_without_positions)
