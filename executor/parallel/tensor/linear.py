"""Linear layers split over tensor-parallel peers, by output (column) or by input (row).

A column layer followed by a row layer needs no communication in between (Shoeybi et al., 2019).
Under sequence parallelism the tensors outside that pair are sequence shards (Korthikanti et al.,
2022).
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeloom.executor.autograd.function import Function, once_differentiable
from pipeloom.executor.autograd.weight_grads import WeightGrads, add_linear_grads
from pipeloom.executor.parallel.tensor.boundaries import summed
from pipeloom.executor.parallel.tensor.peers import Group, InFlight, Peers
from pipeloom.executor.parallel.tensor.sharding import Sharding, load_whole, sharded_parameter
from pipeloom.simulator.base.errors import InputError

Device = torch.device | str | None
_Grads = tuple[Tensor | None, Tensor | None]  # Of the weight and the bias.

_SHARD = "pipeloom_sequence_shard"


class ShardedLayer(nn.Module):
    """A layer with its own backward, whose weight gradient can wait for a pipeline's W job."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self, peers: Peers, sharding: Sharding, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.peers = peers
        self.sharding = sharding
        self.weight_grads = WeightGrads()
        self.weight = sharded_parameter(sharding, device, dtype)
        self.register_parameter("bias", None)

    def extra_repr(self) -> str:
        whole, local = self.sharding.whole_shape, self.sharding.local_shape
        return f"{list(local)} of {list(whole)}, sequence_parallel={self.peers.sequence_parallel}"


class _ShardedLinear(ShardedLayer):
    def reset_parameters(self) -> None:
        """Draw as `nn.Linear` does. Peers with the same seed hold one layer between them."""
        rows, columns = self.sharding.whole_shape
        bound = 1 / math.sqrt(columns)
        for parameter, shape in ((self.weight, (rows, columns)), (self.bias, (rows,))):
            if parameter is not None and not parameter.is_meta:
                load_whole(parameter, parameter.new_empty(shape).uniform_(-bound, bound))


class ColumnParallelLinear(_ShardedLinear):
    """Each peer computes its share of the outputs, from the whole input or its sequence shard.

    `out_features` may list the sections of a fused projection, each of which is then split.
    `overlap` runs the backward's collectives under its matmuls.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int | Sequence[int],
        mesh: Group | Peers | None,
        *,
        bias: bool = True,
        sequence_parallel: bool = False,
        overlap: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        peers = as_peers(mesh, sequence_parallel, overlap)
        sections = (out_features,) if isinstance(out_features, int) else tuple(out_features)
        rows = sum(sections)
        super().__init__(peers, _even((rows, in_features), 0, sections, peers), device, dtype)
        if bias:
            self.bias = sharded_parameter(_even((rows,), 0, sections, peers), device, dtype)
        self.reset_parameters()

    def forward(self, inputs: Tensor) -> Tensor:
        gathered: Tensor | None = None
        if (shard := getattr(inputs, _SHARD, None)) is not None:
            inputs, gathered = shard, inputs
        elif self.peers.sequence_parallel:
            gathered = gather_once(inputs, self.peers)
        return column_product(self, inputs, gathered, hooks_differ=True)


class RowParallelLinear(_ShardedLinear):
    """Each peer multiplies its share of the inputs. The sum is whole, or a sequence shard."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        mesh: Group | Peers | None,
        *,
        bias: bool = True,
        sequence_parallel: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        peers = as_peers(mesh, sequence_parallel)
        sharding = _even((out_features, in_features), 1, (in_features,), peers)
        super().__init__(peers, sharding, device, dtype)
        if bias:
            self.bias = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype))
        self.reset_parameters()

    def forward(self, inputs: Tensor) -> Tensor:
        return summed(row_product(self, inputs, self.bias), self.peers)


def as_peers(
    mesh: Group | Peers | None, sequence_parallel: bool = False, overlap: bool = True
) -> Peers:
    return mesh if isinstance(mesh, Peers) else Peers(mesh, sequence_parallel, overlap)


def gather_once(shard: Tensor, peers: Peers) -> Tensor:
    """Return the whole sequence, for any number of column layers. Only they pass gradients back."""
    whole = peers.start_gather(shard).wait().contiguous()
    setattr(whole, _SHARD, shard)
    return whole


def column_product(
    layer: ShardedLayer, inputs: Tensor, gathered: Tensor | None, hooks_differ: bool = False
) -> Tensor:
    """Apply a column layer. Under sequence parallelism, `gathered` is all of the shard `inputs`.

    `hooks_differ` allows that only some of the peers can leave the weight gradient to W.
    """
    output: Tensor = _Column.apply(inputs, layer.weight, layer.bias, gathered, layer, hooks_differ)
    return output


def row_product(layer: ShardedLayer, inputs: Tensor, bias: Tensor | None) -> Tensor:
    """Return this peer's term of a row layer's sum."""
    output: Tensor = _Row.apply(inputs, layer.weight, bias, layer)
    return output


def _even(shape: tuple[int, ...], dim: int, sections: tuple[int, ...], peers: Peers) -> Sharding:
    for section in sections:
        if section % peers.size:
            side = "input" if dim else "output"
            raise InputError(f"tp {peers.size} does not divide {section} {side} features.")
    return Sharding(shape, dim, sections, peers.rank, peers.size)


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply in the weight's dtype, or in autocast's."""
    if not torch.is_autocast_enabled(inputs.device.type):
        inputs, bias = inputs.to(weight.dtype), None if bias is None else bias.to(weight.dtype)
    # A view that a custom function returns may not be changed in place, as `relu_` would.
    return functional.linear(inputs.contiguous(), weight, bias).detach()


class _Column(Function):
    """Keeps only a sequence shard for the backward, which gathers it again."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gathered: Tensor | None,
        layer: ShardedLayer,
        hooks_differ: bool,
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.layer, ctx.parameters, ctx.hooks_differ = layer, (weight, bias), hooks_differ
        return _linear(inputs if gathered is None else gathered, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        return *column_grads(ctx, inputs, weight, grad), None, None, None


def column_grads(
    ctx: Any, inputs: Tensor, weight: Tensor, grad: Tensor, beside: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Return those of the input, the weight and the bias. `beside` is appended to the first."""
    peers: Peers = ctx.layer.peers
    grad = grad.contiguous()
    weight_grad = _ColumnWeightGrad(ctx, inputs, grad)
    if not ctx.needs_input_grad[0]:
        return None, *weight_grad.compute()
    if peers.overlaps_weight_grad:
        weight_grad.prefetch()
    grad_input = grad @ weight.to(grad.dtype)
    if beside is not None:
        grad_input = torch.cat((grad_input, beside), -1)
    if peers.overlaps_weight_grad:
        reducing = peers.start_reduce(grad_input)
        del grad_input
        grads = weight_grad.compute()
    else:
        grads = weight_grad.compute()
        reducing = peers.start_reduce(grad_input)
    return peers.wait_in_backward(reducing), *grads


class _ColumnWeightGrad:
    """The gradients of a column layer's parameters, which need its input whole."""

    def __init__(self, ctx: Any, inputs: Tensor, grad: Tensor) -> None:
        self._peers: Peers = ctx.layer.peers
        self._weight_grads: WeightGrads = ctx.layer.weight_grads
        self._weight, self._bias = ctx.parameters
        self._inputs, self._grad = inputs.detach(), grad.detach()
        self._gathers = self._peers.sequence_parallel and self._weight.requires_grad
        self._defers = self._gathers and self._weight_grads.defers(*ctx.parameters)
        # A peer with a hook needs the input in I, and one without in W. All join both gathers.
        splits = self._gathers and self._weight_grads.kept is not None
        self._gathers_twice = splits and ctx.hooks_differ
        self._gathering: InFlight | None = None

    def prefetch(self) -> None:
        if self._gathers and (self._gathers_twice or not self._defers):
            self._gathering = self._peers.start_gather(self._inputs)

    def compute(self) -> _Grads:
        weight_grads, weight, bias = self._weight_grads, self._weight, self._bias
        if not self._defers:
            grads = weight_grads.linear(weight, bias, self._whole(), self._grad)
            if self._gathers_twice:
                del self._grad
                self._inputs = weight_grads.keep(self._inputs)  # The other peers use it.
                weight_grads.submit(self._join_gather)
            return grads
        if self._gathers_twice:
            self._join_gather()
        # Only the shard waits for W.
        self._inputs, self._grad = weight_grads.keep(self._inputs), weight_grads.keep(self._grad)
        trained = (each for each in (weight, bias) if each is not None and each.requires_grad)
        weight_grads.submit(self._add, *trained)
        return None, None

    def _add(self) -> None:
        add_linear_grads(self._weight, self._bias, self._whole(), self._grad)

    def _join_gather(self) -> None:
        self._whole()

    def _whole(self) -> Tensor:
        if not self._gathers:
            return self._inputs
        started, self._gathering = self._gathering, None
        return (started or self._peers.start_gather(self._inputs)).wait()


class _Row(Function):
    """The first peer adds the bias. Every peer sees the whole gradient, and so has all of its."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, layer: ShardedLayer
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.layer, ctx.parameters = layer, (weight, bias)
        return _linear(inputs, weight, bias if layer.peers.rank == 0 else None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        grad = grad.contiguous()
        grad_input = grad @ weight.to(grad.dtype) if ctx.needs_input_grad[0] else None
        grads = ctx.layer.weight_grads.linear(*ctx.parameters, inputs, grad)
        return grad_input, *grads, None
