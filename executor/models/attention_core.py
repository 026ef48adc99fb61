"""The attention core: from [batch, heads, tokens, head_dim] queries, keys and values to its output.

Every step passes the residual stream along untouched.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeloom.executor.models.blocks import Build, row_steps
from pipeloom.executor.models.compiled_steps import Fusable, Operands
from pipeloom.executor.models.context import Context, State
from pipeloom.executor.models.context_parallel import (
    after_exchange,
    ring_steps,
    with_heads_exchanged,
)
from pipeloom.executor.models.positions import causal
from pipeloom.executor.models.seeds import Mask, drop
from pipeloom.executor.models.steps import Segment, Step, run_all
from pipeloom.executor.models.tiled.attention import Pattern, TiledAttention
from pipeloom.executor.parallel.tensor.linear import RowParallelLinear

_Store = Callable[[Tensor, Tensor], Sequence[Tensor]]  # See `Cache.store`.


def core_steps(build: Build, layer: int, owner: nn.Module) -> list[Step]:
    spec, context_peers = build.model.layer_specs[layer], build.context_peers
    in_ring = context_peers.size > 1 and not _exchanges_heads(build)
    parts = 1 if in_ring else context_peers.size  # Of a tensor-parallel peer's heads.
    count = spec.attention.heads // build.peers.size // parts
    first = (build.peers.rank * parts + context_peers.rank % parts) * count

    def mask(context: Context) -> Mask | None:
        if not (context.dropout and spec.attention.dropout):
            return None
        shape = (context.batch, count, context.tokens * context_peers.size, context.keys)
        site, device = f"{layer}.attention", context.positions.device
        return context.dropout.heads_mask(shape, first, in_ring, site, device)

    if in_ring:
        return ring_steps(build, spec, mask)
    steps = _local_steps(build, layer, owner, mask)
    return with_heads_exchanged(build, spec.attention, steps) if parts > 1 else steps


def output_steps(build: Build, projection: RowParallelLinear) -> list[Step]:
    """Return the steps that follow `core_steps`."""
    steps = row_steps("out_proj", projection)
    return after_exchange(steps) if _exchanges_heads(build) else steps


def _exchanges_heads(build: Build) -> bool:
    return build.context_peers.size > 1 and build.setup.cp_exchange == "all_to_all"


def _local_steps(
    build: Build, layer: int, owner: nn.Module, mask: Callable[[Context], Mask | None]
) -> list[Step]:
    """For a peer that holds its heads' whole sequence."""
    spec = build.model.layer_specs[layer]
    drops = spec.attention.dropout

    def visible(context: Context) -> Operands:
        return (context.visible(spec.window),)

    def store(context: Context) -> Operands:
        return (context.cache and partial(context.cache.store, layer),)

    def flash_operands(context: Context) -> Operands:
        if context.samples is not None:
            return Pattern(context.samples, spec.window), None, None
        return None, *store(context), *visible(context)

    dropout = Fusable(_dropout, lambda context: (mask(context),), _uncached)
    plain = [
        Step("attention_scores", Fusable(_scores, store, _uncached)),
        Step("softmax", Fusable(_softmax, visible, _uncached)),
        *([Step("attention_dropout", dropout)] if drops else []),
        Step("attention_values", Fusable(_values, fuses=_uncached)),
    ]
    if not build.setup.flash_attention:
        return plain
    fused = Fusable(_flash, flash_operands, lambda own: _uncached(own) and own.samples is None)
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
    pattern: Pattern | None, store: _Store | None, visible: Tensor | None, *state: Tensor
) -> State:
    residual, query, key, value = state
    if pattern is not None:
        return residual, TiledAttention(pattern, None, query, key, value).finish(query, key, value)
    if store is None:
        return residual, _attend(query, key, value, visible)
    key, value = store(key, value)
    return residual, attend_to_cache(query, key, value, visible)


def attend_to_cache(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    with _without_cudnn():
        return _attend(query, key, value, visible)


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
    if key.size(3) != value.size(3) and not query.is_cuda:
        # The CPU's kernel takes only one width, and torch would store the scores.
        return _attend_padded(query, key, value, visible)
    # Compiled for changing shapes, a comparison of sizes is a symbol, which the kernel refuses.
    is_causal = True if visible is None and query.size(2) > 1 else False  # noqa: SIM210
    has_groups = True if query.size(1) != key.size(1) else False  # noqa: SIM210
    mixed = functional.scaled_dot_product_attention(
        query, key, value, attn_mask=visible, is_causal=is_causal, enable_gqa=has_groups
    )
    return _join_heads(mixed)


def _attend_padded(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    width = max(key.size(3), value.size(3))
    scaled = query * (width / key.size(3)) ** 0.5 if width > key.size(3) else query
    padded = [functional.pad(each, (0, width - each.size(3))) for each in (scaled, key, value)]
    mixed = _attend(padded[0], padded[1], padded[2], visible)
    return torch.unflatten(mixed, 2, (-1, width))[..., : value.size(3)].flatten(2)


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
