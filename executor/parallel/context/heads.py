"""Peers trade their tokens of all heads for all tokens of their own heads, and back.

This is DeepSpeed Ulysses (Jacobs et al., 2023). What is sent is [cp, tokens, batch, features].
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeloom.executor.parallel.context.peers import ContextPeers


def sort_heads(parts: Sequence[Tensor], peers: ContextPeers) -> Tensor:
    """Join tensors of [batch, heads, own tokens, width], by the peer that takes each head."""
    by_peer = (part.unflatten(1, (peers.size, -1)).permute(1, 3, 0, 2, 4) for part in parts)
    return torch.cat([part.flatten(3) for part in by_peer], -1)


def own_heads(
    received: Tensor, shapes: Sequence[tuple[int, int]], peers: ContextPeers
) -> list[Tensor]:
    """Return the tensors as [batch, own heads, tokens, width], given their (own heads, width)."""
    pieces = dict(zip(_pieces_by_peer(peers), received.flatten(0, 1).chunk(2 * peers.size)))
    whole = torch.cat([pieces[piece] for piece in sorted(pieces)])
    parts = whole.split([heads * width for heads, width in shapes], -1)
    return [part.unflatten(-1, shape).permute(1, 2, 0, 3) for part, shape in zip(parts, shapes)]


def sort_tokens(output: Tensor, peers: ContextPeers) -> Tensor:
    """Sort [batch, tokens, own features] by the peer that holds each token."""
    pieces = output.transpose(0, 1).chunk(2 * peers.size)
    by_peer = torch.cat([pieces[piece] for piece in _pieces_by_peer(peers)])
    return torch.unflatten(by_peer, 0, (peers.size, -1))


def own_outputs(received: Tensor) -> Tensor:
    """Return [batch, own tokens, features]."""
    return received.permute(2, 1, 0, 3).flatten(2)


def _pieces_by_peer(peers: ContextPeers) -> list[int]:
    return [piece for rank in range(peers.size) for piece in peers.pieces_of(rank)]
