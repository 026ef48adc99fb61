"""Random numbers that are addressed by name, so that no layout or order of work changes them."""

import hashlib
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeloom.executor.parallel.tensor.peers import Peers
from pipeloom.executor.parallel.tensor.sharding import load_whole, sharding_of
from pipeloom.simulator.spec.models.model import Model

_INITIAL_STD = 0.02  # GPT-2's, which also scales down the projections onto the residual stream.


def seed_at(*address: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(address).encode(), digest_size=7).digest())


def _generator(device: torch.device | str, *address: object) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed_at(*address))


def seed_weights(stage: nn.Module, model: Model, seed: int) -> None:
    """Draw each matrix whole, on the CPU, and keep this peer's share. Gains are 1 and biases 0."""
    for name, parameter in stage.named_parameters():
        if parameter.ndim == 1:
            nn.init.constant_(parameter, name.endswith("weight"))
            continue
        std = _INITIAL_STD
        if name.endswith(("out_proj.weight", "down_proj.weight")):
            std /= math.sqrt(2 * model.layers)
        sharding = sharding_of(parameter)
        shape = sharding.whole_shape if sharding else parameter.shape
        whole = torch.empty(shape, device="cpu", dtype=torch.float32)
        load_whole(parameter, whole.normal_(std=std, generator=_generator("cpu", seed, name)))


class Mask(NamedTuple):
    kept: Tensor
    scale: float  # Of what is kept.


def drop(values: Tensor, mask: Mask | None) -> Tensor:
    return values if mask is None else (values * mask.kept).mul_(mask.scale)


class Dropout(NamedTuple):
    """One micro-batch's dropout. A mask depends on the seed, the sequence and the `site` alone."""

    rate: float
    seed: int
    first_sequence: int
    peers: Peers

    def on_hidden(self, hidden: Tensor, site: str) -> Tensor:
        """Drop from [batch, sequence, hidden], which may be a sequence shard."""
        batch, tokens, width = hidden.shape
        shape = (batch, self.peers.whole_length(tokens), width)
        return drop(hidden, self.hidden_mask(shape, site, hidden.device))

    def hidden_mask(self, shape: tuple[int, ...], site: str, device: torch.device) -> Mask:
        """Return this peer's tokens of the mask for a whole [batch, sequence, hidden]."""
        kept = torch.empty(shape, dtype=torch.bool, device=device)
        for row in range(shape[0]):
            self._draw(kept[row], row, site)
        return Mask(self.peers.own_tokens(kept).clone(), 1 / (1 - self.rate))

    def heads_mask(self, shape: tuple[int, ...], site: str, device: torch.device) -> Mask:
        """Return the mask for this peer's [batch, heads, queries, keys]."""
        batch, heads = shape[:2]
        kept = torch.empty(shape, dtype=torch.bool, device=device)
        for row in range(batch):
            for head in range(heads):
                self._draw(kept[row, head], row, f"{site}.{self.peers.rank * heads + head}")
        return Mask(kept, 1 / (1 - self.rate))

    def _draw(self, kept: Tensor, row: int, site: str) -> None:
        generator = _generator(kept.device, self.seed, self.first_sequence + row, site)
        kept.bernoulli_(1 - self.rate, generator=generator)
