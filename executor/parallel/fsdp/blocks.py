"""Divides stages into blocks, whose weights are whole together, and shards them one at a time.

A stage may list its blocks, in the order of its forward, with a method `weight_blocks`. Otherwise
they are the elements of its outermost containers. The rest of its weights are whole through a job.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from pipeloom.executor.comm.collectives import broadcast
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.parallel.axes import axes_of
from pipeloom.executor.parallel.data.buckets import owned_rows
from pipeloom.executor.parallel.fsdp.unit import Member, Unit, refuse_hooks
from pipeloom.simulator.base.errors import InputError

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_REST = -1  # In place of a block's index.


class StageBlocks(NamedTuple):
    modules: list[Sequence[nn.Module]]  # Of each block.
    units: list[list[Unit]]  # Of each block. A shared weight's unit is in several.
    rest: list[Unit]


class Sharder:
    """Every rank makes this together, which shards its stages' parameters."""

    def __init__(self, stages: Mapping[int, nn.Module], groups: Groups) -> None:
        self.units: list[Unit] = []
        self.blocks = {index: _without_units(stage) for index, stage in stages.items()}
        # This replica's rows of what `load_parameter` gave, where that was wider than the weight.
        self.unrounded: dict[Tensor, Tensor] = {}
        self.replaced: WeakValueDictionary[str, Tensor] = WeakValueDictionary()  # By name.
        self._stages, self._groups = stages, groups
        for users, members in self._group_members():
            if unit := self._shard(members):
                self.units.append(unit)
                for index, block in users:
                    own = self.blocks[index]
                    (own.rest if block == _REST else own.units[block]).append(unit)

    def _group_members(self) -> list[tuple[tuple[tuple[int, int], ...], list["_Found"]]]:
        """A unit's parameters have the same blocks, replicas and type. Nothing refers to them."""
        found: dict[Tensor, _Found] = {}
        users: dict[Tensor, list[tuple[int, int]]] = {}
        for index, stage in self._stages.items():
            for path, module in stage.named_modules():
                for name, own in module.named_parameters(recurse=False, remove_duplicate=False):
                    path_name = f"{path}.{name}" if path else name
                    member = Member(f"stage {index}'s {path_name}", [])
                    first = found.setdefault(own, _Found(member, stage, path_name))
                    first.member.slots.append((module, name))
            for own, block in _users(stage, self.blocks[index].modules):
                users.setdefault(own, []).append((index, block))
        groups: dict[object, tuple[tuple[tuple[int, int], ...], list[_Found]]] = {}
        for own, each in found.items():
            key = *users[own], axes_of(own).replica_axes, own.dtype, _can_shard(own)
            groups.setdefault(key, (tuple(users[own]), []))[1].append(each)
        return list(groups.values())

    def _shard(self, found: Sequence["_Found"]) -> Unit | None:
        first, device = found[0].parameter, self._groups.device
        replicas = self._groups.along(axes_of(first).replica_axes)
        shards = replicas.size > 1 and _can_shard(first)
        values, wide = [], []
        for each in found:
            original = each.parameter
            loaded = _load(each.stage, each.name, original, device) if original.is_meta else None
            if loaded is not None and loaded.element_size() > original.element_size():
                rows = owned_rows(loaded, replicas, shards)
                wide.append(torch.atleast_1d(loaded)[rows].clone())
            else:
                wide.append(None)
            if shards or original.device != device:
                refuse_hooks(each.member.name, original)
                data = (original.detach() if loaded is None else loaded).to(device, original.dtype)
                values.append(_like(original, data.contiguous()))
                each.member.install(values[-1])
                self.replaced[each.member.name] = original
            if shards and loaded is None:  # Like unsharded ones, they start from the first replica.
                broadcast(values[-1].detach(), replicas.ranks[0], replicas.group)
        unit = Unit([each.member for each in found], values, replicas) if shards else None
        for each, rows_of_loaded in zip(found, wide):
            if rows_of_loaded is not None:
                self.unrounded[each.parameter] = rows_of_loaded
        return unit


class _Found(NamedTuple):
    member: Member
    stage: nn.Module
    name: str

    @property
    def parameter(self) -> nn.Parameter:
        return self.stage.get_parameter(self.name)


def load_parameters(stage: nn.Module, device: torch.device) -> None:
    """Give a stage's meta parameters their values, whole."""
    loaded: dict[Tensor, nn.Parameter] = {}
    for name, own in list(stage.named_parameters(remove_duplicate=False)):
        if own.is_meta:
            if own not in loaded:
                loaded[own] = _like(own, _load(stage, name, own, device).to(own.dtype))
            path, _, attribute = name.rpartition(".")
            setattr(stage.get_submodule(path), attribute, loaded[own])


def move_unsharded(stage: nn.Module, device: torch.device) -> None:
    """Move the buffers, and the parameters of a kind that `Sharder` does not take."""

    def moved(tensor: Tensor) -> Tensor:
        is_left = tensor.is_meta or (isinstance(tensor, nn.Parameter) and _can_shard(tensor))
        return tensor if is_left else tensor.to(device)

    tensors = chain(stage.parameters(), stage.buffers())
    if any(own.device != device and moved(own) is not own for own in tensors):
        stage._apply(moved)


def sharding_problem(owner: str, stage: nn.Module) -> str | None:
    """Return why `zero` 2 or 3 cannot shard a stage, if it cannot."""
    for name, own in stage.named_parameters():
        if hasattr(own, "placements"):
            return (
                f"zero 2 and 3 cannot shard {owner}'s {name}, which is a DTensor. Split the stage "
                "with pipeloom.executor.parallelize, or apply fully_shard to it yourself."
            )
        if own.is_meta and not hasattr(stage, "load_parameter"):
            return (
                f"{owner}'s {name} is on the meta device. Give the stage a method "
                "load_parameter(name) that returns its values."
            )
    for name, buffer in stage.named_buffers():
        if buffer.is_meta:
            return f"{owner}'s buffer {name} is on the meta device. Only parameters may be."
    return None


def _load(stage: nn.Module, name: str, parameter: Tensor, device: torch.device) -> Tensor:
    values = stage.load_parameter(name)  # type: ignore[operator]
    if not isinstance(values, Tensor) or values.shape != parameter.shape:
        found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"load_parameter('{name}') should return shape {list(parameter.shape)}, not {found}."
        )
    return values.detach().to(device)


def _like(original: Tensor, data: Tensor) -> nn.Parameter:
    parameter = nn.Parameter(data, original.requires_grad)
    vars(parameter).update(vars(original))
    return parameter


def _can_shard(parameter: Tensor) -> bool:
    """The others stay on every replica: `fully_shard` takes no scalar, and gloo no complex type."""
    is_dense = parameter.layout is torch.strided and parameter.is_floating_point()
    return is_dense and parameter.ndim > 0 and parameter.numel() > 0


def _without_units(stage: nn.Module) -> StageBlocks:
    modules: list[Sequence[nn.Module]]
    if hasattr(stage, "weight_blocks"):
        modules = list(stage.weight_blocks())  # type: ignore[operator]
    else:
        modules = [[module] for module in dict.fromkeys(_elements(stage))]
    return StageBlocks(modules, [[] for _ in modules], [])


def _elements(module: nn.Module) -> Iterator[nn.Module]:
    """Leave out what has no hooks to run, or is read long after its call, as a computed weight."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    for name, child in module.named_children():
        if name == "parametrizations" or next(child.parameters(), None) is None:
            continue
        is_called = type(child).forward is not nn.Module.forward
        if isinstance(module, _CONTAINERS) and is_called:
            if not isinstance(child, torch.jit.ScriptModule):
                yield child
        else:
            yield from _elements(child)


def _users(stage: nn.Module, blocks: Sequence[Sequence[nn.Module]]) -> Iterator[tuple[Tensor, int]]:
    """Yield each parameter with the blocks that read it."""
    in_blocks = [
        (own, block)
        for block, modules in enumerate(blocks)
        for own in dict.fromkeys(own for module in modules for own in module.parameters())
    ]
    inside = {part for modules in blocks for module in modules for part in module.modules()}
    outside = (module for module in stage.modules() if module not in inside)
    rest = {own for module in outside for own in module.parameters(recurse=False)}
    if not hasattr(stage, "starts_block"):  # Its replicas may differ in the blocks that they call.
        rest.update(own for own, count in Counter(own for own, _ in in_blocks).items() if count > 1)
    yield from ((own, block) for own, block in in_blocks if own not in rest)
    yield from ((own, _REST) for own in rest)
