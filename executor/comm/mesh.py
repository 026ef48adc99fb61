"""Where a rank runs: its device, its backend, and its place in the plan's mesh."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.executor.comm.network import GLOO_INTERFACE, address_towards_master, choose_interface
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.setup import Setup

DEFAULT_TIMEOUT_S = 600.0

_groups_by_world: WeakKeyDictionary[object, dict[object, ProcessGroup]] = WeakKeyDictionary()
_interface_by_world: WeakKeyDictionary[object, str | None] = WeakKeyDictionary()


class Backend(NamedTuple):
    name: str  # As `init_process_group` takes it.
    device: torch.device
    reason: str = ""  # Why the launcher chose it. Completes "because ...".

    def __str__(self) -> str:
        staged = self.name == "gloo" and self.device.type == "cuda"
        return "gloo through host memory" if staged else self.name


def world_has_nccl() -> bool:
    return "nccl" in dist.get_backend_config()


def check_world_size(setup: Setup) -> None:
    if dist.get_world_size() != setup.gpus:
        raise InputError(
            f"the plan needs {setup.gpus} ranks ({setup.mesh}), "
            f"but the world size is {dist.get_world_size()}."
        )


def build_mesh(
    setup: Setup, device_type: str = "cpu", timeout_s: float = DEFAULT_TIMEOUT_S
) -> DeviceMesh:
    """Return the plan's mesh. Unlike `init_device_mesh`, this gives every group the timeout."""
    check_world_size(setup)
    names = tuple(axis for axis, _ in setup.mesh)
    groups = [new_group(setup.mesh.groups(axis), timeout_s, use=axis) for axis in names]
    return DeviceMesh.from_group(groups, device_type, rank_grid(setup).int(), mesh_dim_names=names)


def rank_grid(setup: Setup, mesh: DeviceMesh | None = None) -> torch.Tensor:
    """Return the world's ranks in the plan's shape. `mesh` may leave out axes of size 1."""
    axes, sizes = zip(*setup.mesh)
    if mesh is None:
        return torch.arange(setup.gpus).view(sizes)
    names = mesh.mesh_dim_names or ()
    given = {name: size for name, size in zip(names, mesh.shape) if size > 1}
    if given != {axis: size for axis, size in setup.mesh if size > 1}:
        raise InputError(
            f"the plan needs a mesh with the named axes {dict(setup.mesh)}, but this one has "
            f"shape {tuple(mesh.shape)} and names {names}."
        )
    present = [axis for axis in axes if axis in given]
    order = [list(given).index(axis) for axis in present]
    return mesh.mesh.reshape(tuple(given.values())).permute(order).reshape(sizes).long()


def new_group(
    groups: list[list[int]],
    timeout_s: float,
    backend: str | None = None,
    use: str = "",
    max_ctas: int | None = None,
) -> ProcessGroup:
    """Make a process group of each list of world ranks, and return this rank's.

    Every rank of the world must call it. Groups cost threads and sockets and last as long as the
    world, so the same arguments give the same group again. `max_ctas` limits the thread blocks,
    and so the SMs, of an NCCL group's kernels.
    """
    made = _groups_by_world.setdefault(dist.group.WORLD, {})
    key = (str(groups), timeout_s, backend, use, max_ctas)
    if key not in made:
        timeout = timedelta(seconds=timeout_s)
        on_nccl = backend is None and world_has_nccl() and dist.is_nccl_available()
        options = _nccl_options(timeout, max_ctas) if on_nccl else None
        with _on_reachable_interface() if backend == "gloo" else nullcontext():
            made[key], _ = dist.new_subgroups_by_enumeration(groups, timeout, backend, options)
    return made[key]


def _nccl_options(timeout: timedelta, max_ctas: int | None) -> Any:
    # With priority, a collective gets its SMs ahead of the matmul that is issued to hide it.
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout  # torch warns if it differs from the group's.
    if max_ctas is not None:
        options.config.max_ctas = max_ctas
    return options


@contextmanager
def _on_reachable_interface() -> Iterator[None]:
    """For a gloo group beside an NCCL world. gloo takes its interface from the environment only."""
    world = dist.group.WORLD
    if world not in _interface_by_world:
        own = address_towards_master()
        _interface_by_world[world] = choose_interface(own, gather_objects(own))
    interface = _interface_by_world[world]
    if interface is None or os.environ.get(GLOO_INTERFACE):
        yield
        return
    os.environ[GLOO_INTERFACE] = interface
    try:
        yield
    finally:
        del os.environ[GLOO_INTERFACE]
