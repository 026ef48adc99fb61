"""Reads an architecture from the content of a Hugging Face `config.json`."""

import re
from collections.abc import Mapping

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import input_errors
from pipeloom.simulator.spec.models.hf_families import (
    REQUIRED,
    Config,
    Family,
    find_family,
    text_family_name,
)
from pipeloom.simulator.spec.models.hf_layers import Keys, Traits, layer_keys
from pipeloom.simulator.spec.models.hf_parameters import extra_parameters
from pipeloom.simulator.spec.models.model import InlineModel, Model
from pipeloom.simulator.spec.models.yarn import Yarn

_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
_TOWERS = {
    "vision": re.compile(r"(vision|visual|vq)\w*_(config|tower)|visual|img_processor"),
    "audio": re.compile(r"(audio|speech|sound)\w*_(config|tower|processor)"),
}
# A config that has one of these is not of a family that lacks them, whatever its `model_type`.
_TELLING_KEYS = {
    "experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    "kv_latent": ("kv_lora_rank", "q_lora_rank"),
}
_SILUS = ("silu", "swish")
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_LLAMA3_ROPE = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}
_DEFAULT_CONTEXT = 2048


def model_from_config(config: object, source: str = "config.json") -> Model:
    """Return the architecture in a parsed config. Errors call it `source`."""
    with input_errors(source):
        if not isinstance(config, Mapping):
            raise InputError("should be keys with values, as a model's config.json is.", "model")
        text = _text_config(config)
        family = _family(text)
        _check_telling_keys({**config, **text}, family)
        keys, traits = _settings(text, family)
        rope = _rope_settings(text)
        keys = layer_keys(keys, traits, family.name)
        model = InlineModel.parse(keys).complete(_DEFAULT_CONTEXT)
        derived = {
            **_rope_keys(model, rope, traits),
            "extra_parameters": extra_parameters(model, traits),
            "priced_only": _unimplemented({**config, **text}, family.name, model, traits, rope),
            "notes": _tower_notes(config) + _approximation_notes(family.name, model, traits),
        }
        return InlineModel.parse(model.model_dump() | derived).complete(_DEFAULT_CONTEXT)


def _model_type(config: Config) -> str:
    return str(config.get("model_type") or "").strip().lower()


def _text_config(config: Config) -> Config:
    """Return the language model's part of a multimodal config, or all of any other."""
    if isinstance(thinker := config.get("thinker_config"), Mapping):  # Qwen Omni's.
        config = thinker
    text_type = text_family_name(_model_type(config))
    for key in _TEXT_CONFIGS:
        if isinstance(text := config.get(key), Mapping):
            tied = {name: config[name] for name in config.keys() & {"tie_word_embeddings"}}
            return tied | {**text, "model_type": text.get("model_type") or text_type}
    if text_type is None:
        return config
    if "num_hidden_layers" not in config:  # Older configs have the sizes beside the tower.
        raise InputError("'text_config' is missing, so the language model is unknown.", "model")
    return {**config, "model_type": text_type}


def _family(config: Config) -> Family:
    if name := _model_type(config):
        return find_family(name)
    # Without a type, it may be any JSON file at all, and so has to state its sizes.
    family = find_family("gpt2" if "n_embd" in config else "llama")
    stated = (*REQUIRED, "ffn_hidden")
    return family._replace(defaults=family.defaults | dict.fromkeys(stated))


def _check_telling_keys(config: Config, family: Family) -> None:
    found = [
        key
        for setting, keys in _TELLING_KEYS.items()
        for key in keys
        if config.get(key) and setting not in family.sources
    ]
    if found:
        raise InputError(
            f"model_type '{family.name}' has no {' or '.join(found)}. Correct the type, or give "
            "the model's sizes inline.",
            "model",
        )


def _settings(config: Config, family: Family) -> tuple[Keys, Traits]:
    """Return the config's inline keys, and the rest."""
    rope = _rope_settings(config)
    moved = {key: rope[key] for key in rope.keys() & {"rope_theta", "partial_rotary_factor"}}
    settings = family.read({**config, **moved})
    # Some config classes write this as null, though their layers cannot do without it.
    settings.setdefault("experts_per_token", family.defaults.get("experts_per_token"))
    for key in (
        "experts",
        "experts_per_token",
        "expert_ffn_hidden",
    ):  # Hunyuan lists them by layer.
        if isinstance(values := settings.get(key), list) and values and values[1:] == values[:-1]:
            settings[key] = values[0]
    traits = Traits.parse({key: settings[key] for key in settings if key in Traits.model_fields})
    if traits.cross_attention or traits.bidirectional:
        kind = "cross-attention" if traits.cross_attention else "bidirectional attention"
        raise InputError(f"{kind} is not supported. Choose a decoder-only model.", "model")
    keys = {key: settings[key] for key in settings if key not in Traits.model_fields}
    return keys | traits.model_dump(include={"layers", "hidden", "heads"}), traits


def _rope_settings(config: Config) -> Config:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if isinstance(rope, Mapping):
        rope = rope.get("full_attention") or rope  # Gemma 3 has a set for each type of layer.
    if not isinstance(rope, Mapping):
        raise InputError("rope_scaling should be keys with values.", "model")
    return rope


def _rope_type(rope: Config) -> object:
    return rope.get("rope_type") or rope.get("type") or "default"


def _rope_keys(model: Model, rope: Config, traits: Traits) -> Keys:
    keys: Keys = {}
    if model.layer_specs[0].attention.rotary is None:
        return keys
    if traits.rotary_share < 1 and not model.kv_latent:
        keys["rotary_dim"] = int(model.head_dim * traits.rotary_share)
    if _rope_type(rope) == "llama3":
        if missing := [name for name in _LLAMA3_ROPE.values() if rope.get(name) is None]:
            raise InputError(f"rope_scaling: '{missing[0]}' is missing.", "model")
        keys["rope_scaling"] = {key: rope[name] for key, name in _LLAMA3_ROPE.items()}
    if model.kv_latent:
        keys["rope_halves"] = not traits.rope_interleave
        keys["yarn"] = _yarn_keys(rope, model.context) if _rope_type(rope) == "yarn" else None
    return keys


def _yarn_keys(rope: Config, context: int) -> Keys:
    """As in `transformers`, a 0 or a null leaves a number at its default."""
    keys = {key: rope[key] for key in Yarn.model_fields if rope.get(key)}
    keys["original_context"] = original = rope.get("original_max_position_embeddings") or context
    if "factor" not in keys and isinstance(original, int):
        keys["factor"] = context / original
    return keys | {"truncate": bool(rope.get("truncate", True))}


def _unimplemented(
    config: Config, family: str, model: Model, traits: Traits, rope: Config
) -> list[str]:
    """Name what changes the model's numbers, and is in none of its keys."""
    found = []
    if not traits.exact:
        found.append(f"model_type: {family}")
    elif family == "gpt2":
        if traits.activation not in _TANH_GELUS:
            found.append(f"activation_function: {traits.activation}")
        usual = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
        found += [
            f"{key}: {config[key]}" for key in usual if config.get(key, usual[key]) != usual[key]
        ]
    elif traits.activation not in _SILUS:
        found.append(f"hidden_act: {traits.activation}")
    scalings = ("default", "llama3", "yarn") if model.kv_latent else ("default", "llama3")
    if not model.learned_positions and _rope_type(rope) not in scalings:
        found.append(f"rope_scaling: {_rope_type(rope)}")
    if traits.exact and traits.dense_mlp_bias:
        found.append("mlp_bias beside experts without one")
    if traits.router_jitter:
        found.append(f"router_jitter_noise: {traits.router_jitter:g}")
    if traits.topk_method not in (None, "greedy", "group_limited_greedy"):
        found.append(f"topk_method: {traits.topk_method[:80]}")
    if config.get("quantization_config"):
        found.append("quantized weights")
    return found


def _tower_notes(config: Config) -> list[str]:
    thinker = config.get("thinker_config")
    parts = {**config, **thinker} if isinstance(thinker, Mapping) else config
    towers = [
        f"the {kind} tower"
        for kind, pattern in _TOWERS.items()
        if any(value is not None and pattern.fullmatch(str(key)) for key, value in parts.items())
    ]
    if not towers and _text_config(config) is not config:  # It has its class's default tower.
        towers = ["any vision or audio tower"]
    if not towers:
        return []
    return [f"Only the language model is priced and counted, without {' and '.join(towers)}."]


def _approximation_notes(family: str, model: Model, traits: Traits) -> list[str]:
    notes = []
    if family == "llama4_text" and model.sliding_window:
        notes.append(
            f"Attention in chunks of {model.sliding_window} tokens is priced as a sliding window, "
            "which overstates it for longer sequences."
        )
    if traits.index_heads:
        notes.append("Sparse attention is priced as full attention, without its indexer.")
    if traits.embedding_width not in (None, model.hidden):
        notes.append(
            f"The embedding and the head are priced at width {model.hidden}, not at "
            f"{traits.embedding_width} with a projection."
        )
    return notes
