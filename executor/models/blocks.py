"""What the embedding, the layers and the head share: their modules, and steps around collectives.

These steps work on the last tensor of the state, and pass along any before it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeloom.executor.models.context import Context, State
from pipeloom.executor.models.experts.names import has_choice_bias
from pipeloom.executor.models.experts.router import Router
from pipeloom.executor.models.fused_ops import rms_norm
from pipeloom.executor.models.steps import Step
from pipeloom.executor.parallel.context.peers import ContextPeers
from pipeloom.executor.parallel.expert.linear import ExpertLinear
from pipeloom.executor.parallel.expert.peers import ExpertPeers
from pipeloom.executor.parallel.tensor.boundaries import start_sum
from pipeloom.executor.parallel.tensor.linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    ShardedLayer,
    column_product,
    row_product,
)
from pipeloom.executor.parallel.tensor.peers import Peers
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.modules import Module
from pipeloom.simulator.spec.setup import Setup


class Build(NamedTuple):
    """What every part of a stage is built for."""

    setup: Setup
    model: Model
    peers: Peers
    context_peers: ContextPeers
    experts: ExpertPeers


class Branch(NamedTuple):
    """The steps of an attention or MLP, from its normed input to what the residual add takes."""

    before: list[Step]
    core: list[Step]  # What selective recomputation runs again.
    after: list[Step]
    last: RowParallelLinear | None  # The residual add applies its bias.
    from_latents: Sequence[Step] = ()  # Before the core, and recomputed with the part `attention`.
    cached: Sequence[Step] = ()  # If any, they replace those and the core when there is a cache.
    join: Callable[..., Tensor] | None = None  # Adds up the results, if the steps leave several.


class Norm(nn.Module):
    """LayerNorm or RMSNorm, computed in the input's dtype and returned in the gain's."""

    def __init__(self, width: int, eps: float, centres: bool) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if centres else None

    @property
    def operands(self) -> tuple[Tensor, Tensor | None, float]:
        """For `normalize`."""
        return self.weight, self.bias, self.eps

    def forward(self, hidden: Tensor) -> Tensor:
        return normalize(*self.operands, hidden)


def normalize(weight: Tensor, bias: Tensor | None, eps: float, hidden: Tensor) -> Tensor:
    gain = weight.to(hidden.dtype)
    if bias is None:
        normed = rms_norm(hidden, gain, eps)
    else:
        normed = functional.layer_norm(hidden, gain.shape, gain, bias.to(hidden.dtype), eps)
    return normed.to(weight.dtype)


def make_module(module: Module, build: Build) -> nn.Module:
    """Return this peer's shard of a layer's module."""
    peers = build.peers
    if "ep" in module.sharding:
        return ExpertLinear(module, build.experts)
    if module.kind == "replicated":
        return Router(module.columns, module.rows, has_choice_bias(module, build.model))
    if module.kind == "column_parallel":
        sharing = peers if module.sharding else None
        return ColumnParallelLinear(module.columns, module.sections, sharing, bias=module.bias)
    if module.kind == "row_parallel":
        return RowParallelLinear(module.columns, module.rows, peers, bias=module.bias)
    return Norm(module.rows, module.eps, centres=module.bias)


def column_steps(
    name: str,
    layer: ShardedLayer,
    shape_output: Callable[[Any], State] = lambda out: (out,),
    product: Callable[[ShardedLayer, Tensor, Tensor | None], Any] = column_product,
) -> list[Step]:
    def project(context: Context, *state: Tensor) -> State:
        return *state[:-1], *shape_output(product(layer, state[-1], None))

    def project_gathered(context: Context, *state: Tensor) -> State:
        return *state[:-2], *shape_output(product(layer, state[-2], state[-1]))

    if layer.peers.sequence_parallel:
        return [Step("all_gather", _gather), Step(name, project_gathered)]
    return [Step(name, project)]


def row_steps(name: str, layer: RowParallelLinear) -> list[Step]:
    """The bias is left to the residual add, which follows the sum."""

    def project(context: Context, *state: Tensor) -> State:
        return *state[:-1], row_product(layer, state[-1], bias=None)

    return [Step(name, project), *sum_steps(layer.peers)]


def sum_steps(peers: Peers) -> list[Step]:
    if peers.size == 1:
        return []
    return [Step("reduce_scatter" if peers.sequence_parallel else "all_reduce", _sum)]


def _gather(context: Context, *state: Tensor) -> State:
    context.in_flight = context.peers.start_gather(state[-1])
    return *state, context.in_flight.result


def _sum(context: Context, *state: Tensor) -> State:
    context.in_flight = start_sum(state[-1], context.peers)
    return *state[:-1], context.in_flight.result
