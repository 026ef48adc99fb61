"""Recomputes a user's stage in the backward, from all that its first pass started with.

That is the inputs, the modules' buffers and attributes, and the random generators. The replay works
on copies of them, so it changes nothing. Tensors are copied on write, which most never are.
"""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeloom.executor.autograd.weight_grads import WeightGrads
from pipeloom.executor.base.copies import lazy_copy
from pipeloom.executor.base.trees import Node, Tree
from pipeloom.executor.parallel.fsdp.marks import is_gathered

_MODULE_INTERNALS = {*vars(nn.Module()), "forward", "_compiled_call_impl"} - {"training"}
_CONSTANTS = {type(None), bool, int, float, str}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_LONGEST_WALKED = 256  # A longer list or dict on a module, such as a vocabulary, is copied flat.


class _ModuleState(NamedTuple):
    attributes: dict[str, Any]
    buffers: dict[str, Any]
    parameters: dict[str, Any]


class Recomputer:
    def __init__(self, stage: nn.Module, device: torch.device) -> None:
        self._stage = stage
        self._on_device = torch.empty(0, device=device)  # Tells torch whose generator to restore.
        self._changing: set[Tensor] | None = None  # Parameters that the first forward wrote to.

    def forget_parameters(self) -> None:
        """Have the next forward find out again which parameters it changes."""
        self._changing = None

    def run(self, function: Callable[[Tree], Tree], inputs: Tree) -> Tree:
        """Return `function(inputs)`, and keep no activation for its backward."""
        modules = list(self._stage.modules())
        watched = self._changing
        if watched is None:
            plain = (own for own in self._stage.parameters() if type(own) is nn.Parameter)
            watched = {own for own in plain if not is_gathered(own)}
        copier = _Copier(watched)
        first_inputs, first_states = copier.copy(inputs, True), copier.states(map(_state, modules))
        first_random, unused = _random_state(), [inputs]

        def run_or_replay(_: Tensor) -> Tree:
            if unused:
                return function(unused.pop())
            copier = _Copier({own for state in first_states for own in state.parameters.values()})
            with _rewound(modules, copier.states(first_states), first_random):
                return function(copier.copy(first_inputs, True))

        # torch would stop early by an exception, which TorchScript and a stage's `except` catch.
        output = checkpoint(run_or_replay, self._on_device, use_reentrant=False, early_stop=False)
        if self._changing is None:
            self._changing = {own for own in watched if _differ(own, copier.copy(own, False))}
            unchanged = {copier.copy(own, False) for own in watched - self._changing}
            for state in first_states:
                for name in [name for name, own in state.parameters.items() if own in unchanged]:
                    del state.parameters[name]
        return output


class _Copier:
    """Copies values. What was one object stays one."""

    def __init__(self, parameters: set[Tensor]) -> None:
        self._parameters = parameters  # The others are not copied.
        self._copies: dict[int, tuple[object, Any]] = {}

    def states(self, states: Iterable[_ModuleState]) -> list[_ModuleState]:
        return [
            _ModuleState(
                self._values(attributes, False),
                self._values(buffers, False),
                {n: self.copy(p, False) for n, p in parameters.items() if p in self._parameters},
            )
            for attributes, buffers, parameters in states
        ]

    def copy(self, value: Any, is_input: bool) -> Any:
        if type(value) in _CONSTANTS:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # Ends a cycle.
            self._copies[id(value)] = value, self._new_copy(value, is_input)
        return self._copies[id(value)][1]

    def _values(self, values: dict[str, Any], is_input: bool) -> dict[str, Any]:
        return {name: self.copy(value, is_input) for name, value in values.items()}

    def _new_copy(self, value: Any, is_input: bool) -> Any:
        if isinstance(value, nn.Parameter):
            copied = value in self._parameters
            return nn.Parameter(lazy_copy(value), value.requires_grad) if copied else value
        if isinstance(value, Tensor):
            own = lazy_copy(value).requires_grad_(value.requires_grad)
            return own if value.is_leaf else _no_leaf(own)
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            return copy.deepcopy(value)
        is_long = isinstance(value, (list, dict)) and len(value) > _LONGEST_WALKED
        if isinstance(value, (set, np.ndarray)) or (is_long and not is_input):
            return copy.copy(value)
        if (is_input or isinstance(value, (tuple, list, dict, deque))) and (node := Node.of(value)):
            return node.rebuild([self.copy(child, is_input) for child in node.children])
        if _is_plain_object(value) and (is_input or _is_small_state(value)):
            duplicate = value.__new__(type(value))
            vars(duplicate).update(self._values(vars(value), True))
            return duplicate
        return value


def _no_leaf(tensor: Tensor) -> Tensor:
    """Unlike a leaf, the result may be changed in place."""
    return tensor._lazy_clone() if _shares_data(tensor) else tensor.clone()


def _shares_data(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_dense and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def _differ(parameter: Tensor, earlier: Tensor) -> bool:
    if parameter.layout is not torch.strided:
        return False
    # A write would have given the parameter data of its own.
    return not (_shares_data(parameter) or torch.equal(parameter, earlier))


def _is_plain_object(value: object) -> bool:
    """Say whether all of its state is in its `__dict__`."""
    kind: Any = type(value)
    return (
        hasattr(value, "__dict__")
        and kind.__new__ in (object.__new__, SimpleNamespace.__new__)
        and not isinstance(value, nn.Module)
        and not hasattr(kind, "__del__")
        and not getattr(kind, "__slots__", ())
    )


def _is_small_state(value: object) -> bool:
    """A module's other objects may lead anywhere, such as to a process group or a data set."""
    if isinstance(value, WeightGrads) or type(value).__module__.startswith("torch."):
        return False
    kinds = {type(part) for part in vars(value).values()}
    return bool(kinds) and kinds <= {*_CONSTANTS, Tensor}  # An empty one may be a sentinel.


def _state(module: nn.Module) -> _ModuleState:
    attributes = {
        name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS
    }
    return _ModuleState(attributes, dict(module._buffers.items()), dict(module._parameters.items()))


def _set_state(module: nn.Module, state: _ModuleState) -> None:
    for name in vars(module).keys() - _MODULE_INTERNALS - state.attributes.keys():
        del vars(module)[name]
    vars(module).update(state.attributes)
    for name in set(module._buffers.keys()) - state.buffers.keys():
        del module._buffers[name]
    for name, buffer in state.buffers.items():
        module._buffers[name] = buffer
    for name, parameter in state.parameters.items():
        if module._parameters[name] is not parameter:
            module._parameters[name] = parameter


def _random_state() -> tuple[Any, Any]:
    """Of Python and NumPy. `checkpoint` looks after torch's."""
    return random.getstate(), np.random.get_state(legacy=False)


@contextmanager
def _rewound(
    modules: Sequence[nn.Module], states: Sequence[_ModuleState], generators: tuple[Any, Any]
) -> Iterator[None]:
    def restore(states: Sequence[_ModuleState], generators: tuple[Any, Any]) -> None:
        for module, state in zip(modules, states):
            _set_state(module, state)
        random.setstate(generators[0])
        np.random.set_state(generators[1])

    # Only the parameters that are swapped go back: FSDP swaps the others itself.
    present = [
        now._replace(parameters={name: now.parameters[name] for name in then.parameters})
        for now, then in zip(map(_state, modules), states)
    ]
    present_generators = _random_state()
    try:
        restore(states, generators)
        yield
    finally:
        restore(present, present_generators)
