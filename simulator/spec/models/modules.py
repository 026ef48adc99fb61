"""The modules that hold a model's weights: their shapes, and how they are sharded."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pipeloom.simulator.spec.mesh import Axis

Sharding = tuple[Axis, ...]  # The axes that split a parameter. It is replicated over the others.
TENSOR_PARALLEL: Sharding = ("tp",)


class Module(NamedTuple):
    """A weight, perhaps with a bias, at its unsharded size."""

    name: str
    kind: Literal["norm", "column_parallel", "row_parallel", "embedding"]
    sections: tuple[int, ...]  # The weight's rows. A fused matrix has several, each sharded alone.
    columns: int = 1
    bias: bool = False
    sharding: Sharding = ()
    eps: float = 0.0  # Of a norm.

    @property
    def rows(self) -> int:
        return sum(self.sections)


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["layer_norm", "rms_norm"]
    eps: float

    def module(self, name: str, width: int) -> Module:
        return Module(name, "norm", (width,), bias=self.kind == "layer_norm", eps=self.eps)


def column_parallel(name: str, inputs: int, sections: tuple[int, ...], bias: bool) -> Module:
    return Module(name, "column_parallel", sections, inputs, bias, TENSOR_PARALLEL)


def row_parallel(name: str, inputs: int, outputs: int, bias: bool) -> Module:
    return Module(name, "row_parallel", (outputs,), inputs, bias, TENSOR_PARALLEL)


def held_parameters(modules: Iterable[Module], tp: int = 1) -> Counter[Sharding]:
    """Count the parameters that one tensor-parallel peer holds, by their sharding."""
    held: Counter[Sharding] = Counter()
    for module in modules:
        shards = tp if "tp" in module.sharding else 1
        held[module.sharding] += module.rows * module.columns // shards
        if module.bias and module.kind == "row_parallel":  # It is added after the sum.
            held[()] += module.rows
        elif module.bias:
            held[module.sharding] += module.rows // shards
    return held
