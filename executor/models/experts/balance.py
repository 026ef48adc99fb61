"""The balancing loss, and the experts' load in a step.

A sequence's loss in a layer is `experts × Σ share × probability`: each expert's share of the
sequence's rows, times its mean router probability (Fedus et al., 2021; by sequence, as in
DeepSeek-V2). It is 1 under an even load. A step's is the mean over its sequences and the layers.
Since no term spans two sequences, neither the micro-batches nor the replicas change it.
What follows a sequence's last counted target is padding, and has no share in either.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.autograd.function import Function
from pipeloom.executor.base.trees import to_device
from pipeloom.executor.models.experts.route import Route
from pipeloom.executor.parallel.expert.peers import ExpertPeers
from pipeloom.executor.parallel.tensor.peers import InFlight
from pipeloom.executor.parallel.tensor.vocab import IGNORED
from pipeloom.simulator.spec.models.experts import ExpertMlp
from pipeloom.simulator.spec.setup import Setup


class ExpertLoad(NamedTuple):
    """One step's, over all ranks."""

    balance_loss: float
    imbalance: (
        float  # The busiest GPU's rows over the mean, averaged over layers and micro-batches.
    )
    rows: Tensor  # [expert layers, experts], on the host.

    @property
    def shares(self) -> list[list[float]]:
        return (self.rows / self.rows.sum(1, keepdim=True).clamp(min=1)).tolist()


class _Term(NamedTuple):
    layer: int
    counts: InFlight  # [batch, experts], of whole sequences.
    probabilities: Tensor  # [batch, experts], summed over this peer's tokens.


class Balance:
    """A rank's stages share one. Between `begin_step` and `end_step`, it takes their routes."""

    def __init__(self, setup: Setup, weight: float, peers: ExpertPeers) -> None:
        assert setup.model is not None and setup.model.experts
        specs = enumerate(setup.model.layer_specs)
        layers = [index for index, spec in specs if isinstance(spec.mlp, ExpertMlp)]
        self._numbers = {layer: number for number, layer in enumerate(layers)}
        self._experts = setup.model.experts
        self._per_token = setup.model.experts_per_token or 1
        self._weight, self._peers = weight, peers
        self._share = 1 / (setup.global_batch_size * len(layers) * peers.copies)  # Of one term.
        self._micro_batch_size = setup.micro_batch_size
        self._scale = 0.0
        self._unpadded: Tensor | None = None
        self._terms: list[_Term] = []
        self._imbalances: list[float] = []

    def begin_step(self, loss_scale: float, targets: Tensor | None = None) -> None:
        """`loss_scale` is the factor at which the step's backwards run.

        `targets` are this replica's, on the host. Without them, nothing is taken for padding.
        """
        self._scale = self._weight * self._share * loss_scale
        self._terms, self._imbalances, self._unpadded = [], [], None
        if targets is not None and (targets[:, -1] == IGNORED).any():
            self._unpadded = (targets != IGNORED).flip(1).cumsum(1).flip(1) > 0

    def unpadded(self, micro_batch: int, device: torch.device) -> Tensor | None:
        """Return [batch, tokens], false at padding; or None if the step has none."""
        if self._unpadded is None:
            return None
        own: Tensor = to_device(self._unpadded.split(self._micro_batch_size)[micro_batch], device)
        return own

    def add(self, layer: int, route: Route, probabilities: Tensor) -> None:
        self._terms.append(
            _Term(self._numbers[layer], route.sequence_counts, probabilities.detach())
        )

    def add_imbalance(self, imbalance: float) -> None:
        self._imbalances.append(imbalance)

    def attach(self, gates: Tensor, route: Route, probabilities: Tensor) -> Tensor:
        """Return `gates`, whose backward will also start that of the balancing loss."""
        if not self._scale or not probabilities.requires_grad:
            return gates
        attached: Tensor = _Attach.apply(gates, probabilities, route.sequence_counts, self)
        return attached

    def gradient(self, counts: Tensor) -> Tensor:
        return self._slopes(counts) * self._scale

    def end_step(self, device: torch.device) -> ExpertLoad:
        """Every rank of the world calls this together. It waits for the device."""
        totals = torch.zeros(3 + len(self._numbers) * self._experts, dtype=torch.float64)
        totals[1:3] = totals.new_tensor([sum(self._imbalances), len(self._imbalances)])
        totals = totals.to(device, non_blocking=True)
        rows = totals[3:].view(-1, self._experts)
        terms, self._terms = self._terms, []
        for layer in {term.layer for term in terms}:
            own = [term for term in terms if term.layer == layer]
            counts = torch.cat([term.counts.wait() for term in own])
            probabilities = torch.cat([term.probabilities for term in own])
            totals[0] += (self._slopes(counts).double() * probabilities).sum() * self._share
            rows[layer] += counts.sum(0).double() / (
                self._peers.sequence_peers * self._peers.copies
            )
        dist.all_reduce(totals)
        totals = totals.cpu()
        loss, imbalances, dispatches = totals[:3].tolist()
        imbalance = imbalances / dispatches if dispatches else 1.0
        return ExpertLoad(loss, imbalance, totals[3:].view(-1, self._experts))

    def _slopes(self, counts: Tensor) -> Tensor:
        """Return each sequence's loss, differentiated by its summed probabilities."""
        rows = counts.sum(-1, keepdim=True).float().clamp(min=1)
        return counts * (self._experts * self._per_token / rows.square())


class _Attach(Function):
    """The loss is linear in the probabilities, so its gradient needs only the counts."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, _: Tensor, counts: InFlight, balance: Balance) -> Tensor:
        ctx.counts, ctx.balance = counts, balance
        return gates.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return grad, ctx.balance.gradient(ctx.counts.wait()), None, None
