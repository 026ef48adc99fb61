"""torch's attention kernels, called so that their results can be merged.

A forward also returns the log-sum-exp of each query's scores. Given that of all keys and the merged
output, a backward returns the gradients' terms for its own keys. The public
`scaled_dot_product_attention` allows neither. Tensors are [batch, heads, tokens, width].
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from pipeloom.executor.models.seeds import Mask, drop
from pipeloom.executor.models.tiled.tiles import Spans

aten = torch.ops.aten

WIDTH_MULTIPLE = 8
_WIDEST_FLASH = 256
_LSE_MULTIPLE = 32  # Of the memory-efficient kernel's queries.


class Call(NamedTuple):
    """The three tensors are equally wide."""

    query: Tensor
    key: Tensor
    value: Tensor
    causal: bool
    scale: float
    spans: Spans | None
    dropout: Mask | None


class Kernel(Protocol):
    takes_groups: bool  # Whether several query heads may share a key's.

    def forward(self, call: Call) -> Sequence[Tensor]:
        """Return the output, and the log-sum-exp as [batch, heads, queries]."""

    def backward(self, call: Call, output: Tensor, lse: Tensor, grad: Tensor) -> Sequence[Tensor]:
        """Return the gradients of the query, the key and the value."""


class _Cpu:
    takes_groups = True

    def forward(self, call: Call) -> Sequence[Tensor]:
        run = aten._scaled_dot_product_flash_attention_for_cpu
        return tuple(run(*call[:3], 0.0, call.causal, scale=call.scale))

    def backward(self, call: Call, output: Tensor, lse: Tensor, grad: Tensor) -> Sequence[Tensor]:
        run = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return tuple(run(grad, *call[:3], output, lse, 0.0, call.causal, scale=call.scale))


class Flash:
    """Only this one takes spans."""

    takes_groups = True

    def forward(self, call: Call) -> Sequence[Tensor]:
        if (spans := call.spans) is None:
            run = aten._scaled_dot_product_flash_attention
            return tuple(run(*call[:3], 0.0, call.causal, scale=call.scale)[:2])
        batch = len(call.query)
        output, lse, *_ = aten._flash_attention_forward(
            *map(_end_to_end, call[:3]),
            *_span_arguments(spans),
            False,
            scale=call.scale,
            **_window_arguments(spans),
        )
        return _by_row(output, batch), lse.unflatten(1, (batch, -1)).transpose(0, 1)

    def backward(self, call: Call, output: Tensor, lse: Tensor, grad: Tensor) -> Sequence[Tensor]:
        query, key = call[:2]
        # Without dropout, the generator's state is not read.
        state = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)
        if (spans := call.spans) is None:
            run = aten._scaled_dot_product_flash_attention_backward
            tensors = grad, *call[:3], output, lse.contiguous()
            sizes = None, None, query.size(2), key.size(2)
            return tuple(run(*tensors, *sizes, 0.0, call.causal, *state, scale=call.scale))
        grads = aten._flash_attention_backward(
            *map(_end_to_end, (grad, *call[:3], output)),
            lse.transpose(0, 1).flatten(1).contiguous(),
            *_span_arguments(spans),
            *state,
            scale=call.scale,
            **_window_arguments(spans),
        )
        return [_by_row(each, len(query)) for each in grads]


class _Efficient:
    takes_groups = False

    def forward(self, call: Call) -> Sequence[Tensor]:
        output, lse, *_ = aten._scaled_dot_product_efficient_attention(
            *map(_tokens_first, call[:3]), None, True, 0.0, call.causal, scale=call.scale
        )
        return output, lse[..., : output.size(2)]

    def backward(self, call: Call, output: Tensor, lse: Tensor, grad: Tensor) -> Sequence[Tensor]:
        unused_seed = torch.empty((), dtype=torch.long)
        grads = aten._scaled_dot_product_efficient_attention_backward(
            *map(_tokens_first, (grad, *call[:3])),
            None,
            _tokens_first(output),
            functional.pad(lse, (0, -lse.size(2) % _LSE_MULTIPLE), value=math.inf).contiguous(),
            unused_seed,
            unused_seed,
            0.0,
            [True, True, True, False],
            call.causal,
            scale=call.scale,
        )
        return tuple(grads[:3])


class _Plain:
    """Makes a tile's scores whole. It takes dropout's masks, which a fused kernel draws itself."""

    takes_groups = False

    def forward(self, call: Call) -> Sequence[Tensor]:
        scores = self._scores(call)
        weights = drop(scores.softmax(-1), call.dropout).to(call.value.dtype)
        return weights @ call.value, scores.logsumexp(-1)

    def backward(self, call: Call, output: Tensor, lse: Tensor, grad: Tensor) -> Sequence[Tensor]:
        weights = self._scores(call).sub_(lse.unsqueeze(-1)).exp_()
        mean = (grad.to(lse.dtype) * output).sum(-1, keepdim=True)
        of_weights = drop(grad @ call.value.mT, call.dropout)
        of_scores = (of_weights - mean).mul_(weights).mul_(call.scale).to(grad.dtype)
        of_value = drop(weights, call.dropout).to(grad.dtype).mT @ grad
        return of_scores @ call.key, of_scores.mT @ call.query, of_value

    def _scores(self, call: Call) -> Tensor:
        scores = ((call.query * call.scale) @ call.key.mT).to(sum_dtype(call.query))
        if call.causal:
            scores += scores.new_full(scores.shape[2:], -math.inf).triu_(1)
        return scores


def choose_kernel(query: Tensor, width: int, drops: bool) -> Kernel:
    if drops or (query.is_cuda and query.dtype == torch.float64):
        return _Plain()
    if not query.is_cuda:
        return _Cpu()
    takes_flash = (
        query.itemsize == 2
        and width <= _WIDEST_FLASH
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_properties(query.device).major >= 8
    )
    return Flash() if takes_flash else _Efficient()


def sum_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _end_to_end(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(0, 1)


def _by_row(tokens: Tensor, batch: int) -> Tensor:
    return torch.unflatten(tokens, 0, (batch, -1)).transpose(1, 2)


def _tokens_first(heads: Tensor) -> Tensor:
    """The memory-efficient kernel assumes this layout of some of its tensors."""
    return heads.transpose(1, 2).contiguous().transpose(1, 2)


def _span_arguments(spans: Spans) -> tuple[object, ...]:
    """The queries' and the keys' spans, the rate of dropout, and that they are causal."""
    return spans.bounds, spans.bounds, spans.longest, spans.longest, 0.0, True


def _window_arguments(spans: Spans) -> dict[str, int]:
    if spans.window is None:
        return {}
    return {"window_size_left": spans.window - 1, "window_size_right": 0}
