"""Leaves that a step reaches, but that no stage lists among its parameters.

Weights are summed over replicas: any `nn.Parameter`, and any leaf that `loss_fn` refers to. The
others, such as a trained input, are a replica's own. All are held weakly, since a forward may make
leaves of its own.
"""

import gc
from collections.abc import Container, Iterable, Iterator
from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from pipeloom.executor.autograd.leaves import leaves_behind, leaves_held_by
from pipeloom.executor.autograd.local import local, take_grad, unshare_grad, zero_grad_of
from pipeloom.executor.comm.collectives import gather_objects, largest_of_all
from pipeloom.executor.comm.groups import AxisGroup
from pipeloom.executor.parallel.data.buckets import sum_in_buckets
from pipeloom.simulator.base.errors import InputError


class OutsideLeaves:
    def __init__(
        self,
        replicas: AxisGroup,
        device: torch.device,
        loss_fn: object,
        in_stages: Container[Tensor],
    ) -> None:
        """`loss_fn` is None on a rank without the last stage."""
        self._replicas, self._device = replicas, device
        self._loss_fn, self._in_stages = loss_fn, in_stages
        self._weights: WeakValueDictionary[str, Tensor] = WeakValueDictionary()  # By name.
        self._numbers = count(1)  # Name the weights that were found in a graph.
        self._trained: set[str] = set()  # Those that a step has given a gradient.
        # These are by a leaf's id.
        self._lasting: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._in_step: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._earlier: dict[int, Tensor | None] = {}
        self.without_grad: list[int] = []

    def parameters(self) -> list[Tensor]:
        """Return the parameters of a `loss_fn` that is a module, and the weights trained so far."""
        declared = self._loss_fn.parameters() if isinstance(self._loss_fn, nn.Module) else ()
        trained = (weight for name, weight in self._weights.items() if name in self._trained)
        return [p for p in dict.fromkeys([*declared, *trained]) if p not in self._in_stages]

    def begin_step(self) -> None:
        for leaf in [*self._lasting.values()] if self._lasting else ():
            self._set_aside(leaf)

    def add_batch(self, tensors: list[Tensor]) -> None:
        given = set(tensors)
        for leaf in leaves_behind(tensors):
            if isinstance(leaf, nn.Parameter) and leaf not in given:
                self.add([leaf])
            else:
                self._set_aside(leaf)

    def add_held_by_loss(self) -> None:
        """Call this after `add_batch`: a trained input stays a replica's own."""
        for name, leaf in leaves_held_by(self._loss_fn, "loss_fn"):
            if self._set_aside(leaf):
                self._lasting[id(leaf)] = self._weights[name] = leaf

    def add(self, leaves: Iterable[Tensor]) -> None:
        """Take in what a forward has reached, before its backward."""
        for leaf in leaves:
            if self._set_aside(leaf):
                self._lasting[id(leaf)] = leaf
                if isinstance(leaf, nn.Parameter):
                    self._weights[f"number {next(self._numbers)}"] = leaf

    def unshare_new_grads(self) -> None:
        alive = ((key, self._in_step.get(key)) for key in self.without_grad)
        self.without_grad = [k for k, leaf in alive if leaf is not None and not unshare_grad(leaf)]

    def take_sums(self) -> dict[Tensor, Tensor]:
        """Return the step's gradients, with the weights' summed over replicas."""
        replicas, sums = self._replicas, {}
        if not self._earlier and replicas.size == 1:
            return {}
        if replicas.size > 1 and self._has_new_weights():
            gc.collect()  # A layer that a forward made for itself may live on in a cycle.
        self.unshare_new_grads()
        for leaf in self._in_step.values():
            if (grad := take_grad(leaf)) is not None:
                sums[leaf] = grad
        weights = dict(self._weights)
        used = [name for name, weight in weights.items() if weight in sums]
        if replicas.size > 1 and largest_of_all([len(used)], replicas.host_group) != [0]:
            used = sorted(set().union(*gather_objects(used, replicas.host_group)))
            self._check_alike(weights, [name for name in used if name not in self._trained])
            own = {
                weight: (sums[weight] if weight in sums else zero_grad_of(weight))
                for weight in (weights[name] for name in used)
            }
            on_device = {weight: grad.to(self._device) for weight, grad in own.items()}
            for weight, total in sum_in_buckets(on_device, replicas):
                sums[weight] = total.to(weight.device)
        self._trained.update(used)
        return sums

    def end_step(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield the step's leaves, each with the gradient that it had before."""
        if self._earlier:
            yield from [(leaf, self._earlier[key]) for key, leaf in self._in_step.items()]
            self._in_step.clear()
            self._earlier, self.without_grad = {}, []

    def _has_new_weights(self) -> bool:
        weights = self._weights.items()
        return any(name not in self._trained and own.grad is not None for name, own in weights)

    def _set_aside(self, leaf: Tensor) -> bool:
        """Return whether the leaf is new to this step."""
        if leaf in self._in_stages or id(leaf) in self._in_step:
            return False
        self._in_step[id(leaf)] = leaf
        self._earlier[id(leaf)], leaf.grad = leaf.grad, None
        self.without_grad.append(id(leaf))
        return True

    def _check_alike(self, weights: dict[str, Tensor], names: list[str]) -> None:
        """Nothing else shows that two replicas mean the same weight. This waits for the device."""
        if not names:
            return
        own = [_fingerprint(weights[name]) if name in weights else None for name in names]
        for name, *found in zip(names, *gather_objects(own, self._replicas.host_group)):
            if len(set(found)) > 1:
                shape = next(filter(None, found))[0]
                raise InputError(
                    f"a weight outside the stages ({name}, of shape {list(shape)}) gets a gradient "
                    "to sum over replicas, but they do not all use it with the same values. Put it "
                    "in a stage, or in a loss_fn that is an nn.Module. If it is each replica's "
                    "own, pass it in the batch."
                )


def _fingerprint(weight: Tensor) -> tuple[tuple[int, ...], str]:
    values = local(weight)
    total = values.abs().sum(dtype=torch.float64) + values.real.sum(dtype=torch.float64)
    return tuple(weight.shape), str(total.tolist())  # As text, NaN equals itself.
