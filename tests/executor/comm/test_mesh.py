import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.comm.mesh import build_mesh, rank_grid
from pipeloom.simulator import Scenario, make_plan
from pipeloom.simulator.spec.mesh import Mesh
from tests.ranks import run_on_ranks


def _mesh_facts(setup):
    mesh = build_mesh(setup, timeout_s=77)
    groups = {axis: mesh.get_group(axis) for axis in ("pp", "dp", "tp")}
    backends = [group._get_backend(torch.device("cpu")) for group in groups.values()]
    other_order = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "pp"))
    return (
        {axis: dist.get_process_group_ranks(group) for axis, group in groups.items()},
        {backend.options._timeout.total_seconds() for backend in backends},
        rank_grid(setup, other_order).tolist(),
        mesh["tp"].size(),
    )


def test_every_group_has_the_timeout_and_tp_peers_are_neighbours():
    setup = make_plan(Scenario(pp=2, tp=2)).setup
    lines = {"pp": [1, 3], "dp": [3], "tp": [2, 3]}
    assert run_on_ranks(4, _mesh_facts, setup)[3] == (lines, {77}, [[[0, 2]], [[1, 3]]], 2)


def _sums_along(mesh, sets, grid):
    groups = Groups(mesh, torch.device("cpu"), 60, grid)
    found = []
    for axes in sets:
        own, bits = groups.along(axes), torch.tensor(1 << dist.get_rank())
        dist.all_reduce(bits, group=own.group)
        assert bits == sum(1 << rank for rank in own.ranks)
        assert own.ranks[own.position] == dist.get_rank()
        found.append(own.ranks)
    return found, groups.along(("dp", "cp")) is groups.along("cp"), str(groups)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 0, 2, 1]])
def test_a_new_axis_a_regrouping_and_a_set_of_axes_get_process_groups(order):
    mesh = Mesh([("pp", 1), ("dp", 1), ("cp", 2), ("tp", 2)])
    mesh = mesh.regroup(("dp", "cp", "tp"), "expert_dp", [("ep", 4)])
    sets = ["cp", "tp", ("cp", "tp"), "ep", "expert_dp"]
    a, b, c, d = order
    assert run_on_ranks(4, _sums_along, mesh, sets, torch.tensor(order))[d] == (
        [(b, d), (c, d), (a, b, c, d), (a, b, c, d), (d,)],
        True,
        f"rank {d} (cp 1, tp 1)",
    )
