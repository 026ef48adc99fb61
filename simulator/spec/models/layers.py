"""What a layer is made of. A spec is a value: layers with equal specs are priced once."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from pipeloom.simulator.base.schema import Count, PositiveAmount, Schema
from pipeloom.simulator.spec.models.modules import Module, NormSpec, column_parallel, row_parallel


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
    scaling: RopeScaling | None


@dataclass(frozen=True)
class AttentionSpec(Sublayer):
    """What every kind of attention has: the sizes that its core works on."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None
    dropout: bool  # Whether the scores have a dropout op, at whatever rate.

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

    @property
    def qkv_sections(self) -> tuple[int, ...]:
        return tuple(heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads))

    def modules(self, hidden: int) -> list[Module]:
        norm = self.qk_norm
        return [
            column_parallel("qkv_proj", hidden, self.qkv_sections, self.qkv_bias),
            *(norm.module(name, self.head_dim) for name in ("q_norm", "k_norm") if norm),
            row_parallel("out_proj", self.heads * self.head_dim, hidden, self.out_bias),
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


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: Sublayer
    norm: NormSpec  # Before each of the two.
    window: int | None  # The most tokens that a query attends to.
    residual_dropout: bool  # Whether each residual add has a dropout op, at whatever rate.

    def modules(self, hidden: int) -> list[Module]:
        return [
            self.norm.module("attention_norm", hidden),
            *self.attention.modules(hidden),
            self.norm.module("mlp_norm", hidden),
            *self.mlp.modules(hidden),
        ]

    @property
    def sharded_sizes(self) -> dict[str, int]:
        return self.attention.sharded_sizes | self.mlp.sharded_sizes

    def shard(self, tp: int) -> Self:
        return replace(self, attention=self.attention.shard(tp), mlp=self.mlp.shard(tp))

    def attended(self, seq_len: int) -> int:
        """Return how many tokens the last query of a sequence attends to."""
        return min(self.window or seq_len, seq_len)
