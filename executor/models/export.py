"""The built-in model as a Hugging Face folder, which `transformers` and Pipeloom both load."""

from collections.abc import Callable, Iterator
from operator import eq
from typing import Any

import torch
from torch import Tensor

from pipeloom.executor.models.experts.config import expert_config
from pipeloom.executor.models.latent_config import latent_config
from pipeloom.executor.models.model_folder import write_model
from pipeloom.executor.models.names import is_gpt2, stored_parameters
from pipeloom.executor.models.pretrained import runnable_model, source_of
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.text import StrPath
from pipeloom.simulator.spec.models.hf_config import model_from_config
from pipeloom.simulator.spec.models.keys import EXPERT_KEYS
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.setup import Setup

Config = dict[str, Any]

_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def check_exportable(setup: Setup) -> None:
    """Refuse an inline architecture that no `transformers` class has."""
    config_of(runnable_model(setup))


def export_model(
    setup: Setup,
    weights: Callable[[str], Tensor],
    folder: StrPath,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write the model, with its tokenizer. `weights` returns a whole parameter, given its name."""
    model = runnable_model(setup)
    source = source_of(setup)
    original = source.settings("config.json") if source else {}
    config = config_of(model) | {key: original.get(key) for key in _TOKEN_KEYS}
    shapes = {
        key: shape[::-1] if stored.transposed else shape
        for stored in stored_parameters(model).values()
        for key, shape in stored.shapes.items()
    }
    write_model(folder, config, source, shapes, _stored_tensors(model, weights), dtype)


def _stored_tensors(model: Model, weights: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, stored in stored_parameters(model).items():
        parts = weights(name).detach().split([shape[0] for shape in stored.shapes.values()])
        for key, part in zip(stored.shapes, parts):
            yield key, part.t() if stored.transposed else part


def config_of(model: Model) -> Config:
    """Return the first family's config that reads back as the same architecture."""
    unread = ("rope_theta", "rope_scaling") if is_gpt2(model) else ()
    nearest: list[str] | None = None
    for config in [_gpt2_config(model)] if is_gpt2(model) else _llama_configs(model):
        read = model_from_config(config)
        # Several keys can spell the same MLPs.
        mlps = ([layer.mlp for layer in each.layer_specs] for each in (read, model))
        respelled = ("ffn_hidden", *EXPERT_KEYS) if eq(*mlps) else ()
        differing = [key for key in read.differences(model) if key not in (*unread, *respelled)]
        if not differing:
            return config
        nearest = min(nearest or differing, differing, key=len)
    raise InputError(
        "this model cannot be exported: no transformers architecture has its "
        f"{', '.join(nearest or ())} together with its other settings.",
        "model",
    )


def _gpt2_config(model: Model) -> Config:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": model.layers,
        "n_embd": model.hidden,
        "n_head": model.heads,
        "n_inner": model.ffn_hidden,
        "n_positions": model.context,
        "vocab_size": model.vocab,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": model.norm_eps,
        "tie_word_embeddings": model.tied_embeddings,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), model.dropout),
    }


def _llama_configs(model: Model) -> Iterator[Config]:
    scaling = model.rope_scaling and {
        "rope_type": "llama3",
        "original_max_position_embeddings": model.rope_scaling.original_context,
        **model.rope_scaling.model_dump(exclude={"original_context"}),
    }
    shared = {
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "intermediate_size": model.ffn_hidden,
        "max_position_embeddings": model.context,
        "vocab_size": model.vocab,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_eps,
        "rope_theta": model.rope_theta,
        "rope_scaling": scaling,
        "tie_word_embeddings": model.tied_embeddings,
    }
    if model.experts:
        yield shared | (latent_config(model) if model.kv_latent else {}) | expert_config(model)
        return
    families: dict[str, Config] = {
        "Llama": {"attention_bias": model.qkv_bias, "mlp_bias": model.mlp_bias},
        "Mistral": {"sliding_window": model.sliding_window},
        "Qwen2": {},
        "Qwen3": {"attention_bias": model.qkv_bias},
    }
    if model.kv_latent:
        families = {"Deepseek_V3": latent_config(model) | {"first_k_dense_replace": model.layers}}
    for family, own in families.items():
        yield (
            {
                "model_type": family.lower(),
                "architectures": [f"{family.replace('_', '')}ForCausalLM"],
            }
            | shared
            | own
        )
