"""A decoder-only transformer: its keys' defaults, and the list of layers that they describe."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Self

from pydantic import Field, InstanceOf, model_validator

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import Count
from pipeloom.simulator.spec.models.experts import ExpertMlp, RouterSpec
from pipeloom.simulator.spec.models.keys import EXPERT_KEYS, EXTENDED_KEYS, LATENT_KEYS, ModelKeys
from pipeloom.simulator.spec.models.layers import (
    AttentionSpec,
    DenseMlp,
    GroupedQueryAttention,
    LatentAttention,
    LayerSpec,
    Rotary,
)
from pipeloom.simulator.spec.models.modules import NormSpec
from pipeloom.simulator.spec.models.per_layer import PerLayer

_LATENT_HEAD = {"qk_nope_dim": 128, "qk_rope_dim": 64, "v_head_dim": 128}  # DeepSeek's.
_WITHOUT_MTP = " To run it without them, leave mtp_layers out, or name the model's config.json."
_LATENT_NORM = NormSpec("rms_norm", 1e-6)  # Its code does not take this from the config.


class InlineModel(ModelKeys):
    """An architecture as a scenario spells it out. Unset keys follow the layer style."""

    def complete(self, context: int) -> "Model":
        """Fill in the unset keys."""
        if self.head_dim is None and not self.kv_latent and self.hidden % self.heads:
            raise InputError(
                f"model: {self.heads} heads do not divide hidden {self.hidden}.", "model.heads"
            )
        gpt_style = not self.gated_mlp
        defaults: dict[str, Any] = {
            "kv_heads": self.heads,
            "head_dim": self.hidden // self.heads,
            # A gated MLP has three matrices, so 8/3 keeps the parameter count of 4 × hidden.
            "ffn_hidden": 4 * self.hidden if gpt_style else -(-self.hidden // 24) * 64,
            "context": context,
            **dict.fromkeys(("tied_embeddings", "qkv_bias", "out_bias", "mlp_bias"), gpt_style),
        }
        given = self.model_dump(exclude_none=True)
        if self.experts:
            defaults["expert_ffn_hidden"] = self.ffn_hidden or defaults["ffn_hidden"]
        if self.kv_latent:
            head = _LATENT_HEAD | given
            defaults |= _LATENT_HEAD | {"head_dim": head["qk_nope_dim"] + head["qk_rope_dim"]}
        keys = defaults | given
        # One architecture has one spelling, so an extended key that changes nothing is dropped.
        implied = {
            "positions": "learned" if gpt_style else "rotary",
            "rotary_dim": keys["head_dim"],
            "norm_kind": "layer_norm" if gpt_style else "rms_norm",
            "norm_placement": "before",
            "router_scores": "softmax",
            "router_scale": 1.0,
        }
        for key in EXTENDED_KEYS:
            if not keys.get(key) or keys[key] == implied.get(key):
                keys.pop(key, None)
        return Model.parse(keys, "model")


class Model(InlineModel):
    """An architecture with its defaults filled in. An extended key that it does not use is None."""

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
        if self.rotary_dim and not self._rotates:
            raise InputError("rotary_dim needs positions: rotary.", "rotary_dim")
        if (self.rotary_dim or 0) > self.head_dim:
            raise InputError(f"rotary_dim {self.rotary_dim} exceeds head_dim {self.head_dim}.")
        return self

    @model_validator(mode="after")
    def _check_latent(self) -> Self:
        if not self.kv_latent:
            return self
        if not self._rotates:
            raise InputError("kv_latent needs rotary positions. Set gated_mlp: true.", "kv_latent")
        if self.kv_heads != self.heads:
            raise InputError(
                f"latent attention has keys for each of the {self.heads} heads, but kv_heads is "
                f"{self.kv_heads}. Leave it out."
            )
        if self.head_dim != (self.qk_nope_dim or 0) + (self.qk_rope_dim or 0):
            raise InputError(
                f"head_dim {self.head_dim} is not qk_nope_dim {self.qk_nope_dim} + qk_rope_dim "
                f"{self.qk_rope_dim}. Leave it out."
            )
        if self.qkv_bias != self.out_bias:
            raise InputError("latent attention has both qkv_bias and out_bias, or neither.")
        return self

    @property
    def layer_specs(self) -> PerLayer[LayerSpec]:
        """Read a layer's sizes and kinds from here, never from the keys."""
        return _layer_specs(self)

    @property
    def norm(self) -> NormSpec:
        kind = self.norm_kind or ("rms_norm" if self.gated_mlp else "layer_norm")
        return NormSpec(kind, self.norm_eps)

    @property
    def learned_positions(self) -> bool:
        """Whether the embedding adds a table of positions. Unlike rotary ones, it has an end."""
        return self.positions == "learned" if self.positions else not self.gated_mlp

    @property
    def _rotates(self) -> bool:
        return self.positions == "rotary" if self.positions else self.gated_mlp

    @property
    def extended_keys(self) -> list[str]:
        """Name the keys by which it differs from a uniform GPT- or Llama-style model."""
        return [key for key in EXTENDED_KEYS if getattr(self, key) and key != "notes"]

    def list_layers(self) -> Sequence[LayerSpec]:
        """Turn the keys into layers."""
        attention = self._attention()
        dense = LayerSpec(
            attention,
            DenseMlp(self.ffn_hidden, self.gated_mlp, self.mlp_bias),
            self.norm,
            self.sliding_window,
            residual_dropout=attention.dropout or self.dropout > 0,
            norm_placement=self.norm_placement or "before",
            parallel=bool(self.parallel_attention),
        )
        layers = [dense] * self.layers
        if experts := self._experts():
            sparse = replace(dense, mlp=experts)
            for index in self.expert_layers or range(self.dense_layers or 0, self.layers):
                layers[index] = sparse
        for index in self.full_attention_layers or ():
            layers[index] = replace(layers[index], window=None)
        return layers

    def _attention(self) -> AttentionSpec:
        rotated = self.qk_rope_dim or self.rotary_dim or self.head_dim
        rotary = Rotary(rotated, self.rope_theta, self.yarn or self.rope_scaling)
        sizes = self.heads, self.kv_heads, self.head_dim
        if self.kv_latent:
            return LatentAttention(
                *sizes,
                rotary=replace(rotary, interleaved=not self.rope_halves),
                dropout=False,
                q_latent=self.q_latent,
                kv_latent=self.kv_latent,
                v_head_dim=self.v_head_dim or self.head_dim,
                latent_norm=_LATENT_NORM,
                bias=self.qkv_bias,
            )
        return GroupedQueryAttention(
            *sizes,
            rotary=rotary if self._rotates else None,
            dropout=self.learned_positions,  # Models since GPT-3 train without it.
            qkv_bias=self.qkv_bias,
            out_bias=self.out_bias,
            qk_norm=NormSpec("rms_norm", self.norm_eps) if self.qk_norm else None,
            qk_norm_across_heads=bool(self.qk_norm_across_heads),
            sinks=bool(self.attention_sinks),
        )

    def _experts(self) -> ExpertMlp | None:
        if not (self.experts and self.experts_per_token):
            return None
        width = self.expert_ffn_hidden or self.ffn_hidden
        return ExpertMlp(
            experts=self.experts,
            experts_per_token=self.experts_per_token,
            ffn_hidden=width,
            shared_ffn_hidden=self.shared_ffn_hidden or width * (self.shared_experts or 0),
            gated=self.gated_mlp,
            bias=self.mlp_bias,
            router=RouterSpec(
                self.router_scores or "softmax",
                not self.router_unnormalized,
                self.router_scale or 1.0,
                self.router_groups or 1,
                self.router_groups_per_token or 1,
            ),
            shared_gate=bool(self.shared_expert_gate),
        )

    def with_layers(self, layers: Iterable[LayerSpec]) -> "Model":
        """Return this embedding and head around other layers. Such a model cannot be stored."""
        listed = tuple(layers)
        by_layer = dict.fromkeys(("dense_layers", "expert_layers", "full_attention_layers"))
        keys = dict(self) | by_layer | {"layers": len(listed), "listed": listed}
        return _ListedModel.model_validate(keys)

    def differences(self, other: "Model") -> list[str]:
        """Name the keys by which two models' weights would differ, in shape or in meaning."""
        keys = (key for key in ModelKeys.model_fields if key not in ("dropout", "notes"))
        return [key for key in keys if getattr(self, key) != getattr(other, key)]

    def check_runnable(self) -> None:
        """Refuse a model whose numbers the executor would get wrong."""
        known = ("experts", *EXPERT_KEYS, "kv_latent", *LATENT_KEYS)
        unknown = (key for key in self.extended_keys if key not in known)
        if lacking := [*self.priced_only, *unknown]:
            remedy = _WITHOUT_MTP if lacking == ["mtp_layers"] else ""
            raise InputError(
                f"model: the executor does not implement {', '.join(lacking)}. "
                f"This model can be simulated, but not run.{remedy}",
                "model",
            )
        if experts := self._experts():
            experts.check_routing()


class _ListedModel(Model):
    listed: tuple[InstanceOf[LayerSpec], ...] = Field(exclude=True)

    def list_layers(self) -> Sequence[LayerSpec]:
        return self.listed


@lru_cache(maxsize=64)  # Not cached on the model, whose `model_copy` would keep the old list.
def _layer_specs(model: Model) -> PerLayer[LayerSpec]:
    return PerLayer.of(model.list_layers())
