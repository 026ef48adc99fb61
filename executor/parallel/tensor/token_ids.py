"""Token ids, against a vocabulary of which each tensor-parallel peer holds an equal run."""

import torch
from torch import Tensor

from pipeloom.executor.parallel.tensor.peers import Peers
from pipeloom.simulator.base.errors import InputError


def check_range(tokens: Tensor, vocab: int, what: str) -> None:
    """A token that no peer holds would pass for another peer's."""
    valid = ((tokens >= 0) & (tokens < vocab)).all()
    problem = f"a {what} is outside the model's range, 0 to {vocab - 1}."
    if not tokens.is_cpu:
        torch._assert_async(valid, problem)  # Reading `valid` would make the host wait.
    elif not valid:
        raise InputError(problem)


def local_indices(tokens: Tensor, share: int, peers: Peers) -> tuple[Tensor, Tensor]:
    """Return the tokens as indices into this peer's share, and which of them are not in it."""
    indices = tokens - peers.rank * share
    foreign = (indices < 0) | (indices >= share)
    return indices.masked_fill_(foreign, 0), foreign
