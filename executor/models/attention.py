"""The steps of each kind of attention. Every step passes the residual stream along untouched."""

from functools import singledispatch
from typing import Any

from torch import Tensor

from pipeloom.executor.models.attention_core import core_steps, output_steps
from pipeloom.executor.models.blocks import Branch, Build, column_steps, normalize
from pipeloom.executor.models.compiled_steps import Fusable, Operands
from pipeloom.executor.models.context import Context, State
from pipeloom.executor.models.latent_attention import latent_branch
from pipeloom.executor.models.positions import rotate
from pipeloom.executor.models.steps import Step
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.models.layers import (
    AttentionSpec,
    GroupedQueryAttention,
    LatentAttention,
)


@singledispatch
def attention_branch(spec: AttentionSpec, layer: Any, build: Build, index: int) -> Branch:
    """`layer`, number `index` of the model, has the spec's modules as attributes."""
    raise InputError(f"model: the executor does not implement {type(spec).__name__}.", "model")


attention_branch.register(LatentAttention, latent_branch)


@attention_branch.register
def _grouped_query(spec: GroupedQueryAttention, layer: Any, build: Build, index: int) -> Branch:
    heads = [width // spec.head_dim // build.peers.size for width in spec.qkv_sections]

    def split_heads(fused: Tensor) -> State:
        parts = fused.unflatten(-1, (-1, spec.head_dim)).split(heads, 2)
        return tuple(part.transpose(1, 2) for part in parts)

    def gains(_: Context) -> Operands:
        return layer.q_norm.weight, layer.k_norm.weight, layer.q_norm.eps

    before = column_steps("qkv_proj", layer.qkv_proj, split_heads)
    if spec.qk_norm:
        before.append(Step("qk_norm", Fusable(_qk_norm, gains)))
    if rotary := spec.rotary:
        before.append(
            Step("rotary", Fusable(_rotary, lambda context: (context.rotations[rotary],)))
        )
    core = core_steps(build, index, layer)
    return Branch(before, core, output_steps(build, layer.out_proj), layer.out_proj)


def _qk_norm(q_gain: Tensor, k_gain: Tensor, eps: float, *state: Tensor) -> State:
    residual, query, key, value = state
    return residual, normalize(q_gain, None, eps, query), normalize(k_gain, None, eps, key), value


def _rotary(
    rotation: tuple[Tensor, Tensor], residual: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> State:
    # As a view, the values would keep the unrotated queries and keys alive until the backward.
    return residual, rotate(query, *rotation), rotate(key, *rotation), value.contiguous()
