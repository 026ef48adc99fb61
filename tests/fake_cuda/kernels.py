"""The fused kernels that a CUDA build picks, and a CPU build would replace by many small ops.

They save far less for the backward, so a count of memory depends on them.
"""

import torch
from torch.nn.attention import SDPBackend

aten = torch.ops.aten

_HALVES = (torch.float16, torch.bfloat16)
_library = torch.library.Library("aten", "IMPL")


def _attention_backend(query, key, value, mask, causal):
    """Follows `can_use_flash_attention` and `can_use_mem_efficient_attention`, on an H100."""
    if query.ndim != 4 or query.stride(-1) != 1 or key.stride(-1) != 1:
        return SDPBackend.MATH
    square = query.size(2) == key.size(2)
    flash = query.dtype in _HALVES and query.size(-1) <= 256 and (square or not causal)
    flash = flash and query.size(-1) == value.size(-1)
    if flash and mask is None and torch.backends.cuda.flash_sdp_enabled():
        return SDPBackend.FLASH_ATTENTION
    aligned = query.size(-1) * query.itemsize % 16 == 0 and query.dtype != torch.float64
    if aligned and query.size(1) == key.size(1) and torch.backends.cuda.mem_efficient_sdp_enabled():
        return SDPBackend.EFFICIENT_ATTENTION
    return SDPBackend.MATH


def _attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    backend = _attention_backend(query, key, value, attn_mask, is_causal)
    if backend == SDPBackend.FLASH_ATTENTION:
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -torch.inf)
    if backend == SDPBackend.MATH:
        return aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:3], key.size(2))
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, trains, dropout_p, is_causal, scale=scale
    )[0]


def _never_called(*args):
    raise NotImplementedError


def install():
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("scaled_dot_product_attention", _attention, key)
    # Once the op has a CUDA kernel, autograd no longer breaks it up. A fake tensor never calls it.
    _library.impl("_fused_rms_norm", _never_called, "CUDA")
