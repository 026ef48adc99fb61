"""The mean loss over all micro-batches of all replicas, and the factor that goes with it.

Backwards start before the total count is known. So they take the gradient of each micro-batch's
sum, times a guess at 1 / count that keeps 16-bit gradients in range, and the step's gradients are
corrected once at its end. On a GPU the count stays on the device throughout.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.groups import Groups
from pipeloom.executor.passes.batches import MicroBatch
from pipeloom.simulator.errors import InputError

LossFunction = Callable[[Any, Any], Tensor | tuple[Tensor, Tensor | float]]


class Totals(NamedTuple):
    mean: Tensor
    counted: Tensor
    grad_factor: Tensor  # Turns what the step's backwards added into the mean's gradient.


class StepLoss:
    """`rank` is the pipeline rank of the last stage."""

    def __init__(
        self,
        groups: Groups,
        rank: int,
        micro_batches: Mapping[int, MicroBatch],
        loss_scale: float | Tensor,
    ) -> None:
        self._groups = groups
        self._rank = rank
        self._sum: Tensor | float = 0.0
        self._count: Tensor | float = 0.0
        self._seeds: dict[tuple[int, torch.dtype], Tensor] = {}
        if rank == groups.pp.position:
            weight = sum(micro_batch.weight for micro_batch in micro_batches.values())
            # A power of two costs no precision.
            guess = 2.0 ** -max(0, self._over_replicas(weight).bit_length() - 1)
            self._scale = self._zeros().add_(guess * loss_scale)

    def add(self, returned: object, weight: int) -> tuple[Tensor, Tensor]:
        """Count what `loss_fn` returned. Return the loss, and the gradient to start from."""
        loss, count = returned, weight
        if isinstance(returned, (tuple, list)) and len(returned) == 2:
            (loss, count), weight = returned, 1
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(f"loss_fn must return a scalar mean or (sum, count), not {found}.")
        if loss.dim():
            loss = loss.reshape(())
        self._sum += _summand(loss) * weight
        self._count += _summand(count) if isinstance(count, Tensor) else count
        if (weight, loss.dtype) not in self._seeds:
            self._seeds[weight, loss.dtype] = (self._scale * weight).to(loss.dtype)
        return loss, self._seeds[weight, loss.dtype]

    def finish(self) -> Totals:
        """Return the same totals on every rank. With nothing counted, loss and gradient are 0."""
        pp, dp = self._groups.pp, self._groups.dp
        if self._rank == pp.position:
            sums = torch.stack([self._zeros().add_(own) for own in (self._sum, self._count)])
            if dp.size > 1:
                dist.all_reduce(sums, group=dp.group)
            total, count = sums
            share = torch.where(count > 0, 1 / count, 0.0)
            totals = torch.stack([total * share, count, share / self._scale])
        else:
            totals = self._zeros(len(Totals._fields))
        if pp.size > 1:
            dist.broadcast(totals, pp.ranks[self._rank], pp.group)
        return Totals(*totals)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self._groups.device)

    def _over_replicas(self, weight: int) -> int:
        if self._groups.dp.size == 1:
            return weight
        total = torch.tensor([weight])
        dist.all_reduce(total, group=self._groups.dp.host_group)
        return int(total.tolist()[0])


def _summand(scalar: Tensor) -> Tensor | float:
    """On a CPU a number is cheaper to add than a tensor. On a GPU, reading it would be a wait."""
    return scalar.item() if scalar.is_cpu else scalar.detach().double().reshape(())
