"""What is handed to CUDA's flash kernels, which a CPU stands in for by their documented shapes."""

from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from pipeloom.executor.models.tiled import kernels, merging
from tests.executor.models.families import LATENT, LOADED, plan_for
from tests.executor.models.layouts import check_against_one_process
from tests.ranks import run_on_ranks

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def _bias(bounds, left):
    total = int(bounds[-1])
    seen = torch.block_diag(*(torch.ones(b - a, b - a) for a, b in pairwise(bounds.tolist())))
    return seen.tril().triu(-(total if left is None else left)).log()


def _as_one_row(*tensors):
    """From [tokens, heads, width]."""
    return [each.transpose(0, 1)[None] for each in tensors]


def _varlen(query, key, value, bounds, *_, scale, window_size_left=None, window_size_right=None):
    bias = _bias(bounds, window_size_left)
    output, lse = _forward(*_as_one_row(query, key, value), attn_mask=bias, scale=scale)
    return output[0].transpose(0, 1), lse[0]


def _varlen_backward(*given, scale, window_size_left=None, window_size_right=None):
    lse, bias = given[5][None], _bias(given[6], window_size_left)
    grads = _backward(*_as_one_row(*given[:5]), lse, 0.0, False, attn_mask=bias, scale=scale)
    return [grad[0].transpose(0, 1) for grad in grads]


def with_flash(cases):
    aten = SimpleNamespace(
        _flash_attention_forward=_varlen,
        _flash_attention_backward=_varlen_backward,
        _scaled_dot_product_flash_attention=_forward,
        _scaled_dot_product_flash_attention_backward=lambda *given, scale: _backward(
            *given[:6], *given[10:12], scale=scale
        ),
    )
    flash = mock.patch.object(merging, "choose_kernel", lambda *_: kernels.Flash())
    with flash, mock.patch.object(kernels, "aten", aten):
        check_against_one_process(cases)


def _cases(**keys):
    layouts = [{"cp": 2}, {"cp": 2, "cp_exchange": "all_to_all"}, {"pp": 2}]
    models = [LOADED | {"sliding_window": 5}, LATENT]
    return [
        (plan_for(model, seq_len=16, micro_batches=2, **layout, **keys), True)
        for model in models
        for layout in layouts
    ]


def test_gradients_equal_one_process():
    run_on_ranks(2, with_flash, _cases())


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-3), ("fp16", 2e-2)])
def test_gradients_equal_one_process_on_cuda(dtype, tolerance):
    cases = _cases(dtype=dtype, device="h100")
    run_on_ranks(2, check_against_one_process, cases, "cuda", tolerance, backend="nccl")
