"""The steps of DeepSeek's multi-head latent attention (DeepSeek-AI, 2024).

Every tensor-parallel peer makes the latents of the tokens that it holds, and projects them up to
its own heads. Here `latents` are the normed key/value latent and, after it, the key's rotary part,
which all heads share.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from pipeloom.executor.models.attention_core import attend_to_cache, core_steps, output_steps
from pipeloom.executor.models.blocks import Branch, Build, column_steps, normalize
from pipeloom.executor.models.compiled_steps import Fusable, Operands
from pipeloom.executor.models.context import Context, State
from pipeloom.executor.models.positions import rotate
from pipeloom.executor.models.steps import Step, with_inputs
from pipeloom.executor.parallel.tensor.latent import up_product
from pipeloom.executor.parallel.tensor.linear import column_product
from pipeloom.simulator.spec.models.layers import LatentAttention
from pipeloom.simulator.spec.models.yarn import Yarn

Rotation = tuple[Tensor, Tensor]


class _Sizes(NamedTuple):
    """What the steps need of a spec, as plain values that a compiled step can take."""

    nope: int
    rope: int
    value: int
    interleaved: bool
    query_scale: float  # YaRN's, beside the usual scale of the scores.

    @classmethod
    def of(cls, spec: LatentAttention) -> Self:
        rotary = spec.rotary
        scale = rotary.scaling.score_scale if isinstance(rotary.scaling, Yarn) else 1.0
        return cls(
            spec.head_dim - rotary.dim, rotary.dim, spec.value_dim, rotary.interleaved, scale
        )


def latent_branch(spec: LatentAttention, layer: Any, build: Build, index: int) -> Branch:
    def norm(name: str, function: Callable[..., State]) -> Step:
        return Step(name, Fusable(function, lambda _: layer.get_submodule(name).operands))

    def kv_down(_: Context, residual: Tensor, normed: Tensor, query: Tensor) -> State:
        return residual, query, column_product(layer.kv_down_proj, normed, None)

    def rotary_operands(context: Context) -> Operands:
        return _Sizes.of(spec), context.rotations[spec.rotary]

    query_up: list[Step] = []
    if spec.q_latent:
        query = [*column_steps("q_down_proj", layer.q_down_proj), norm("q_latent_norm", _norm)]
        query_up = with_inputs(_swapped, column_steps("q_up_proj", layer.q_up_proj))
    else:
        query = column_steps("q_proj", layer.q_proj)
    before = [
        *with_inputs(lambda residual, normed: (residual, normed, normed), query),
        Step("kv_down_proj", kv_down),
        norm("kv_latent_norm", _norm_latent),
    ]
    key_up = [
        *column_steps("kv_up_proj", layer.kv_up_proj, tuple, up_product),
        Step("rotary", Fusable(_heads, rotary_operands)),
    ]
    cached = [Step("attention", partial(_attend_cached, spec, layer, build, index))]
    if query_up:
        key_up, cached = (query_up + with_inputs(_swapped, steps) for steps in (key_up, cached))
    core, after = core_steps(build, index, layer), output_steps(build, layer.out_proj)
    return Branch(before, core, after, layer.out_proj, from_latents=key_up, cached=cached)


def _swapped(residual: Tensor, first: Tensor, second: Tensor) -> State:
    """A projection works on the last tensor."""
    return residual, second, first


def _norm(gain: Tensor, bias: None, eps: float, *state: Tensor) -> State:
    return *state[:-1], normalize(gain, bias, eps, state[-1])


def _norm_latent(gain: Tensor, bias: None, eps: float, *state: Tensor) -> State:
    latent, shared = state[-1].split([len(gain), state[-1].size(-1) - len(gain)], -1)
    return *state[:-1], torch.cat((normalize(gain, bias, eps, latent), shared), -1)


def _heads(
    sizes: _Sizes, rotation: Rotation, residual: Tensor, query: Tensor, up: Tensor, shared: Tensor
) -> State:
    key, value = _keys_and_values(sizes, up, _rotated(sizes, rotation, shared.unsqueeze(2)))
    return residual, _queries(sizes, rotation, query), key, value


def _rotated(sizes: _Sizes, rotation: Rotation, heads: Tensor) -> Tensor:
    """Turn [batch, tokens, heads, width]. Scores do not change if both sides are reordered."""
    if sizes.interleaved:
        heads = heads.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
    return rotate(heads.transpose(1, 2), *rotation).transpose(1, 2)


def _queries(sizes: _Sizes, rotation: Rotation, query: Tensor) -> Tensor:
    fixed, turning = query.unflatten(-1, (-1, sizes.nope + sizes.rope)).split(sizes[:2], -1)
    joined = torch.cat((fixed, _rotated(sizes, rotation, turning)), -1)
    return (joined if sizes.query_scale == 1 else joined * sizes.query_scale).transpose(1, 2)


def _keys_and_values(sizes: _Sizes, up: Tensor, shared: Tensor) -> State:
    widths = sizes.nope, sizes.value
    fixed, value = up.unflatten(-1, (-1, sum(widths))).split(widths, -1)
    key = torch.cat((fixed, shared.expand(-1, -1, fixed.size(2), -1)), -1)
    # As a view, the values would keep all of `up` alive until the backward.
    return key.transpose(1, 2), value.contiguous().transpose(1, 2)


def _attend_cached(
    spec: LatentAttention, layer: Any, build: Build, index: int, context: Context, *state: Tensor
) -> State:
    """The cache holds only the latents. After the prompt, no key or value is made from them."""
    assert context.cache is not None
    residual, query, latents = state
    if context.peers.sequence_parallel:
        latents = context.peers.start_gather(latents).wait()
    sizes, rotation = _Sizes.of(spec), context.rotations[spec.rotary]
    latent, shared = latents.unsqueeze(2).split([spec.kv_latent, sizes.rope], -1)
    shared, query = _rotated(sizes, rotation, shared), _queries(sizes, rotation, query)
    (stored,) = context.cache.store(index, torch.cat((latent, shared), -1).transpose(1, 2))
    visible, weight = (
        context.visible(build.model.layer_specs[index].window),
        layer.kv_up_proj.weight,
    )
    if context.keys > context.tokens:
        return residual, _attend_to_latents(sizes, weight, query, stored.squeeze(1), visible)
    key, value = _keys_and_values(sizes, functional.linear(latent.squeeze(2), weight), shared)
    return residual, attend_to_cache(query, key, value, visible)


def _attend_to_latents(
    sizes: _Sizes, weight: Tensor, query: Tensor, latents: Tensor, visible: Tensor | None
) -> Tensor:
    """The keys' projection is applied to the queries instead, and the values' to the output."""
    batch, heads, tokens, width = query.shape
    to_key, to_value = weight.unflatten(0, (heads, -1)).split([sizes.nope, sizes.value], 1)
    fixed, turning = (query * width**-0.5).split(sizes[:2], -1)
    query = torch.cat((torch.einsum("bhtn,hnl->bhtl", fixed, to_key), turning), -1)
    scores = (query.flatten(1, 2) @ latents.mT).view(batch, heads, tokens, -1)
    if visible is not None:
        scores.masked_fill_(~visible, -math.inf)
    mixed = scores.softmax(-1).flatten(1, 2) @ latents[..., : weight.size(1)]
    mixed = mixed.view(batch, heads, tokens, -1)
    return torch.einsum("bhtl,hvl->bthv", mixed, to_value).flatten(2)
