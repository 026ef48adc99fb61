"""Tiny models of `transformers`, each with what is particular to its family turned on."""

import functools
import tempfile
from pathlib import Path

import torch

from pipeloom.simulator import Scenario, make_plan

VOCAB = 37
_SIZES = {"num_hidden_layers": 3, "hidden_size": 24, "num_attention_heads": 3, "vocab_size": VOCAB}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_MLP = {"intermediate_size": 20}
_GROUPED = _MLP | {"num_key_value_heads": 1}
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
FAMILIES = {
    "gemma2": _GROUPED
    | {
        "head_dim": 6,
        "sliding_window": 3,
        "query_pre_attn_scalar": 2,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 1.5,
    },
    "phi3": _GROUPED | {"sliding_window": 4},
    "olmo2": _GROUPED,
    "gpt_neox": _MLP | {"rotary_pct": 0.5},
    "granite": _GROUPED
    | {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
        "attention_multiplier": 0.3,
        "tie_word_embeddings": True,
    },
    # Its experts are stored one by one, and its routers add a loss.
    "olmoe": _GROUPED
    | {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "output_router_logits": True,
        "router_aux_loss_coef": 0.3,
    },
    "bloom": {},  # Layers return tuples, a norm follows the embedding, and there is no plan.
    "gpt2": _NO_DROPOUT | {"n_positions": 16},
    "llama": _GROUPED | {"tie_word_embeddings": True},
}
_FOLDER = tempfile.TemporaryDirectory()


def config_of(family, **keys):
    import transformers

    return transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES.get(family, {}) | keys)


@functools.cache
def saved(family):
    """Return the folder of a model whose weights are far from their first values."""
    import transformers

    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config_of(family))
        for parameter in model.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
    folder = Path(_FOLDER.name) / family
    model.save_pretrained(folder, max_shard_size="10KB" if family == "olmo2" else "1GB")
    return folder


def load(folder):
    import transformers

    load_model = transformers.AutoModelForCausalLM.from_pretrained
    return load_model(folder, attn_implementation="eager", dtype=torch.float32).train()


def scenario_of(model, **keys):
    name = str(saved(model) if model in FAMILIES else model)
    return Scenario(model=name, **{"device": "cpu", "seq_len": 7, "global_batch_size": 4} | keys)


def plan_of(model, **keys):
    return make_plan(scenario_of(model, **keys))


def batch(rows=4):
    tokens = torch.randint(VOCAB, (rows, 8), generator=torch.Generator().manual_seed(1))
    return tokens[:, :-1], tokens[:, 1:].contiguous()


def own_loss(reference, inputs, targets):
    """The model's own mean loss. Each sequence is a micro-batch, which a router's loss notices."""
    rows = zip(inputs.split(1), targets.split(1))
    losses = [
        reference(input_ids=x, labels=y, shift_labels=y, use_cache=False).loss for x, y in rows
    ]
    return torch.stack(losses).mean()


def through(stages, values, **keywords):
    for stage in stages:
        values = stage(*(values if isinstance(values, tuple) else (values,)), **keywords)
    return values


def stages_of(model):
    return [model.build_stage(index) for index in range(len(model.plan.stages))]
