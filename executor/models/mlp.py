"""The steps of each kind of MLP. Every step passes the residual stream along untouched."""

from functools import singledispatch
from typing import Any

from torch import Tensor
from torch.nn import functional

from pipeloom.executor.models.blocks import Branch, Build, column_steps, row_steps
from pipeloom.executor.models.compiled_steps import Fusable
from pipeloom.executor.models.context import State
from pipeloom.executor.models.experts.steps import RoutedExperts
from pipeloom.executor.models.fused_ops import swiglu
from pipeloom.executor.models.steps import Step, with_inputs
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.models.experts import ExpertMlp
from pipeloom.simulator.spec.models.layers import DenseMlp, Sublayer


@singledispatch
def mlp_branch(spec: Sublayer, layer: Any, build: Build, index: int) -> Branch:
    """`layer`, number `index` of the model, has the spec's modules as attributes."""
    raise InputError(f"model: the executor does not implement {type(spec).__name__}.", "model")


@mlp_branch.register
def _dense(spec: DenseMlp, layer: Any, build: Build, index: int) -> Branch:
    return Branch(
        column_steps("up_proj", layer.up_proj),
        [Step("activation", _activation(spec.gated))],
        row_steps("down_proj", layer.down_proj),
        layer.down_proj,
    )


@mlp_branch.register
def _experts(spec: ExpertMlp, layer: Any, build: Build, index: int) -> Branch:
    routed = RoutedExperts(spec, layer, build, index).steps(_activation(spec.gated))
    if spec.shared is None:
        return Branch(routed, [], [], None)
    shared = _dense(spec.shared, layer, build, index)
    before = routed + with_inputs(_normed_last, shared.before)
    return shared._replace(before=before, join=_with_gated if spec.shared_gate else _with_shared)


def _normed_last(*state: Tensor) -> State:
    *before, normed, routed = state
    return *before, routed, normed


def _with_shared(routed: Tensor, shared: Tensor) -> Tensor:
    return routed + shared


def _with_gated(gate: Tensor, routed: Tensor, shared: Tensor) -> Tensor:
    return routed + gate.sigmoid().to(shared.dtype) * shared


def _activation(gated: bool) -> Fusable:
    return Fusable(_swiglu if gated else _gelu)


def _gelu(*state: Tensor) -> State:
    return *state[:-1], functional.gelu(state[-1], approximate="tanh")


def _swiglu(*state: Tensor) -> State:
    return *state[:-1], swiglu(state[-1])
