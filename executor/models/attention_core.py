"""The attention core: from [batch, heads, tokens, head_dim] queries, keys and values to its output.

Every step passes the residual stream along untouched.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeloom.executor.models.blocks import Build
from pipeloom.executor.models.compiled_steps import Fusable, Operands
from pipeloom.executor.models.context import Context, State
from pipeloom.executor.models.positions import causal
from pipeloom.executor.models.seeds import Mask, drop
from pipeloom.executor.models.steps import Segment, Step, run_all

_Store = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # See `Cache.store`.


def core_steps(build: Build, layer: int, owner: nn.Module) -> list[Step]:
    spec = build.model.layer_specs[layer]
    heads, drops = spec.attention.heads // build.peers.size, spec.attention.dropout

    def visible(context: Context) -> Operands:
        return (context.visible[spec.window],)

    def store(context: Context) -> Operands:
        return (context.cache and partial(context.cache.store, layer),)

    def mask(context: Context) -> Operands:
        shape = (context.batch, heads, context.tokens, context.keys)
        dropout, device = context.dropout, context.positions.device
        return (dropout and dropout.heads_mask(shape, f"{layer}.attention", device),)

    plain = [
        Step("attention_scores", Fusable(_scores, store, _uncached)),
        Step("softmax", Fusable(_softmax, visible, _uncached)),
        *([Step("attention_dropout", Fusable(_dropout, mask, _uncached))] if drops else []),
        Step("attention_values", Fusable(_values, fuses=_uncached)),
    ]
    if not build.setup.flash_attention:
        return plain
    fused = Fusable(_flash, lambda context: (*store(context), *visible(context)), _uncached)
    if not (drops and build.model.dropout):
        return [Step("attention", fused)]
    with_dropout, without = Segment(plain, owner), Segment([Step("attention", fused)])

    def attention(context: Context, *state: Tensor) -> State:
        # A fused kernel draws its own masks, which would change with the layout.
        return run_all([with_dropout if context.dropout else without], context, state)

    return [Step("attention", attention)]


def _uncached(context: Context) -> bool:
    """With a cache, every token brings a new shape."""
    return context.cache is None


def _flash(
    store: _Store | None,
    visible: Tensor | None,
    residual: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> State:
    if store is None:
        return residual, _attend(query, key, value, visible)
    with _without_cudnn():
        return residual, _attend(query, *store(key, value), visible)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN builds a plan for each new shape. `sdpa_kernel` would reset the other kernels too."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    group = query.size(1) // key.size(1)
    if group > 1 and query.is_cuda and (visible is not None or query.itemsize > 2):
        # The CUDA kernel that takes a mask or fp32 knows no groups; torch would store the scores.
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    # Compiled for changing shapes, a comparison of sizes is a symbol, which the kernel refuses.
    is_causal = True if visible is None and query.size(2) > 1 else False  # noqa: SIM210
    has_groups = True if query.size(1) != key.size(1) else False  # noqa: SIM210
    mixed = functional.scaled_dot_product_attention(
        query, key, value, attn_mask=visible, is_causal=is_causal, enable_gqa=has_groups
    )
    return _join_heads(mixed)


def _scores(
    store: _Store | None, residual: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> State:
    if store is not None:
        key, value = store(key, value)
    # Scaled first, so that the product stays within fp16.
    return residual, _by_group(query * query.size(-1) ** -0.5, key.mT), value


def _softmax(visible: Tensor | None, residual: Tensor, scores: Tensor, value: Tensor) -> State:
    if visible is None:
        visible = causal(scores.size(2), scores.size(3), scores.device)
    # Added, not filled in, so that the backward keeps no mask.
    bias = scores.new_full(visible.shape, -math.inf).masked_fill_(visible, 0)
    return residual, (scores + bias).softmax(-1), value


def _dropout(mask: Mask | None, residual: Tensor, weights: Tensor, value: Tensor) -> State:
    return residual, drop(weights, mask), value


def _values(residual: Tensor, weights: Tensor, value: Tensor) -> State:
    return residual, _join_heads(_by_group(weights, value))


def _by_group(per_head: Tensor, per_group: Tensor) -> Tensor:
    """Multiply each query head by its group's matrix, without repeating that matrix."""
    batch, heads, tokens, width = per_head.shape
    grouped = per_head.reshape(batch, per_group.size(1), -1, width)
    return torch.matmul(grouped, per_group).view(batch, heads, tokens, -1)


def _join_heads(mixed: Tensor) -> Tensor:
    return mixed.transpose(1, 2).flatten(2)
