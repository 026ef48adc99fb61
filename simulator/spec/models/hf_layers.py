"""Turns the settings of a Hugging Face config that are no inline keys into inline keys."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import MAX_LAYERS
from pipeloom.simulator.base.schema import AS_NUMBER, Count, Index, LongTuple, Schema
from pipeloom.simulator.spec.models.hf_families import recurrent_error
from pipeloom.simulator.spec.models.keys import EXPERT_KEYS

Keys = dict[str, Any]

_FULL = ("full_attention", "attention", "global", "indexed_attention")
_WINDOWED = ("sliding_attention", "chunked_attention", "local")
_RECURRENT = ("linear_attention", "mamba", "conv", "recurrent")


def _period(pattern: object) -> object:
    """EXAONE spells a period of four as `LLLG`."""
    return len(pattern) if isinstance(pattern, str) and pattern.isalpha() else pattern


class Traits(Schema):
    """What a config says in other terms than an inline model does."""

    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS), AS_NUMBER]
    hidden: Count
    heads: Count
    exact: bool = False  # Inline keys describe its arithmetic, and not only its cost.
    activation: str | None = None
    bidirectional: bool = False
    cross_attention: bool = False
    rotary_share: Annotated[float, Field(ge=0, le=1), AS_NUMBER] = 1.0
    rope_interleave: bool = True  # Of latent attention.
    multi_query: bool = False
    alibi: bool = False
    post_norms: bool = False
    # Falcon's.
    new_decoder: bool = False
    parallel_norms: Count | None = None

    use_window: bool = True
    layer_types: LongTuple[str] | None = None
    # Without `layer_types`, these layers have no window.
    full_first: Index = 0
    full_from: Index | None = None
    full_every: Annotated[Index, BeforeValidator(_period)] = 0  # The last of each period.
    full_leads: bool = False  # The first of each period instead.
    window_every: Index = 0  # All but the last of each period.

    mlp_layer_types: LongTuple[str] | None = None
    expert_layers: LongTuple[Index] | None = None
    # Without either list, a layer has experts if all of these allow it.
    dense_layers: Index = 0
    experts_every: Count = 1  # The last layer of each period.
    last_expert_layer: int = -1
    mlp_only_layers: LongTuple[Index] = ()

    normalizes_scores: bool = True
    topk_method: str | None = None  # DeepSeek-V2 keeps to its groups only if this says so.
    router_jitter: Annotated[float, Field(ge=0), AS_NUMBER] = 0.0

    # Weights that only change the parameter count.
    norm_weights: Literal["none", "gain"] | None = None
    qk_norm_weights: Literal["none", "gain_and_bias", "gain_per_head"] | None = None
    embedding_norm: bool = False
    head_bias: bool = False
    dense_mlp_bias: bool = False  # On dense MLPs and shared experts, but not on routed ones.
    activation_weights: Index = 0
    router_bias: bool = False
    position_offset: Index = 0
    embedding_width: Count | None = None
    index_heads: Count | None = None
    index_head_dim: Count | None = None
    indexer_types: LongTuple[str] = ()


def layer_keys(keys: Keys, traits: Traits, family: str) -> Keys:
    """Return `keys` with those added that `traits` imply."""
    if family == "granitemoehybrid" and not keys.get("experts"):  # Its shared expert remains.
        keys = keys | {"ffn_hidden": keys.get("shared_ffn_hidden")}
    keys = keys | _window_keys(keys, traits, family) | _expert_keys(keys, traits)
    if family == "falcon" and not traits.new_decoder:
        keys["kv_heads"] = None
    if traits.multi_query and not traits.new_decoder:
        keys["kv_heads"] = 1
    if family == "falcon" and keys.get("parallel_attention"):
        norms = traits.parallel_norms or (2 if traits.new_decoder else 1)
        keys["norm_placement"] = "shared" if norms == 1 else "before"
    if family == "stablelm" and keys.get("parallel_attention"):
        keys["norm_placement"] = "shared"
    if not traits.exact:  # Their code rounds down where the heads do not divide the width.
        width = "v_head_dim" if keys.get("kv_latent") else "head_dim"
        keys.setdefault(width, traits.hidden // traits.heads)
    if traits.post_norms:
        keys["norm_placement"] = "both"
    if traits.alibi or not traits.rotary_share:
        keys["positions"] = "none"
    return keys


def _window_keys(keys: Keys, traits: Traits, family: str) -> Keys:
    layers = range(traits.layers)
    if family == "granitemoehybrid" and not traits.layer_types:
        raise recurrent_error(family)
    if traits.layer_types:
        for kind in sorted(set(traits.layer_types) - {*_FULL, *_WINDOWED}):
            if kind in _RECURRENT:
                raise recurrent_error(family)
            raise InputError(f"layers of type '{kind[:80]}' cannot be priced.", "model")
        kinds = _one_each(traits.layer_types, traits.layers, "layer_types")
        full = [index for index in layers if kinds[index] in _FULL]
    else:
        full = [index for index in layers if _attends_to_all(index, traits)]
    if not (traits.use_window and keys.get("sliding_window")) or len(full) == traits.layers:
        return {"sliding_window": None}
    return {"full_attention_layers": full}


def _attends_to_all(layer: int, traits: Traits) -> bool:
    def ends(period: int) -> bool:
        return bool(period) and (layer + (not traits.full_leads)) % period == 0

    return (
        layer < traits.full_first
        or (traits.full_from is not None and layer >= traits.full_from)
        or ends(traits.full_every)
        or (bool(traits.window_every) and not ends(traits.window_every))
    )


def _expert_keys(keys: Keys, traits: Traits) -> Keys:
    layers = range(traits.layers)
    if traits.mlp_layer_types:
        kinds = _one_each(traits.mlp_layer_types, traits.layers, "mlp_layer_types")
        sparse = [index for index in layers if kinds[index] != "dense"]
    elif traits.expert_layers is not None:
        sparse = sorted(set(layers) & set(traits.expert_layers))
    else:
        last = traits.last_expert_layer if traits.last_expert_layer >= 0 else traits.layers
        dense = set(traits.mlp_only_layers)
        sparse = [
            index
            for index in layers[traits.dense_layers : last + 1]
            if (index + 1) % traits.experts_every == 0 and index not in dense
        ]
    if not (sparse and keys.get("experts")):
        return dict.fromkeys(("experts", *EXPERT_KEYS))
    if sparse == list(layers[sparse[0] :]):
        return _router_keys(keys, traits) | {"dense_layers": sparse[0]}
    return _router_keys(keys, traits) | {"expert_layers": sparse}


def _router_keys(keys: Keys, traits: Traits) -> Keys:
    found: Keys = {"router_unnormalized": not traits.normalizes_scores}
    groups, chosen = keys.get("router_groups"), keys.get("router_groups_per_token")
    if traits.topk_method == "greedy" or not (groups and chosen) or groups == chosen:
        found |= {"router_groups": None, "router_groups_per_token": None}
    if not keys.get("shared_ffn_hidden"):
        found["shared_expert_gate"] = None
    return found


def _one_each(kinds: tuple[str, ...], layers: int, key: str) -> tuple[str, ...]:
    """A longer list is what remains when someone lowers the number of layers by hand."""
    if len(kinds) < layers:
        raise InputError(f"{key} lists {len(kinds)} layers, but there are {layers}.", "model")
    return kinds
