"""One process: steps, seeded weights, dropout, recomputation, dtypes and the cache."""

import copy
import itertools
import weakref

import pytest
import torch

from pipeloom.executor.models import build_stage, build_whole, tied_groups
from pipeloom.simulator import InputError, Scenario, make_plan
from pipeloom.simulator.costs.ops import stage_ops
from pipeloom.simulator.spec.models.parameters import parameter_count
from tests.executor.models.families import (
    GPT,
    LLAMA,
    LOADED,
    VOCAB,
    assert_same_grads,
    batch,
    mean_loss,
    one_process,
    plan_for,
    stages_of,
    through,
    whole_grads,
)

MODELS = pytest.mark.parametrize("model", [GPT, LLAMA, LOADED], ids=["gpt", "llama", "loaded"])
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@MODELS
def test_initial_weights_depend_on_the_seed_and_not_on_the_layout(model):
    plan = plan_for(model, pp=4, layer_split=[0, 1, 1, 0])
    state = torch.get_rng_state()
    whole = dict(build_whole(plan, seed=3).named_parameters())
    assert torch.equal(state, torch.get_rng_state())
    assert sum(p.numel() for p in whole.values()) == parameter_count(plan.setup.model)
    held = [item for stage in stages_of(plan, seed=3) for item in stage.named_parameters()]
    assert all(torch.equal(parameter, whole[name]) for name, parameter in held)
    assert len(held) == len(whole) + len(tied_groups(plan))
    assert not torch.equal(build_whole(plan).embedding.weight, whole["embedding.weight"])
    assert not torch.equal(whole["layers.0.up_proj.weight"], whole["layers.1.up_proj.weight"])


@DEVICES
@MODELS
def test_dropout_gradients_do_not_depend_on_recomputation_or_micro_batches(model, device):
    model = model | {"dropout": 0.1}
    inputs, targets = (tensor.to(device) for tensor in batch(4))
    results = []
    for recompute, flash, size in itertools.product(
        ("none", "selective", "full"), (True, False), (4, 1)
    ):
        keys = {"recompute": recompute, "flash_attention": flash, "micro_batch_size": size}
        plan = plan_for(model, pp=2, **keys)
        stages = stages_of(plan, device=device)
        parts = [through(stages, part, micro_batch=k) for k, part in enumerate(inputs.split(size))]
        mean_loss(plan, torch.cat(parts), targets).backward()
        results.append(whole_grads(stages))
        assert_same_grads(results[-1], results[0], case=keys)


def test_dropout_changes_with_the_sequence_and_stops_in_evaluation():
    whole = build_whole(plan_for(GPT | {"dropout": 0.25}))
    inputs = batch(1)[0].expand(2, -1)
    first = whole(inputs)
    assert not torch.equal(first[0], first[1])
    whole.first_sequence = 1
    torch.testing.assert_close(whole(inputs)[0], first[1])
    dropped = whole.make_context(inputs).dropout.on_hidden(torch.ones(2, 100, 100), "site")
    assert dropped.mean() == pytest.approx(1, abs=0.02)
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    torch.testing.assert_close(whole.eval()(inputs), build_whole(plan_for(GPT))(inputs))


@pytest.mark.parametrize("model", [GPT | {"dropout": 0.1}, LLAMA], ids=["gpt", "llama"])
@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_a_forward_saves_what_the_cost_model_charges(model, flash, recompute):
    keys = {"seq_len": 64, "flash_attention": flash, "recompute": recompute}
    plan = plan_for(model | {"hidden": 64, "context": 64}, pp=3, layer_split=[0, 2, 0], **keys)
    stage, saved = build_stage(plan, 1), {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        stage(torch.ones(2, 64, 64, requires_grad=True))
    for parameter in stage.parameters():
        saved.pop(parameter.data_ptr(), None)
    charged = sum(op.saved_bytes for op in stage_ops(plan.setup, plan.stages[1], "F"))
    assert sum(map(len, saved.values())) == pytest.approx(charged, rel=0.05)


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_a_backward_frees_its_input_without_the_garbage_collector(recompute):
    stage = build_stage(plan_for(LOADED, pp=3, layer_split=[0, 2, 0], recompute=recompute), 1)
    hidden = torch.randn(2, 8, 16, requires_grad=True)
    alive = weakref.ref(hidden)
    stage(hidden).sum().backward()
    del hidden
    assert alive() is None


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_recomputed_layers_train_above_a_frozen_embedding(recompute):
    plan = plan_for(LLAMA, recompute=recompute)
    stage, (inputs, targets) = build_stage(plan, 0), batch()
    stage.embedding.requires_grad_(False)
    mean_loss(plan, stage(inputs), targets).backward()
    _, expected = one_process(plan, inputs, targets)
    del expected["embedding.weight"]
    grads = {name: p.grad for name, p in stage.named_parameters() if p.grad is not None}
    assert_same_grads(grads, expected)


@DEVICES
@MODELS
@pytest.mark.parametrize("fp32_residual", [False, True])
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_sixteen_bits_stay_close_to_fp32(model, name, dtype, fp32_residual, device):
    keys = {"dtype": name, "fp32_residual": fp32_residual, "flash_attention": fp32_residual}
    plan = plan_for(model, pp=3, layer_split=[0, 2, 0], **keys)
    stages, (hidden, targets) = stages_of(plan, device=device), batch()
    expected_loss, expected = one_process(plan_for(model), hidden, targets)
    hidden = hidden.to(device)
    for stage in stages[:2]:
        hidden = stage(hidden)
        assert hidden.dtype == (torch.float32 if fp32_residual else dtype)
    logits = stages[2](hidden)
    loss = mean_loss(plan, logits, targets.to(device))
    (1024 * loss).backward()
    assert (logits.dtype, loss.dtype) == (dtype, torch.float32)
    assert loss.item() == pytest.approx(expected_loss.item(), abs=0.01)
    grads = {name: grad.float().cpu() / 1024 for name, grad in whole_grads(stages).items()}
    assert_same_grads(grads, expected, tolerance=0.1)


def test_a_copy_computes_with_its_own_weights():
    whole, (inputs, _) = build_whole(plan_for(GPT)), batch()
    logits = whole(inputs)
    copied = copy.deepcopy(whole)
    torch.nn.init.zeros_(whole.layers["0"].down_proj.weight)
    assert torch.equal(copied(inputs), logits)
    assert not torch.equal(whole(inputs), logits)


@DEVICES
@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "llama3", "mistral"])
@pytest.mark.parametrize("mask", [[1] * 9, [0, 0, 0] + [1] * 6, [1, 1, 0, 0] + [1] * 5])
@torch.no_grad()
def test_cached_and_padded_logits_equal_transformers(saved, family, flash, mask, device):
    reference, folder = saved(family)
    plan = plan_for(folder, pp=3, layer_split=[0, 1, 1], flash_attention=flash)
    stages = stages_of(plan, device=device)
    caches = [stage.make_cache(2, max_length=9) for stage in stages]
    tokens, _ = batch(2, 9)
    mask = torch.tensor([[1] * 9, mask], dtype=torch.bool)
    parts = []
    for start, stop in ((0, 4), (4, 7), (7, 8), (8, 9)):
        hidden = tokens[:, start:stop].to(device)
        # The mask may cover the new tokens or all so far, and may be left out if it is all ones.
        known = None if mask.all() or stop == 9 else mask[:, start % 7 : stop].to(device)
        for stage, cache in zip(stages, caches):
            hidden = stage(hidden, mask=known, cache=cache)
        parts.append(stages[-1].whole_logits(hidden).cpu())
    for logits, row, kept in zip(torch.cat(parts, 1), tokens, mask):
        expected = reference(row[kept].unsqueeze(0)).logits[0]
        torch.testing.assert_close(logits[kept], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_given_positions_are_used(saved, family):
    reference, folder = saved(family)
    tokens, positions = batch(2, 4)[0], torch.tensor([[0, 1, 5, 9], [3, 4, 5, 6]])
    expected = reference(tokens, position_ids=positions, attention_mask=torch.ones(2, 4)).logits
    logits = build_whole(plan_for(folder))(tokens, positions=positions)
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_full_cache_refuses_more_until_it_is_cleared():
    whole, (tokens, _) = build_whole(plan_for(LLAMA)), batch(2, 4)
    cache = whole.make_cache(2, max_length=5)
    whole(tokens, mask=torch.tensor([[0, 1, 1, 1]] * 2), cache=cache)
    with pytest.raises(InputError, match=r"2 more tokens after 4 .* maximum length, 5"):
        whole(tokens[:, :2], cache=cache)
    with pytest.raises(InputError, match="for 2 sequences, not 1"):
        whole(tokens[:1, :1], cache=cache)
    cache.clear()
    torch.testing.assert_close(whole(tokens, cache=cache), whole(tokens))


def test_bad_input_is_refused_by_name():
    whole, (tokens, _) = build_whole(plan_for(GPT)), batch()
    for message, call in {
        "token is outside .* 0 to 36": lambda: whole(tokens + VOCAB),
        "position is outside .* 0 to 15": lambda: whole(batch(1, 17)[0]),
        r"takes \[batch, tokens\], not shape \[8\]": lambda: whole(tokens[0]),
        r"mask should have shape \[2, 8\]": lambda: whole(tokens, mask=torch.ones(2, 7)),
        "no_grad": lambda: whole(tokens, cache=whole.make_cache(2, 8)),
        "tp 2, but the group has 1": lambda: build_stage(plan_for(GPT, tp=2), 0),
        "even head_dim": lambda: build_whole(plan_for(LLAMA | {"head_dim": 3})),
        "no model": lambda: build_whole(make_plan(Scenario())),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


def test_weights_are_awaited_before_their_first_use():
    plan = plan_for(GPT | {"tied_embeddings": False}, recompute="full")
    stage, (inputs, _) = build_stage(plan, 0), batch()
    expected, arriving = stage(inputs), {}
    for parameter in stage.parameters():
        arriving[parameter], parameter.data = parameter.data, torch.zeros_like(parameter)

    def await_weights(module):
        for parameter in module.parameters():
            parameter.data = arriving.pop(parameter)

    stage.await_weights = await_weights
    logits = stage(inputs)
    logits.sum().backward()
    assert torch.equal(logits, expected) and not arriving


@torch.no_grad()
def test_cudnn_attention_is_off_with_a_cache_and_only_then(monkeypatch):
    attend, enabled = torch.nn.functional.scaled_dot_product_attention, []

    def recorded(*args, **kwargs):
        enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", recorded)
    whole, (tokens, _) = build_whole(plan_for(LLAMA)), batch()
    whole(tokens, cache=whole.make_cache(2, 8))
    whole(tokens)
    assert enabled == [False, False, True, True]
