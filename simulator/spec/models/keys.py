"""The keys that describe a decoder-only transformer, and the rules between them."""

from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, model_validator

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import MAX_AMOUNT, MAX_LAYERS
from pipeloom.simulator.base.schema import (
    AS_NUMBER,
    AS_WORD,
    Count,
    Index,
    LongTuple,
    PositiveAmount,
    Schema,
)
from pipeloom.simulator.spec.models.experts import RouterScores
from pipeloom.simulator.spec.models.layers import NormPlacement, RopeScaling
from pipeloom.simulator.spec.models.yarn import Yarn

_MAX_EXTRA = int(MAX_AMOUNT)
_Value = TypeVar("_Value")
# A key beyond a uniform GPT- or Llama-style model. It is stored only by the models that use it.
Extended = Annotated[_Value | None, Field(exclude_if=lambda value: value is None)]

ROUTER_KEYS = (
    "router_scores",
    "router_unnormalized",
    "router_scale",
    "router_groups",
    "router_groups_per_token",
    "shared_expert_gate",
)
EXPERT_KEYS = (
    "experts_per_token",
    "expert_ffn_hidden",
    "shared_experts",
    "shared_ffn_hidden",
    "dense_layers",
    "expert_layers",
    *ROUTER_KEYS,
)
LATENT_KEYS = ("q_latent", "qk_nope_dim", "qk_rope_dim", "v_head_dim", "rope_halves", "yarn")
# Keys that mean nothing without another.
_NEEDS = {
    "experts": EXPERT_KEYS,
    "experts_per_token": ("experts",),
    "router_groups": ("router_groups_per_token",),
    "router_groups_per_token": ("router_groups",),
    "kv_latent": LATENT_KEYS,
    "sliding_window": ("full_attention_layers",),
    "qk_norm": ("qk_norm_across_heads",),
}
_EXCLUDES = {
    "shared_experts": ("shared_ffn_hidden",),
    "dense_layers": ("expert_layers",),
    "kv_latent": ("qk_norm", "rotary_dim", "attention_sinks"),
    "yarn": ("rope_scaling",),
}


class ModelKeys(Schema):
    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS), AS_NUMBER]
    hidden: Count
    heads: Count
    vocab: Count
    gated_mlp: bool = False
    """Llama-style layers (RMSNorm, rotary positions, SwiGLU) in place of GPT-style ones."""
    kv_heads: Count | None = None
    head_dim: Count | None = None
    ffn_hidden: Count | None = None
    tied_embeddings: bool | None = None
    context: Count | None = None
    """The longest sequence. By default, the scenario's."""
    qkv_bias: bool | None = None
    out_bias: bool | None = None
    mlp_bias: bool | None = None
    qk_norm: bool = False
    norm_eps: PositiveAmount = 1e-5
    rope_theta: PositiveAmount = 10_000.0
    rope_scaling: RopeScaling | None = None
    sliding_window: Count | None = None
    dropout: Annotated[float, Field(ge=0, lt=1), AS_NUMBER] = 0.0
    priced_only: tuple[str, ...] = ()
    """Settings of its config that cost nothing extra, but that the executor does not implement."""

    experts: Extended[Count] = None
    """Routed experts in each layer but the first `dense_layers`."""
    experts_per_token: Extended[Count] = None
    expert_ffn_hidden: Extended[Count] = None
    """An expert's width. By default, `ffn_hidden`."""
    shared_experts: Extended[Index] = None
    """Experts of that width that every token passes through."""
    shared_ffn_hidden: Extended[Index] = None
    """In place of `shared_experts`: their width together."""
    dense_layers: Extended[Index] = None
    """How many of the first layers have one MLP of width `ffn_hidden` in place of experts."""
    expert_layers: Extended[Annotated[LongTuple[Index], Field(min_length=1)]] = None
    """In place of `dense_layers`: the layers that have experts, counted from 0."""
    router_scores: Extended[Annotated[RouterScores, AS_WORD]] = None
    """`softmax` (the default), or `sigmoid`, which chooses with a stored bias."""
    router_unnormalized: Extended[bool] = None
    """The chosen experts' scores weigh their outputs as they are, and need not sum to 1."""
    router_scale: Extended[PositiveAmount] = None
    """A factor on the routed experts' output."""
    router_groups: Extended[Count] = None
    router_groups_per_token: Extended[Count] = None
    """A token's experts come from this many of the `router_groups`."""
    shared_expert_gate: Extended[bool] = None
    """A learned sigmoid weighs the shared experts' output."""
    mtp_layers: Extended[Annotated[int, Field(ge=0, le=MAX_LAYERS), AS_NUMBER]] = None
    """Multi-token prediction modules, which follow the last layer."""

    q_latent: Extended[Count] = None
    """Latent attention: the rank of the queries. Without it, they are projected directly."""
    kv_latent: Extended[Count] = None
    """Latent attention: the rank of the keys and values."""
    qk_nope_dim: Extended[Count] = None
    qk_rope_dim: Extended[Count] = None
    v_head_dim: Extended[Count] = None
    rope_halves: Extended[bool] = None
    """Latent attention turns features i and i + qk_rope_dim / 2 together, not neighbours."""
    yarn: Extended[Yarn] = None
    """Latent attention's stretching of its rotary positions."""

    full_attention_layers: Extended[LongTuple[Index]] = None
    """The layers that have no `sliding_window`, counted from 0."""
    positions: Extended[Annotated[Literal["learned", "rotary", "none"], AS_WORD]] = None
    rotary_dim: Extended[Count] = None
    """The part of a head that is rotated. By default, all of it."""
    norm_kind: Extended[Annotated[Literal["layer_norm", "rms_norm"], AS_WORD]] = None
    norm_placement: Extended[Annotated[NormPlacement, AS_WORD]] = None
    """A norm `before` the attention and the MLP, `after` each, `both`, or one `shared` by them."""
    parallel_attention: Extended[bool] = None
    """The attention and the MLP read the same input."""
    qk_norm_across_heads: Extended[bool] = None
    attention_sinks: Extended[bool] = None
    extra_parameters: Extended[Annotated[int, Field(ge=-_MAX_EXTRA, le=_MAX_EXTRA), AS_NUMBER]] = (
        None
    )
    """Corrects the parameter count for biases and gains that no key describes. Not priced."""
    notes: Extended[LongTuple[str]] = None
    """What its config has that is not priced. Every result repeats them."""

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        for needed, keys in _NEEDS.items():
            for key in keys:
                if getattr(self, key) and not getattr(self, needed):
                    raise InputError(f"{key} needs {needed}. Give both, or neither.", key)
        for first, keys in _EXCLUDES.items():
            for key in keys:
                if getattr(self, key) and getattr(self, first):
                    raise InputError(f"{key} does not go with {first}. Give one of the two.", key)
        return self

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.experts and (self.experts_per_token or 0) > self.experts:
            raise InputError(
                f"experts_per_token {self.experts_per_token} is more than the {self.experts} "
                "experts.",
                "experts_per_token",
            )
        if self.shared_expert_gate and not (self.shared_experts or self.shared_ffn_hidden):
            raise InputError(
                "shared_expert_gate needs shared_experts. Give both, or neither.",
                "shared_expert_gate",
            )
        if (self.dense_layers or 0) >= self.layers:
            raise InputError(
                f"dense_layers {self.dense_layers} leaves none of the {self.layers} layers to the "
                "experts.",
                "dense_layers",
            )
        for key in ("expert_layers", "full_attention_layers"):
            if (last := max(getattr(self, key) or (0,))) >= self.layers:
                raise InputError(
                    f"{key} has layer {last}, but the layers are 0 to {self.layers - 1}.", key
                )
        return self


EXTENDED_KEYS = tuple(key for key, field in ModelKeys.model_fields.items() if field.exclude_if)
