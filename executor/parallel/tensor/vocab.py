"""An embedding and a loss over a vocabulary that is split over tensor-parallel peers.

The vocabulary is padded to a multiple of the peers. No token selects the padding and the loss
leaves it out, so its rows stay zero.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeloom.executor.autograd.function import Function, once_differentiable
from pipeloom.executor.autograd.weight_grads import grad_dtype
from pipeloom.executor.parallel.tensor.boundaries import summed
from pipeloom.executor.parallel.tensor.cross_entropy import IGNORED as IGNORED
from pipeloom.executor.parallel.tensor.cross_entropy import cross_entropy
from pipeloom.executor.parallel.tensor.linear import Device, ShardedLayer, as_peers
from pipeloom.executor.parallel.tensor.peers import Group, Peers
from pipeloom.executor.parallel.tensor.sharding import Sharding, load_whole
from pipeloom.executor.parallel.tensor.token_ids import check_range, local_indices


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
        check_range(tokens, self.sharding.whole_shape[0], what)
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
    # The caller may change its logits before the backward. The copy becomes their gradient.
    own = (
        logits.clone(memory_format=torch.contiguous_format)
        if logits.requires_grad and torch.is_grad_enabled()
        else logits
    )
    return cross_entropy(own, targets, peers, vocab or logits.size(-1) * peers.size)


class _LookUp(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, layer: ShardedLayer) -> Tensor:
        rows, foreign = local_indices(tokens, len(weight), layer.peers)
        foreign = foreign.unsqueeze(-1)
        ctx.save_for_backward(rows, foreign)
        ctx.weight, ctx.layer = weight, layer
        found: Tensor = functional.embedding(rows, weight).masked_fill_(foreign, 0)
        return found.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        rows, foreign = ctx.saved_tensors
        weight, weight_grads = ctx.weight, ctx.layer.weight_grads
        grad = grad.masked_fill(foreign, 0)  # A copy, like `rows`, so both may wait for W.
        if not weight_grads.takes(weight):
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
