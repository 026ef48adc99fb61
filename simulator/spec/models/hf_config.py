"""Reads an architecture from the content of a Hugging Face `config.json`."""

from collections.abc import Mapping
from typing import Any

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import input_errors
from pipeloom.simulator.spec.models.model import InlineModel, Model

Config = Mapping[str, Any]

_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_LATENT_KEYS = ("kv_lora_rank", "q_lora_rank")
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_DEFAULT_CONTEXT = 2048

# The settings that a family's own code assumes when its config leaves them out.
_LLAMA_FAMILIES: dict[str, Config] = {
    "llama": {},
    "mistral": {"sliding_window": 4096, "use_sliding_window": True},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
}


def model_from_config(config: object, source: str = "config.json") -> Model:
    """Return the architecture in a parsed config. Errors call it `source`."""
    with input_errors(source):
        if not isinstance(config, Mapping):
            raise InputError("should be keys with values, as a model's config.json is.", "model")
        _refuse_sparse(config)
        if isinstance(text := config.get("text_config"), Mapping):
            _refuse_sparse(text)
            config = {key: config[key] for key in config.keys() & {"tie_word_embeddings"}} | {
                **text
            }
        family = _family(config)
        keys = _gpt2_keys(config) if family == "gpt2" else _llama_keys(config, family)
        if config.get("quantization_config"):
            keys["priced_only"].append("quantized weights")
        return InlineModel.parse(keys).complete(_DEFAULT_CONTEXT)


def _refuse_sparse(config: Config) -> None:
    found = [
        f"{what} ({key})"
        for what, keys in (
            ("a mixture of experts", _EXPERT_KEYS),
            ("latent attention", _LATENT_KEYS),
        )
        for key in keys
        if config.get(key)
    ]
    if found:
        raise InputError(
            f"this model has {' and '.join(found)}, which Pipeloom cannot price yet. "
            "Choose a dense model.",
            "model",
        )


def _family(config: Config) -> str:
    family = str(config.get("model_type") or ("gpt2" if "n_embd" in config else "llama"))
    family = family.strip().lower()
    if family != "gpt2" and family not in _LLAMA_FAMILIES:
        raise InputError(
            f"model_type '{family[:80]}' is not supported; gpt2, {', '.join(_LLAMA_FAMILIES)} are. "
            "To price a dense model like them, give its sizes inline: "
            "{layers, hidden, heads, vocab}.",
            "model",
        )
    return family


def _required(config: Config, **keys: str) -> dict[str, Any]:
    """Return the values of the config's `keys` under our names for them."""
    for key in keys.values():
        if config.get(key) is None:
            raise InputError(f"'{key}' is missing. Is this a language model's config?", "model")
    return {ours: config[key] for ours, key in keys.items()}


def _gpt2_keys(config: Config) -> dict[str, Any]:
    if config.get("add_cross_attention"):
        raise InputError("cross-attention is not supported. Choose a decoder-only model.", "model")
    priced_only = [
        f"{key}: {config[key]}"
        for key, implemented in (
            ("activation_function", _TANH_GELUS),
            ("scale_attn_weights", (True,)),
            ("scale_attn_by_inverse_layer_idx", (False,)),
        )
        if config.get(key, implemented[0]) not in implemented
    ]
    sizes = _required(config, layers="n_layer", hidden="n_embd", heads="n_head", vocab="vocab_size")
    return sizes | {
        "ffn_hidden": config.get("n_inner"),
        "context": config.get("n_positions", 1024),
        "tied_embeddings": config.get("tie_word_embeddings"),
        "norm_eps": config.get("layer_norm_epsilon"),
        "priced_only": priced_only,
    }


def _llama_keys(config: Config, family: str) -> dict[str, Any]:
    config = {**_LLAMA_FAMILIES[family], **config}
    sizes = _required(
        config,
        layers="num_hidden_layers",
        hidden="hidden_size",
        heads="num_attention_heads",
        ffn_hidden="intermediate_size",
        vocab="vocab_size",
    )
    rope, priced_only = _rope_keys(config)
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        priced_only.append(f"hidden_act: {config['hidden_act']}")
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    if window and family != "mistral":  # Qwen's first layers attend to everything.
        window = None
        if config.get("max_window_layers") != sizes["layers"]:
            priced_only.append("a sliding window on only some layers")
    attention_bias = config.get("attention_bias", False)
    return (
        sizes
        | rope
        | {
            "gated_mlp": True,
            "kv_heads": config.get("num_key_value_heads"),
            "head_dim": config.get("head_dim"),
            "context": config.get("max_position_embeddings"),
            "tied_embeddings": config.get("tie_word_embeddings"),
            "qkv_bias": family == "qwen2" or attention_bias,
            "out_bias": family != "qwen2" and attention_bias,
            "mlp_bias": config.get("mlp_bias"),
            "qk_norm": family == "qwen3",
            "norm_eps": config.get("rms_norm_eps", 1e-6),
            "sliding_window": window,
            "priced_only": priced_only,
        }
    )


def _rope_keys(config: Config) -> tuple[dict[str, Any], list[str]]:
    """Return the rotary settings, and those of them that the executor lacks."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, Mapping):
        raise InputError("rope_scaling should be keys with values.", "model")
    keys = {"rope_theta": rope.get("rope_theta", config.get("rope_theta"))}
    priced_only = []
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "llama3":
        keys["rope_scaling"] = _required(
            rope,
            factor="factor",
            low_freq_factor="low_freq_factor",
            high_freq_factor="high_freq_factor",
            original_context="original_max_position_embeddings",
        )
    elif kind != "default":
        priced_only.append(f"rope_scaling: {kind}")
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        priced_only.append("partial_rotary_factor")
    return keys, priced_only
