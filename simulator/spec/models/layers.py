"""What a layer is made of. A spec is a value: layers with equal specs are priced once."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from pipeloom.simulator.base.schema import Count, PositiveAmount, Schema
from pipeloom.simulator.spec.models.modules import (
    TENSOR_PARALLEL,
    Module,
    NormSpec,
    column_parallel,
    row_parallel,
)
from pipeloom.simulator.spec.models.yarn import Yarn


@dataclass(frozen=True)
class Sublayer(ABC):
    """A kind of attention or MLP. `costs/transformer/` lists its ops."""

    TP_SHARDED: ClassVar[tuple[str, ...]]  # The fields that `tp` must divide.

    @abstractmethod
    def modules(self, hidden: int) -> list[Module]:
        """Return its weights, in the forward's order."""

    @property
    def sharded_sizes(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self.TP_SHARDED}

    def shard(self, tp: int) -> Self:
        """Return one tensor-parallel peer's share."""
        sizes: dict[str, Any] = {name: size // tp for name, size in self.sharded_sizes.items()}
        return replace(self, **sizes)


class RopeScaling(Schema):
    """Llama 3's stretching of the slow rotary frequencies."""

    factor: PositiveAmount
    low_freq_factor: PositiveAmount
    high_freq_factor: PositiveAmount
    original_context: Count


@dataclass(frozen=True)
class Rotary:
    dim: int
    theta: float
    scaling: RopeScaling | Yarn | None
    interleaved: bool = False  # It turns neighbouring features together, not i and i + dim / 2.


@dataclass(frozen=True)
class AttentionSpec(Sublayer):
    """What every kind of attention has: the sizes that its core works on."""

    heads: int
    kv_heads: int
    head_dim: int  # Of a query and a key.
    rotary: Rotary | None
    dropout: bool  # Whether the scores have a dropout op, at whatever rate.

    @property
    def value_dim(self) -> int:
        """The width of a value, and so of a head's output."""
        return self.head_dim

    def cached_values(self, tp: int) -> int:
        """Return what a token leaves in one peer's key/value cache."""
        return 2 * self.kv_heads // tp * self.head_dim


@dataclass(frozen=True)
class GroupedQueryAttention(AttentionSpec):
    """With as many `kv_heads` as `heads`, it is multi-head attention."""

    TP_SHARDED = ("heads", "kv_heads")

    qkv_bias: bool
    out_bias: bool
    qk_norm: NormSpec | None
    qk_norm_across_heads: bool = False  # One norm over all heads, as in OLMo 2.
    sinks: bool = False  # A learned logit for each head, which joins the softmax.

    @property
    def qkv_sections(self) -> tuple[int, ...]:
        return tuple(heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads))

    def modules(self, hidden: int) -> list[Module]:
        norm = self.qk_norm
        widths = self.qkv_sections if self.qk_norm_across_heads else (self.head_dim,) * 2
        sinks = Module("sinks", "norm", (self.heads,), sharding=TENSOR_PARALLEL)
        return [
            column_parallel("qkv_proj", hidden, self.qkv_sections, self.qkv_bias),
            *(norm.module(*named) for named in zip(("q_norm", "k_norm"), widths) if norm),
            *([sinks] if self.sinks else []),
            row_parallel("out_proj", self.heads * self.head_dim, hidden, self.out_bias),
        ]


@dataclass(frozen=True)
class LatentAttention(AttentionSpec):
    """DeepSeek's multi-head latent attention: keys and values are made from one narrow vector.

    `kv_heads` equals `heads`. `head_dim` is `qk_nope_dim` + `qk_rope_dim`, and the latter is
    `rotary.dim`. All heads share the rotary part of the key.
    """

    TP_SHARDED = ("heads", "kv_heads")

    rotary: Rotary
    q_latent: int | None  # Without it, the queries are projected from the hidden state.
    kv_latent: int
    v_head_dim: int
    latent_norm: NormSpec
    bias: bool = False  # On the down projections and the output's.

    @property
    def value_dim(self) -> int:
        return self.v_head_dim

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        """What the latent is projected up to: the keys without their rotary part, and values."""
        return self.heads * (self.head_dim - self.rotary.dim + self.v_head_dim)

    def cached_values(self, tp: int) -> int:
        """Every peer needs the whole latent, and the key's rotary part."""
        return self.kv_latent + self.rotary.dim

    def modules(self, hidden: int) -> list[Module]:
        def down(name: str, outputs: int) -> Module:  # Every tensor-parallel peer holds all of it.
            return column_parallel(name, hidden, (outputs,), self.bias)._replace(sharding=())

        queries = [column_parallel("q_proj", hidden, (self.q_width,), False)]
        if self.q_latent:
            queries = [
                down("q_down_proj", self.q_latent),
                self.latent_norm.module("q_latent_norm", self.q_latent),
                column_parallel("q_up_proj", self.q_latent, (self.q_width,), False),
            ]
        return [
            *queries,
            down("kv_down_proj", self.kv_latent + self.rotary.dim),
            self.latent_norm.module("kv_latent_norm", self.kv_latent),
            column_parallel("kv_up_proj", self.kv_latent, (self.kv_width,), False),
            row_parallel("out_proj", self.heads * self.v_head_dim, hidden, self.bias),
        ]


@dataclass(frozen=True)
class DenseMlp(Sublayer):
    TP_SHARDED = ("ffn_hidden",)

    ffn_hidden: int
    gated: bool  # SwiGLU in place of GELU.
    bias: bool

    @property
    def up_sections(self) -> tuple[int, ...]:
        return (self.ffn_hidden,) * (2 if self.gated else 1)

    def modules(self, hidden: int) -> list[Module]:
        return [
            column_parallel("up_proj", hidden, self.up_sections, self.bias),
            row_parallel("down_proj", self.ffn_hidden, hidden, self.bias),
        ]


# Where a layer's norms stand: before its attention and its MLP, after them (OLMo 2), both before
# and after (Gemma 2), or one before the two together (Phi, Falcon).
NormPlacement = Literal["before", "after", "both", "shared"]


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: Sublayer
    norm: NormSpec
    window: int | None  # The most tokens that a query attends to.
    residual_dropout: bool  # Whether each residual add has a dropout op, at whatever rate.
    norm_placement: NormPlacement = "before"
    parallel: bool = False  # The attention and the MLP read the same input, as in GPT-NeoX.

    def norms_around(self, half: Literal["attention", "mlp"]) -> tuple[list[str], list[str]]:
        """Name the norm before the attention or the MLP, and the one after it, where they exist."""
        placement = self.norm_placement
        before = placement in ("before", "both") or (placement, half) == ("shared", "attention")
        return [f"{half}_norm"] * before, [f"{half}_post_norm"] * (placement in ("after", "both"))

    def modules(self, hidden: int) -> list[Module]:
        def with_norms(half: Literal["attention", "mlp"], sublayer: Sublayer) -> list[Module]:
            before, after = self.norms_around(half)
            return [
                *(self.norm.module(name, hidden) for name in before),
                *sublayer.modules(hidden),
                *(self.norm.module(name, hidden) for name in after),
            ]

        return with_norms("attention", self.attention) + with_norms("mlp", self.mlp)

    @property
    def sharded_sizes(self) -> dict[str, int]:
        return self.attention.sharded_sizes | self.mlp.sharded_sizes

    def shard(self, tp: int) -> Self:
        return replace(self, attention=self.attention.shard(tp), mlp=self.mlp.shard(tp))

    def attended(self, seq_len: int) -> int:
        """Return how many tokens the last query of a sequence attends to."""
        return min(self.window or seq_len, seq_len)
