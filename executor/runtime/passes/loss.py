"""The mean loss over all micro-batches of all replicas, and the scale of each backward.

A backward starts from 1 / count, so that whatever looks at a gradient or adds to it sees the final
scale. A mean's count follows from the targets, and `count=` gives that of a `(sum, count)` loss.
Without it, the targets' size stands in, and the step's gradients are corrected once at its end. On
a GPU the counts stay on the device throughout.
"""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.runtime.passes.batches import MicroBatch
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.mesh import REPLICA_AXES

LossFunction = Callable[[Any, Any], Tensor | tuple[Tensor, Tensor | float]]
CountFunction = Callable[[Any], Tensor | float]

_COUNT_TOLERANCE = 1e-6  # A count may be a sum of fp32 weights.
_WRONG_COUNT = "count= must give the count that loss_fn returns in (sum, count)"


class Totals(NamedTuple):
    mean: Tensor
    counted: Tensor
    expected: Tensor  # The count that the backwards went by.
    grad_factor: Tensor  # Turns what the step's backwards added into the mean's gradient.


class StepLoss:
    """`rank` is the pipeline rank of the last stage."""

    def __init__(
        self,
        groups: Groups,
        rank: int,
        micro_batches: Mapping[int, MicroBatch],
        loss_scale: float | Tensor,
        count: CountFunction | None,
    ) -> None:
        self.guessed = False  # Whether the loss gave a count that was not known beforehand.
        self._groups = groups
        self._replicas = groups.along(REPLICA_AXES)
        self._rank = rank
        self._loss_scale = loss_scale.reshape(()) if isinstance(loss_scale, Tensor) else loss_scale
        self._is_declared = count is not None
        self._sum: Tensor | float = 0.0
        self._count: Tensor | float = 0.0
        self._seeds: dict[tuple[int, torch.dtype], Tensor] = {}
        self._summing: dist.Work | None = None
        if rank != groups.pp.position:
            return
        self._expected = self._zeros()
        if count is None:
            weight = sum(micro_batch.weight for micro_batch in micro_batches.values())
            self._expected += max(1, self._over_replicas(weight))
            return
        with torch.no_grad():
            self._expected += sum(_declared(count(own.targets)) for own in micro_batches.values())
        if self._replicas.size > 1:
            self._summing = dist.all_reduce(
                self._expected, group=self._replicas.group, async_op=True
            )

    def await_count(self) -> None:
        summing, self._summing = self._summing, None
        if summing is not None:
            summing.wait()

    def add(self, returned: object, weight: int) -> tuple[Tensor, Tensor]:
        """Count what `loss_fn` returned. Return the loss, and the gradient to start from."""
        loss, count, is_filler = returned, weight, weight == 0
        if isinstance(returned, (tuple, list)) and len(returned) == 2:
            (loss, count), weight = returned, 1
            self.guessed = not self._is_declared
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(f"loss_fn must return a scalar mean or (sum, count), not {found}.")
        if loss.dim():
            loss = loss.reshape(())
        if is_filler:
            return loss, torch.zeros_like(loss)
        self._sum += _summand(loss) * weight
        self._count += _summand(count) if isinstance(count, Tensor) else count
        if (weight, loss.dtype) not in self._seeds:
            self.await_count()
            seed = _divided(self._zeros().add_(self._loss_scale) * weight, self._expected)
            self._seeds[weight, loss.dtype] = seed.to(loss.dtype)
        return loss, self._seeds[weight, loss.dtype]

    def finish(self) -> Totals:
        """Return the same totals on every rank. With nothing counted, loss and gradient are 0."""
        pp, replicas = self._groups.pp, self._replicas
        if self._rank == pp.position:
            self.await_count()
            sums = torch.stack([self._zeros().add_(own) for own in (self._sum, self._count)])
            if replicas.size > 1:
                dist.all_reduce(sums, group=replicas.group)
            total, count = sums
            expected = self._expected
            correction = torch.ones_like(count) if self._is_declared else _divided(expected, count)
            factor = correction.div_(self._loss_scale)
            totals = torch.stack([_divided(total, count), count, expected, factor])
        else:
            totals = self._zeros(len(Totals._fields))
        if pp.size > 1:
            dist.broadcast(totals, pp.ranks[self._rank], pp.group)
        shared = Totals(*totals)
        if self._is_declared:
            _check_count(shared.expected, shared.counted)
        return shared

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self._groups.device)

    def _over_replicas(self, weight: int) -> int:
        if self._replicas.size == 1:
            return weight
        total = torch.tensor([weight])
        dist.all_reduce(total, group=self._replicas.host_group)
        return int(total.tolist()[0])


def _declared(count: object) -> Tensor | float:
    if isinstance(count, Tensor) and count.numel() == 1:
        return _summand(count)
    if isinstance(count, Real):
        return float(count)
    found = f"shape {list(count.shape)}" if isinstance(count, Tensor) else type(count).__name__
    raise InputError(f"count= must return a number or a scalar tensor, not {found}.")


def _check_count(expected: Tensor, counted: Tensor) -> None:
    agrees = (expected - counted).abs() <= _COUNT_TOLERANCE * counted.abs()
    if not agrees.is_cpu:
        torch._assert_async(agrees, f"{_WRONG_COUNT}.")  # Reading it would make the host wait.
    elif not agrees:
        raise InputError(
            f"{_WRONG_COUNT}, but in this step it gave {float(expected):.10g} and the loss "
            f"counted {float(counted):.10g}."
        )


def _divided(value: Tensor, count: Tensor) -> Tensor:
    return torch.where(count > 0, value / count, 0.0)


def _summand(scalar: Tensor) -> Tensor | float:
    """On a CPU a number is cheaper to add than a tensor. On a GPU, reading it would be a wait."""
    return scalar.item() if scalar.is_cpu else scalar.detach().double().reshape(())
