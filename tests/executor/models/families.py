"""Tiny models of every family, and the comparisons that the model's tests share."""

import random
from itertools import pairwise

import torch

from pipeloom.executor.models import build_stage, build_whole, make_loss
from pipeloom.executor.parallel.tensor import has_partial_grad, sharding_of, whole_of
from pipeloom.simulator import Scenario, make_plan

VOCAB = 37  # No tp divides it.
GPT = {"layers": 2, "hidden": 16, "heads": 4, "vocab": VOCAB, "context": 16}
LLAMA = GPT | {"gated_mlp": True, "kv_heads": 2, "ffn_hidden": 24}
LOADED = LLAMA | {  # Every Llama-style option at once.
    "head_dim": 6,
    "qk_norm": True,
    "qkv_bias": True,
    "out_bias": True,
    "mlp_bias": True,
    "sliding_window": 3,
    "tied_embeddings": True,
}
_LATENT_HEAD = {"qk_nope_dim": 6, "qk_rope_dim": 4, "v_head_dim": 5}
DIRECT_QUERIES = LLAMA | {"kv_heads": 4, "kv_latent": 7} | _LATENT_HEAD
LATENT = DIRECT_QUERIES | {"q_latent": 9, "qkv_bias": True, "out_bias": True}

_LLAMA_CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 64,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_LATENT_CONFIG = _LLAMA_CONFIG | {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 2,
    "num_nextn_predict_layers": 0,
    "q_lora_rank": 9,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 5,
    "rms_norm_eps": 1e-2,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 50.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 2.0,
    "beta_slow": 0.25,
}
_V2_YARN = _YARN | {"mscale": 0.707, "mscale_all_dim": 0.9}
_GPT2_CONFIG = {"n_layer": 2, "n_embd": 16, "n_head": 4, "n_positions": 16}
CONFIGS = {
    "gpt2": ("gpt2", _GPT2_CONFIG),
    "gpt2-untied": ("gpt2", _GPT2_CONFIG | {"tie_word_embeddings": False, "n_inner": 20}),
    "llama3": ("llama", _LLAMA_CONFIG | {"head_dim": 8, "rope_parameters": _LLAMA3_ROPE}),
    "llama-biased": ("llama", _LLAMA_CONFIG | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", _LLAMA_CONFIG | {"sliding_window": 3}),
    "qwen2": ("qwen2", _LLAMA_CONFIG | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", _LLAMA_CONFIG | {"head_dim": 6}),
    "latent-v2": (
        "deepseek_v2",
        _LATENT_CONFIG | {"q_lora_rank": None, "rope_parameters": _V2_YARN},
    ),
    "latent-v3": ("deepseek_v3", _LATENT_CONFIG | {"attention_bias": True, "v_head_dim": 17}),
    "latent-halves": (
        "deepseek_v3",
        _LATENT_CONFIG | {"rope_interleave": False, "rope_parameters": _YARN | {"truncate": False}},
    ),
}


def random_reference(family):
    """Return a `transformers` model in which no weight is left at a harmless 0 or 1."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, keys = CONFIGS[family]
    tokens = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **keys, **tokens))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model.eval()


def plan_for(model, **keys):
    model = model if isinstance(model, dict) else str(model)
    defaults = {"device": "cpu", "seq_len": 8, "micro_batch_size": 2}
    return make_plan(Scenario(model=model, **defaults | keys))


def batch(sequences=2, tokens=8, seed=0, vocab=VOCAB):
    text = torch.randint(vocab, (sequences, tokens + 1), generator=torch.manual_seed(seed))
    targets = text[:, 1:].clone()
    targets[0, 1] = -100
    return text[:, :-1], targets


def packed_positions(sequences=2, tokens=8, seed=0):
    """Each row has other samples, and the first of them one of a single token."""
    rng, rows = random.Random(seed), []
    for row in range(sequences):
        starts = sorted({0, int(row == 0), *rng.sample(range(tokens), row % 3 + 1)})
        rows.append([at for a, b in pairwise([*starts, tokens]) for at in range(b - a)])
    return torch.tensor(rows)


def stages_of(plan, **keys):
    return [build_stage(plan, index, **keys) for index in range(len(plan.stages))]


def through(stages, inputs, **keys):
    for stage in stages:
        inputs = stage(inputs, **keys)
    return inputs


def mean_loss(plan, logits, targets, group=None):
    total, count = make_loss(plan.setup, group)(logits, targets)
    return total / count


def one_process(plan, inputs, targets, device="cpu", **keys):
    """Return the whole model's loss and gradients."""
    whole, inputs, targets = build_whole(plan, device=device), inputs.to(device), targets.to(device)
    loss = torch.nn.functional.cross_entropy(whole(inputs, **keys).flatten(0, 1), targets.flatten())
    loss.backward()
    return loss.detach(), {name: parameter.grad for name, parameter in whole.named_parameters()}


def whole_grads(stages, group=None, sum_partial=True):
    """Return the gradients by name: gathered, and summed over peers and tied copies."""
    grads = {}
    for stage in stages:
        for name, parameter in stage.named_parameters():
            grad = whole_of(parameter.grad, sharding_of(parameter), group).clone()
            if sum_partial and has_partial_grad(parameter):
                torch.distributed.all_reduce(grad, group=group)
            grads[name] = grads.get(name, 0) + grad
    return grads


def assert_same_grads(actual, expected, tolerance=1e-4, case=None):
    """Each tensor is held to its own scale, so that a small one cannot hide."""
    assert actual.keys() == expected.keys()
    for name, grad in expected.items():
        error = (actual[name].float() - grad).abs().max()
        assert error <= tolerance * grad.abs().max(), (name, case)
