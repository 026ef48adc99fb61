"""The modules that hold a model's weights: their shapes, and how they are sharded."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

from pipeloom.simulator.spec.mesh import Axis

# The axes that split a parameter. It is replicated over the others.
Sharding = tuple[Axis | Literal["adapters"], ...]
TENSOR_PARALLEL: Sharding = ("tp",)
EXPERT_PARALLEL: tuple[Axis, ...] = ("ep", "expert_tp")
ADAPTERS: Sharding = ("adapters",)  # LoRA's are replicated, and counted apart since they train.


class Module(NamedTuple):
    """A weight, perhaps with a bias, at its unsharded size."""

    name: str
    kind: Literal["norm", "column_parallel", "row_parallel", "replicated", "embedding"]
    sections: tuple[int, ...]  # The weight's rows. A fused matrix has several, each sharded alone.
    columns: int = 1
    bias: bool = False
    sharding: Sharding = ()
    eps: float = 0.0  # Of a norm.
    copies: int = 1  # One for each routed expert.
    active_copies: int = 1  # Those that one token passes through.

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


def held_parameters(
    modules: Iterable[Module], tp: int = 1, ep: int = 1, expert_tp: int | None = None
) -> Counter[Sharding]:
    """Count the parameters that one GPU holds, by their sharding. `expert_tp` defaults to `tp`."""
    sizes = {"tp": tp, "ep": ep, "expert_tp": expert_tp or tp}
    held: Counter[Sharding] = Counter()

    def add(count: int, sharding: Sharding) -> None:
        held[sharding] += count // prod(sizes[axis] for axis in sharding)

    for module in modules:
        add(module.copies * module.rows * module.columns, module.sharding)
        if module.bias and module.kind == "row_parallel":  # It is added after the sum.
            add(module.copies * module.rows, ("ep",) if "ep" in module.sharding else ())
        elif module.bias:
            add(module.copies * module.rows, module.sharding)
    return held


def active_modules(modules: Iterable[Module]) -> list[Module]:
    """Keep only the experts that one token passes through."""
    return [module._replace(copies=module.active_copies) for module in modules]
