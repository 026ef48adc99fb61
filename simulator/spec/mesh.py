"""The mesh: the axes along which ranks are arranged, and the groups that they form."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from math import gcd, prod
from typing import Any, Literal, NamedTuple, Self

from pipeloom.simulator.base.errors import InputError

CollectiveKind = Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all"]
Axes = str | tuple[str, ...]  # One axis or several, as a `DeviceMesh` is indexed.
_Sizes = tuple[tuple[str, int], ...]

# An axis is declared here. Its size is the scenario's key of the same name.
Axis = Literal["pp", "dp", "cp", "tp", "expert_dp", "ep", "expert_tp"]
# Those that multiply to the number of GPUs, outermost first.
AXES: tuple[Axis, ...] = ("pp", "dp", "cp", "tp")
# Those that plans, messages and the `DeviceMesh` leave out at size 1.
_OPTIONAL: tuple[Axis, ...] = ("cp",)
# {adjacent axes: other axes over the same ranks}. The first of those takes the size that is left.
REGROUPINGS: dict[tuple[Axis, ...], tuple[Axis, ...]] = {
    ("dp", "cp", "tp"): ("expert_dp", "ep", "expert_tp")
}
# {axis: the axis whose size it takes when it has none}
_DEFAULT_SIZE_OF = {"expert_tp": "tp"}
# Ranks that differ only along these hold the same weights, and sum their gradients.
REPLICA_AXES: tuple[Axis, ...] = ("dp", "cp")
# The groups in which a layer's own ops communicate.
LAYER_GROUPS: tuple[Axes, ...] = ("tp", "cp", "ep", "expert_tp")
_KEYS: tuple[str, ...] = (*AXES, *(axis for new in REGROUPINGS.values() for axis in new[1:]))


class _Dim(NamedTuple):
    stride: int  # The distance in ranks between neighbours along it.
    size: int

    @property
    def span(self) -> int:
        return self.stride * self.size


class Mesh(tuple[tuple[str, int], ...]):
    """(axis, size) pairs, outermost first. Ranks fill the nodes along the last axis first.

    A group of some axes is the ranks that differ along those axes only. Regrouped axes form groups
    like the others, but add no ranks and are not among the pairs.
    """

    def __init__(self, axes: Iterable[tuple[str, int]]) -> None:
        self._dims = _dims_of(self, stride=1)
        self._size = prod(size for _, size in self)
        self._merged_by_axes: dict[Axes, list[_Dim]] = {}
        self._members: dict[tuple[Axes, int, int | None], int] = {}

    @staticmethod
    def of(keys: Mapping[str, Any]) -> "Mesh":
        """Return the mesh of a scenario's keys. An axis that they lack has size 1."""
        return _cached_mesh(*map(keys.get, _KEYS))

    def regroup(self, old: tuple[str, ...], rest: str, new: Sequence[tuple[str, int]]) -> Self:
        """Add another arrangement of the adjacent axes `old`: `new`, and outside them `rest`."""
        given = Mesh([pair for pair in self if pair[0] in old])
        left, remainder = divmod(given.size(), Mesh(new).size())
        if remainder:
            raise InputError(f"{Mesh(new)} does not divide {given}.", new[0][0])
        mesh = type(self)(self)
        mesh._dims = self._dims | _dims_of([(rest, left), *new], self._dims[old[-1]].stride)
        return mesh

    def listed(self, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        """Return `axes` as a plan lists them."""
        return tuple(axis for axis in axes if axis not in _OPTIONAL or self.size(axis) > 1)

    @property
    def names(self) -> tuple[str, ...]:
        """Every axis, the regrouped ones last."""
        return tuple(self._dims)

    def size(self, axes: Axes | None = None) -> int:
        """Return the number of ranks in a group, or in the whole mesh."""
        return self._size if axes is None else prod([dim.size for dim in self._merged(axes)])

    def coordinate(self, rank: int, axis: str) -> int:
        stride, size = self._dims[axis]
        return rank // stride % size

    def group(self, axes: Axes, rank: int) -> list[int]:
        """Return the ranks of `rank`'s group, in ascending order."""
        ranks = [rank]
        for stride, size in self._merged(axes):
            own = rank // stride % size
            ranks = [peer + (index - own) * stride for index in range(size) for peer in ranks]
        return ranks

    def groups(self, axes: Axes) -> list[list[int]]:
        dims = self._merged(axes)
        return [
            self.group(axes, rank)
            for rank in range(self.size())
            if all(rank % dim.span < dim.stride for dim in dims)  # The first of its group.
        ]

    def members_per_node(self, axes: Axes, gpus_per_node: int, pp_rank: int | None = None) -> int:
        """Return a lower bound on how many ranks of a group share a node, over all its nodes.

        It is the group's size if no group leaves its node. `pp_rank` narrows this to the groups
        of one pipeline rank, along axes other than `pp`.
        """
        if (key := (axes, gpus_per_node, pp_rank)) not in self._members:
            self._members[key] = self._count_members(*key)
        return self._members[key]

    def _count_members(self, axes: Axes, gpus_per_node: int, pp_rank: int | None) -> int:
        dims = self._merged(axes)
        if not dims:
            return 1
        # A group lies in a block of `span` consecutive ranks, which nodes may cut into pieces.
        span, node = dims[-1].span, gpus_per_node
        if pp_rank is None:
            piece = span if self.size() <= node else gcd(span, node)
        else:
            width = self._dims["pp"].stride
            starts = range(pp_rank * width, (pp_rank + 1) * width, span)[:node]  # Then they repeat.
            piece = min(min(span, node - at % node, (at + span) % node or node) for at in starts)
        members = 1
        for dim in dims:
            if dim.span < span and piece < span and node % dim.span:  # Nodes cut this axis too.
                piece = min(piece, gcd(dim.span, node))
            members *= min(dim.size, max(1, piece // dim.stride))
        return members

    def share_node(self, pp_rank: int, other: int, gpus_per_node: int) -> bool:
        """Say whether one node holds every GPU of two pipeline ranks, and of those between them."""
        (first, last), width = sorted((pp_rank, other)), self._dims["pp"].stride
        return first * width // gpus_per_node == ((last + 1) * width - 1) // gpus_per_node

    def matches(self, stored: Iterable[tuple[str, int]]) -> bool:
        """Say whether `stored` is this mesh. An axis that either lacks has size 1 there."""
        return [pair for pair in stored if pair[1] != 1] == [pair for pair in self if pair[1] != 1]

    def rank_name(self, rank: int, world_rank: int | None = None) -> str:
        """Return "rank 5 (pp 1, tp 1)", or "rank 5" in a plain pipeline.

        `world_rank` is the number to show, where the world orders its ranks otherwise.
        """
        name = f"rank {rank if world_rank is None else world_rank}"
        axes = [axis for axis, size in self if size > 1]
        if axes in ([], ["pp"]):
            return name
        return f"{name} ({', '.join(f'{axis} {self.coordinate(rank, axis)}' for axis in axes)})"

    def __str__(self) -> str:
        return " × ".join(f"{axis} {size}" for axis, size in self)

    def _merged(self, axes: Axes) -> list[_Dim]:
        """Return the axes' dimensions innermost first, adjacent ones merged and size 1 dropped."""
        if axes in self._merged_by_axes:
            return self._merged_by_axes[axes]
        merged: list[_Dim] = []
        for dim in sorted(self._dims[axis] for axis in ([axes] if isinstance(axes, str) else axes)):
            if dim.size == 1:
                continue
            if merged and dim.stride % merged[-1].span:
                raise ValueError(f"the axes {axes} overlap, so they form no groups.")
            if merged and dim.stride == merged[-1].span:
                merged[-1] = _Dim(merged[-1].stride, merged[-1].size * dim.size)
            else:
                merged.append(dim)
        self._merged_by_axes[axes] = merged
        return merged


def ranks_per_node(ranks: int, gpus_per_node: int) -> int:
    """Return the most that a node can take, given that torchrun starts as many on every node."""
    return next(count for count in range(min(ranks, gpus_per_node), 0, -1) if ranks % count == 0)


@lru_cache(maxsize=1024)  # A search asks for each of its meshes thousands of times.
def _cached_mesh(*values: int | None) -> Mesh:
    keys = dict(zip(_KEYS, values))

    def sizes(axes: Sequence[str]) -> _Sizes:
        return tuple(
            (axis, keys[axis] or keys[_DEFAULT_SIZE_OF.get(axis, axis)] or 1) for axis in axes
        )

    mesh = Mesh([(axis, size) for axis, size in sizes(AXES) if size > 1 or axis not in _OPTIONAL])
    mesh._dims = _dims_of(sizes(AXES), stride=1)
    for old, (rest, *new) in REGROUPINGS.items():
        mesh = mesh.regroup(old, rest, sizes(new))
    return mesh


def _dims_of(axes: Iterable[tuple[str, int]], stride: int) -> dict[str, _Dim]:
    dims: dict[str, _Dim] = {}
    for axis, size in reversed(list(axes)):
        dims = {axis: _Dim(stride, size), **dims}
        stride *= size
    return dims
