"""The attention core: from [batch, heads, tokens, head_dim] queries, keys and values to its output.

Every step passes the residual stream along untouched.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeloom.executor.models.positions import causal
from pipeloom.executor.models.steps import Context, State, Step, as_one_step
from pipeloom.simulator.models.spec import Model


def attention_steps(model: Model, layer: int, flash: bool, owner: nn.Module) -> list[Step]:
    drops = not model.gated_mlp
    plain = [
        Step("attention_scores", partial(_scores, layer)),
        Step("softmax", _softmax),
        *([Step("attention_dropout", partial(_dropout, layer))] if drops else []),
        Step("attention_values", _values),
    ]
    if not flash:
        return plain
    with_dropout = as_one_step("attention", plain, owner)

    def attention(context: Context, *state: Tensor) -> State:
        # A fused kernel draws its own masks, which would change with the layout.
        if drops and context.dropout:
            return with_dropout.run(context, *state)
        return _fused(layer, context, *state)

    return [Step("attention", attention)]


def _fused(
    layer: int, context: Context, residual: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> State:
    if context.cache is not None:
        key, value = context.cache.store(layer, key, value)
    group = query.size(1) // key.size(1)
    if group > 1 and query.is_cuda and (context.visible is not None or query.itemsize > 2):
        # The CUDA kernel that takes a mask or fp32 knows no groups; torch would store the scores.
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    mixed = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=context.visible,
        is_causal=context.visible is None and query.size(2) > 1,
        enable_gqa=query.size(1) != key.size(1),
    )
    return residual, _join_heads(mixed)


def _scores(
    layer: int, context: Context, residual: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> State:
    if context.cache is not None:
        key, value = context.cache.store(layer, key, value)
    # Scaled first, so that the product stays within fp16.
    return residual, _by_group(query * query.size(-1) ** -0.5, key.mT), value


def _softmax(context: Context, residual: Tensor, scores: Tensor, value: Tensor) -> State:
    visible = context.visible
    if visible is None:
        visible = causal(scores.size(2), scores.size(3), scores.device)
    # Added, not filled in, so that the backward keeps no mask.
    bias = scores.new_full(visible.shape, -math.inf).masked_fill_(visible, 0)
    return residual, (scores + bias).softmax(-1), value


def _dropout(
    layer: int, context: Context, residual: Tensor, weights: Tensor, value: Tensor
) -> State:
    if context.dropout:
        weights = context.dropout.on_heads(weights, f"{layer}.attention")
    return residual, weights, value


def _values(context: Context, residual: Tensor, weights: Tensor, value: Tensor) -> State:
    return residual, _join_heads(_by_group(weights, value))


def _by_group(per_head: Tensor, per_group: Tensor) -> Tensor:
    """Multiply each query head by its group's matrix, without repeating that matrix."""
    batch, heads, tokens, width = per_head.shape
    grouped = per_head.reshape(batch, per_group.size(1), -1, width)
    return torch.matmul(grouped, per_group).view(batch, heads, tokens, -1)


def _join_heads(mixed: Tensor) -> Tensor:
    return mixed.transpose(1, 2).flatten(2)
