"""Random numbers that are addressed by name, so that no layout or order of work changes them."""

import hashlib
import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeloom.executor.parallel.context.peers import ContextPeers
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
        to_latent = name.endswith(("q_down_proj.weight", "kv_down_proj.weight"))
        if name.endswith(("out_proj.weight", "down_proj.weight")) and not to_latent:
            std /= math.sqrt(2 * model.layers)
        sharding = sharding_of(parameter)
        if ".expert_" in name:
            _seed_experts(parameter, model, std, seed, name)
            continue
        shape = sharding.whole_shape if sharding else parameter.shape
        whole = torch.empty(shape, device="cpu", dtype=torch.float32)
        load_whole(parameter, whole.normal_(std=std, generator=_generator("cpu", seed, name)))


@torch.no_grad()
def _seed_experts(parameter: Tensor, model: Model, std: float, *address: object) -> None:
    """Draw one expert at a time, since no rank need have room for all of them."""
    sharding = sharding_of(parameter)
    rows = (sharding.whole_shape[0] if sharding else len(parameter)) // (model.experts or 1)

    @lru_cache(maxsize=1)
    def drawn(expert: int) -> Tensor:
        whole = torch.empty(rows, parameter.size(1), device="cpu", dtype=torch.float32)
        return whole.normal_(std=std, generator=_generator("cpu", *address, expert))

    for start, local_start, length in sharding.blocks if sharding else [(0, 0, len(parameter))]:
        for done in range(0, length, rows):
            (expert, first), count = divmod(start + done, rows), min(rows, length)
            parameter.narrow(0, local_start + done, count).copy_(drawn(expert)[first:][:count])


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
    context_peers: ContextPeers

    def on_hidden(self, hidden: Tensor, site: str) -> Tensor:
        """Drop from [batch, sequence, hidden], which may be a sequence shard."""
        batch, tokens, width = hidden.shape
        shape = (batch, self.peers.whole_length(tokens), width)
        return drop(hidden, self.hidden_mask(shape, site, hidden.device))

    def hidden_mask(self, shape: tuple[int, ...], site: str, device: torch.device) -> Mask:
        """Return this peer's part of the mask. `shape` is [batch, `Context.tokens`, hidden]."""
        batch, tokens, width = shape
        whole = (batch, tokens * self.context_peers.size, width)
        kept = torch.empty(whole, dtype=torch.bool, device=device)
        for row in range(batch):
            self._draw(kept[row], row, site)
        own = self.peers.own_tokens(self.context_peers.own_tokens(kept))
        return Mask(own.clone(), 1 / (1 - self.rate))

    def heads_mask(
        self, shape: tuple[int, ...], first: int, in_ring: bool, site: str, device: torch.device
    ) -> Mask:
        """Return the mask for [batch, heads from `first` on, queries, keys].

        In a ring, it has only this peer's queries.
        """
        batch, heads, queries, keys = shape
        own = self.context_peers.share(queries) if in_ring else queries
        kept = torch.empty(batch, heads, own, keys, dtype=torch.bool, device=device)
        for row, head in product(range(batch), range(heads)):
            drawn = kept.new_empty(queries, keys) if in_ring else kept[row, head]
            self._draw(drawn, row, f"{site}.{first + head}")
            if in_ring:
                kept[row, head] = self.context_peers.own_tokens(drawn, dim=0)
        return Mask(kept, 1 / (1 - self.rate))

    def _draw(self, kept: Tensor, row: int, site: str) -> None:
        generator = _generator(kept.device, self.seed, self.first_sequence + row, site)
        kept.bernoulli_(1 - self.rate, generator=generator)
