"""A decoder-only transformer's keys, and the list of layers that they describe."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Annotated, Self

from pydantic import Field, InstanceOf, model_validator

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import MAX_LAYERS
from pipeloom.simulator.base.schema import AS_NUMBER, Count, Index, PositiveAmount, Schema
from pipeloom.simulator.spec.models.layers import (
    DenseMlp,
    GroupedQueryAttention,
    LayerSpec,
    RopeScaling,
    Rotary,
)
from pipeloom.simulator.spec.models.modules import NormSpec
from pipeloom.simulator.spec.models.per_layer import PerLayer


class InlineModel(Schema):
    """An architecture as a scenario spells it out. Unset keys follow the layer style."""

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
    experts: Count | None = None
    """Routed experts in each layer but the first `dense_layers`."""
    experts_per_token: Count | None = None
    expert_ffn_hidden: Count | None = None
    """An expert's width. By default, `ffn_hidden`."""
    shared_experts: Index | None = None
    """Experts of that width that every token passes through."""
    dense_layers: Index | None = None
    """How many of the first layers have one MLP of width `ffn_hidden` in place of experts."""
    mtp_layers: Index | None = None
    """Multi-token prediction modules, which follow the last layer."""
    q_latent: Count | None = None
    """Latent attention: the rank of the queries. Without it, they are projected directly."""
    kv_latent: Count | None = None
    """Latent attention: the rank of the keys and values."""
    qk_nope_dim: Count | None = None
    qk_rope_dim: Count | None = None
    v_head_dim: Count | None = None
    priced_only: tuple[str, ...] = ()
    """Settings of its config that cost nothing extra, but that the executor does not implement."""

    def complete(self, context: int) -> "Model":
        """Fill in the unset keys."""
        if self.head_dim is None and self.hidden % self.heads:
            raise InputError(
                f"model: {self.heads} heads do not divide hidden {self.hidden}.", "model.heads"
            )
        gpt_style = not self.gated_mlp
        defaults = {
            "kv_heads": self.heads,
            "head_dim": self.hidden // self.heads,
            # A gated MLP has three matrices, so 8/3 keeps the parameter count of 4 × hidden.
            "ffn_hidden": 4 * self.hidden if gpt_style else -(-self.hidden // 24) * 64,
            "context": context,
            **dict.fromkeys(("tied_embeddings", "qkv_bias", "out_bias", "mlp_bias"), gpt_style),
        }
        return Model.parse(defaults | self.model_dump(exclude_none=True), "model")


class Model(InlineModel):
    """An architecture with every key filled in."""

    kv_heads: Count
    head_dim: Count
    ffn_hidden: Count
    tied_embeddings: bool
    context: Count
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads % self.kv_heads:
            raise InputError(f"{self.kv_heads} kv_heads do not divide {self.heads} heads.")
        return self

    @property
    def layer_specs(self) -> PerLayer[LayerSpec]:
        """Read a layer's sizes and kinds from here, never from the keys."""
        return _layer_specs(self)

    @property
    def norm(self) -> NormSpec:
        return NormSpec("rms_norm" if self.gated_mlp else "layer_norm", self.norm_eps)

    @property
    def learned_positions(self) -> bool:
        """Whether the embedding adds a table of positions. Unlike rotary ones, it has an end."""
        return not self.gated_mlp

    def list_layers(self) -> Sequence[LayerSpec]:
        """Turn the keys into layers."""
        gpt_style = not self.gated_mlp
        attention = GroupedQueryAttention(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            rotary=None if gpt_style else Rotary(self.head_dim, self.rope_theta, self.rope_scaling),
            dropout=gpt_style,
            qkv_bias=self.qkv_bias,
            out_bias=self.out_bias,
            qk_norm=NormSpec("rms_norm", self.norm_eps) if self.qk_norm else None,
        )
        mlp = DenseMlp(self.ffn_hidden, self.gated_mlp, self.mlp_bias)
        drops = gpt_style or self.dropout > 0
        return [LayerSpec(attention, mlp, self.norm, self.sliding_window, drops)] * self.layers

    def with_layers(self, layers: Iterable[LayerSpec]) -> "Model":
        """Return this embedding and head around other layers. Such a model cannot be stored."""
        listed = tuple(layers)
        return _ListedModel.model_validate(dict(self) | {"layers": len(listed), "listed": listed})

    def check_runnable(self) -> None:
        """Refuse a model whose numbers the executor would get wrong."""
        if self.priced_only:
            raise InputError(
                f"model: the executor does not implement {', '.join(self.priced_only)}. "
                "This model can be simulated, but not run.",
                "model",
            )


class _ListedModel(Model):
    listed: tuple[InstanceOf[LayerSpec], ...] = Field(exclude=True)

    def list_layers(self) -> Sequence[LayerSpec]:
        return self.listed


@lru_cache(maxsize=64)  # Not cached on the model, whose `model_copy` would keep the old list.
def _layer_specs(model: Model) -> PerLayer[LayerSpec]:
    return PerLayer.of(model.list_layers())
