"""Position ids, rotary embeddings and attention masks."""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from pipeloom.executor.models.tiled.tiles import restarts
from pipeloom.simulator.spec.models.layers import Rotary
from pipeloom.simulator.spec.models.yarn import Yarn


def places(mask: Tensor | None, keys: int, device: torch.device) -> Tensor:
    """Number the tokens so far, [batch or 1, keys]. Padding takes up no place."""
    if mask is None:
        return torch.arange(keys, device=device).unsqueeze(0)
    return (mask.cumsum(1) - 1).clamp_(min=0)


def causal(tokens: int, keys: int, device: torch.device) -> Tensor:
    """Return the causal mask of the last `tokens` queries."""
    return torch.ones(tokens, keys, dtype=torch.bool, device=device).tril_(keys - tokens)


def visible_keys(
    place: Tensor, tokens: int, mask: Tensor | None, window: int | None
) -> Tensor | None:
    """Return [batch or 1, 1, tokens, keys], or None where the attention kernels need no mask."""
    keys = place.size(1)
    slides = window is not None and keys > window
    if mask is None and not slides and tokens in (1, keys):
        return None
    earlier = causal(tokens, keys, place.device)
    visible = earlier.unsqueeze(0)
    if window is not None and slides:
        visible = visible & (place[:, -tokens:, None] < place[:, None, :] + window)
    if mask is not None:
        # Padding sees itself, since a softmax over nothing is NaN.
        visible = (visible & mask[:, None, :]) | earlier.triu(keys - tokens)
    return visible.unsqueeze(1)


def visible_in_samples(positions: Tensor, window: int | None) -> Tensor:
    """Like `visible_keys`, for packed sequences."""
    tokens = positions.size(1)
    index = torch.arange(tokens, device=positions.device)
    sample = functional.pad(restarts(positions).cumsum(1), (1, 0))
    visible = (sample[:, :, None] == sample[:, None, :]) & causal(tokens, tokens, index.device)
    return (visible if window is None else visible & (index[:, None] < index + window)).unsqueeze(1)


def rotation(rotary: Rotary, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the cosines and signed sines for `rotate`, each [batch or 1, 1, tokens, head_dim]."""
    angles = positions[:, None, :, None].float() * _frequencies(rotary, positions.device)
    cos, sin = angles.cos(), angles.sin()
    if isinstance(yarn := rotary.scaling, Yarn):
        cos, sin = cos * yarn.rotary_scale, sin * yarn.rotary_scale
    cos, sin = cos.to(dtype), sin.to(dtype)
    return torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of features i and i + head_dim / 2, the pairing of Hugging Face's weights."""
    return torch.addcmul(heads * cos, heads.roll(heads.size(-1) // 2, -1), sin)


@lru_cache(maxsize=8)
def _frequencies(rotary: Rotary, device: torch.device) -> Tensor:
    """Radians per position. Not a buffer, which casting the model would round to 16 bits."""
    exponents = torch.arange(0, rotary.dim, 2, dtype=torch.float32) / rotary.dim
    frequencies: Tensor = 1 / rotary.theta**exponents
    if isinstance(scaling := rotary.scaling, Yarn):
        slowed = _slowed_by_yarn(rotary, scaling)
        frequencies = torch.lerp(frequencies, frequencies / scaling.factor, slowed)
    elif scaling:
        # Features that turn often within the original context keep their speed, those that turn
        # rarely are slowed by the factor, and the ones between are blended.
        turns = scaling.original_context * frequencies / (2 * math.pi)
        band = max(scaling.high_freq_factor - scaling.low_freq_factor, 1e-9)
        kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept)
    return frequencies.to(device)


def _slowed_by_yarn(rotary: Rotary, yarn: Yarn) -> Tensor:
    """Like Llama 3's blend, but linear in a pair's index and not in its turns."""

    def pair_that_turns(times: float) -> float:
        return (
            math.log(yarn.original_context / (2 * math.pi * times), rotary.theta) * rotary.dim / 2
        )

    first, last = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary.dim - 1)
    return ((torch.arange(rotary.dim // 2) - first) / (last - first or 1e-3)).clamp(0, 1).float()
