"""An embedding and a loss over a vocabulary that is split over tensor-parallel peers.

The vocabulary is padded to a multiple of the peers. No token selects the padding and the loss
leaves it out, so its rows stay zero.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from pipeloom.executor.parallel.boundaries import summed
from pipeloom.executor.parallel.function import Function
from pipeloom.executor.parallel.linear import Device, ShardedLayer, as_peers
from pipeloom.executor.parallel.peers import Group, Peers
from pipeloom.executor.parallel.sharding import Sharding, load_whole
from pipeloom.executor.weight_grads import grad_dtype
from pipeloom.simulator.errors import InputError

IGNORED = -100  # A target that the loss does not count, as in torch.


class VocabParallelEmbedding(ShardedLayer):
    """Each peer holds a run of the vocabulary. The output is whole, or a sequence shard."""

    def __init__(
        self,
        vocab: int,
        hidden: int,
        mesh: Group | Peers | None,
        *,
        sequence_parallel: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        peers = as_peers(mesh, sequence_parallel)
        sharding = Sharding((vocab, hidden), 0, (vocab,), peers.rank, peers.size)
        super().__init__(peers, sharding, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw as `nn.Embedding` does. Peers with the same seed hold one table between them."""
        if not self.weight.is_meta:
            load_whole(self.weight, self.weight.new_empty(self.sharding.whole_shape).normal_())

    def forward(self, tokens: Tensor) -> Tensor:
        return summed(self.look_up(tokens), self.peers)

    def look_up(self, tokens: Tensor, what: str = "token") -> Tensor:
        """Return the rows of this peer's tokens, and zeros for the others."""
        _check_range(tokens, self.sharding.whole_shape[0], what)
        rows: Tensor = _LookUp.apply(self.weight, tokens, self)
        return rows


def vocab_parallel_cross_entropy(
    logits: Tensor, targets: Tensor, mesh: Group | Peers | None, vocab: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the fp32 sum of the targets' losses and their count, on every peer.

    `logits` is this peer's [..., vocab / tp]. Give `vocab` if that is padded. Targets of -100 are
    not counted. The peers exchange three numbers per token.
    """
    peers = as_peers(mesh)
    if logits.shape[:-1] != targets.shape:
        raise InputError(
            f"targets of shape {list(targets.shape)} do not fit logits of shape "
            f"{list(logits.shape)}. There should be one target per token."
        )
    vocab = vocab or logits.size(-1) * peers.size
    logits, targets = logits.reshape(-1, logits.size(-1)), targets.reshape(-1).long()
    counted = targets != IGNORED
    targets = targets * counted
    _check_range(targets, vocab, "target")
    return _CrossEntropy.apply(logits, targets, counted, vocab, peers), counted.sum()


def _check_range(tokens: Tensor, vocab: int, what: str) -> None:
    """A token that no peer holds would pass for another peer's."""
    valid = ((tokens >= 0) & (tokens < vocab)).all()
    problem = f"a {what} is outside the model's range, 0 to {vocab - 1}."
    if not tokens.is_cpu:
        torch._assert_async(valid, problem)  # Reading `valid` would make the host wait.
    elif not valid:
        raise InputError(problem)


def _local(tokens: Tensor, share: int, peers: Peers) -> tuple[Tensor, Tensor]:
    """Return the tokens as rows of this peer's share, and which of them are not in it."""
    rows = tokens - peers.rank * share
    foreign = (rows < 0) | (rows >= share)
    return rows.masked_fill_(foreign, 0), foreign.unsqueeze(-1)


class _LookUp(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, layer: ShardedLayer) -> Tensor:
        rows, foreign = _local(tokens, len(weight), layer.peers)
        ctx.save_for_backward(rows, foreign)
        ctx.layer = layer
        found: Tensor = functional.embedding(rows, weight).masked_fill_(foreign, 0)
        return found.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        rows, foreign = ctx.saved_tensors
        weight, weight_grads = ctx.layer.weight, ctx.layer.weight_grads
        grad = grad.masked_fill(foreign, 0)
        if not weight_grads.in_step:
            return _add_rows(torch.zeros_like(weight), rows, grad), None, None
        weight_grads.submit(partial(_add_to_grad, weight, rows, grad), weight)
        return None, None, None


def _add_to_grad(weight: Tensor, rows: Tensor, grad: Tensor) -> None:
    """Touch only the rows that were used. Autograd would add a whole table per micro-batch."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight, dtype=grad_dtype(weight))
    _add_rows(weight.grad, rows, grad)


def _add_rows(table: Tensor, rows: Tensor, grad: Tensor) -> Tensor:
    return table.index_add_(0, rows.flatten(), grad.reshape(-1, grad.size(-1)).to(table.dtype))


class _CrossEntropy(Function):
    """Keeps one fp32 copy of the logits, which becomes their gradient in place."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, counted: Tensor, vocab: int, peers: Peers
    ) -> Tensor:
        share = logits.size(1)
        scores = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        scores[:, max(0, vocab - peers.rank * share) :] = -math.inf
        largest = scores.amax(1, keepdim=True)
        if peers.size > 1:
            dist.all_reduce(largest, dist.ReduceOp.MAX, peers.group)
        columns, foreign = _local(targets, share, peers)
        columns = columns.unsqueeze(1)
        picked = scores.sub_(largest).gather(1, columns).masked_fill_(foreign, 0)
        sums = torch.stack((scores.exp_().sum(1, keepdim=True), picked))
        if peers.size > 1:
            dist.all_reduce(sums, group=peers.group)
        total, picked = sums
        # softmax − one-hot, all but its division by `total`.
        scores.scatter_add_(1, columns, -total * ~foreign)
        ctx.save_for_backward(scores, counted.unsqueeze(1) / total)
        losses: Tensor = (total.log() - picked).squeeze(1)
        return losses.masked_fill_(~counted, 0).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scores, scale = ctx.saved_tensors
        return scores.mul_(scale * grad), None, None, None, None
