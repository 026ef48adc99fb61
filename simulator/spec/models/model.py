"""A dense decoder-only transformer's architecture, as both the cost model and executor read it."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import MAX_LAYERS
from pipeloom.simulator.base.schema import AS_NUMBER, Count, PositiveAmount, Schema


class RopeScaling(Schema):
    """Llama 3's stretching of the slow rotary frequencies."""

    factor: PositiveAmount
    low_freq_factor: PositiveAmount
    high_freq_factor: PositiveAmount
    original_context: Count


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

    def check_runnable(self) -> None:
        """Refuse a model whose numbers the executor would get wrong."""
        if self.priced_only:
            raise InputError(
                f"model: the executor does not implement {', '.join(self.priced_only)}. "
                "This model can be simulated, but not run.",
                "model",
            )
