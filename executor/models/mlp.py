"""The steps of each kind of MLP. Every step passes the residual stream along untouched."""

from functools import singledispatch
from typing import Any

from torch import Tensor
from torch.nn import functional

from pipeloom.executor.models.blocks import Branch, column_steps, row_steps
from pipeloom.executor.models.compiled_steps import Fusable
from pipeloom.executor.models.context import State
from pipeloom.executor.models.fused_ops import swiglu
from pipeloom.executor.models.steps import Step
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.models.layers import DenseMlp, Sublayer


@singledispatch
def mlp_branch(spec: Sublayer, layer: Any) -> Branch:
    """`layer` has the spec's modules as attributes."""
    raise InputError(f"model: the executor does not implement {type(spec).__name__}.", "model")


@mlp_branch.register
def _dense(spec: DenseMlp, layer: Any) -> Branch:
    return Branch(
        column_steps("up_proj", layer.up_proj),
        [Step("activation", Fusable(_swiglu if spec.gated else _gelu))],
        row_steps("down_proj", layer.down_proj),
        layer.down_proj,
    )


def _gelu(residual: Tensor, hidden: Tensor) -> State:
    return residual, functional.gelu(hidden, approximate="tanh")


def _swiglu(residual: Tensor, fused: Tensor) -> State:
    return residual, swiglu(fused)
