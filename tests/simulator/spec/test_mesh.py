import pickle
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import combinations, product

import pytest

from pipeloom.simulator import InputError, Scenario
from pipeloom.simulator.costs.topology import axis_group
from pipeloom.simulator.spec.mesh import Mesh, ranks_per_node
from pipeloom.simulator.spec.resolver import resolve

DENSE, EXPERT = ("pp", "dp", "cp", "tp"), ("pp", "expert_dp", "ep", "expert_tp")
LAYOUTS = [
    {"pp": 2, "dp": 3, "cp": 2, "tp": 2, "expert_dp": 2, "ep": 6, "expert_tp": 1},
    {"pp": 3, "dp": 2, "cp": 3, "tp": 2, "expert_dp": 2, "ep": 2, "expert_tp": 3},
    {"pp": 1, "dp": 5, "cp": 1, "tp": 3, "expert_dp": 1, "ep": 5, "expert_tp": 3},
    {"pp": 2, "dp": 2, "cp": 2, "tp": 4, "expert_dp": 2, "ep": 4, "expert_tp": 2},
]


def enumerated(sizes):
    """Yield each set of axes with its groups, from a list of every rank's coordinates."""
    for names in (DENSE, EXPERT):
        places = list(product(*(range(sizes[name]) for name in names)))
        for axes in (axes for count in (1, 2, 3, 4) for axes in combinations(names, count)):
            groups = defaultdict(list)
            for rank, place in enumerate(places):
                others = tuple(at for name, at in zip(names, place) if name not in axes)
                groups[others].append(rank)
            yield axes, list(groups.values())


def fewest_on_a_node(groups, node):
    return min(min(Counter(rank // node for rank in group).values()) for group in groups)


@pytest.mark.parametrize("sizes", LAYOUTS)
def test_any_set_of_axes_has_the_groups_that_enumeration_finds(sizes):
    mesh = pickle.loads(pickle.dumps(Mesh.of(sizes | {"expert_dp": None})))
    assert {axis: mesh.size(axis) for axis in mesh.names} == sizes
    for axes, groups in enumerated(sizes):
        assert mesh.groups(axes) == mesh.groups(axes[::-1]) == groups
        assert mesh.size(axes) == len(groups[0])
        assert all(mesh.group(axes, rank) == group for group in groups for rank in group)


@pytest.mark.parametrize("sizes", LAYOUTS)
def test_a_group_leaves_its_node_when_enumeration_says_so(sizes):
    mesh = Mesh.of(sizes)
    width = mesh.size() // sizes["pp"]
    for (axes, groups), node in product(enumerated(sizes), (1, 4, 6, 8, 72)):
        for pp_rank in [None] if "pp" in axes else [None, *range(sizes["pp"])]:
            own = [group for group in groups if pp_rank in (None, group[0] // width)]
            fewest, size = fewest_on_a_node(own, node), len(own[0])
            members = mesh.members_per_node(axes, node, pp_rank)
            assert 1 <= members <= fewest
            assert (members == size) == (fewest == size)


def test_nodes_hold_exactly_the_predicted_members_at_powers_of_two():
    sizes = LAYOUTS[-1]
    for (axes, groups), node in product(enumerated(sizes), (2, 4, 8, 16)):
        assert Mesh.of(sizes).members_per_node(axes, node) == fewest_on_a_node(groups, node)


def test_a_new_axis_adds_gpus_and_gets_its_own_links():
    device = {"base": "h100", "inter_node_gbit_s": 80, "inter_node_efficiency": 1}
    setup = resolve(Scenario(model="gpt2", device=device, pp=2, dp=4, tp=2))
    setup = replace(setup, cp=2, ep=16, expert_tp=1)
    assert (setup.gpus, str(setup.mesh)) == (32, "pp 2 × dp 4 × cp 2 × tp 2")
    assert setup.mesh.rank_name(22) == "rank 22 (pp 1, dp 1, cp 1, tp 0)"
    assert axis_group(setup, "cp") == axis_group(setup, "tp")  # Pairs inside a node.
    # Each member on a node brings its own 10 GB/s.
    for axes, size, on_a_node in [("dp", 4, 2), (("dp", "cp"), 8, 4), ("ep", 16, 8)]:
        group = axis_group(setup, axes)
        assert (group.size, group.bytes_per_us) == (size, on_a_node * 1e4)


def test_a_regrouping_that_does_not_fit_is_refused_with_its_arithmetic():
    with pytest.raises(InputError, match="ep 4 × expert_tp 2 does not divide dp 3 × tp 2"):
        Mesh.of({"dp": 3, "tp": 2, "ep": 4})


def test_axes_that_cut_the_same_ranks_in_two_ways_form_no_group():
    with pytest.raises(ValueError, match="overlap"):
        Mesh.of(LAYOUTS[0]).groups(("tp", "ep"))


def test_a_stored_mesh_has_size_1_along_an_axis_that_it_lacks():
    stored = [("pp", 2), ("dp", 1), ("tp", 4)]
    assert Mesh.of(dict(stored)).matches(stored)
    assert not Mesh.of(dict(stored, cp=2)).matches(stored)
    assert not Mesh.of(dict(stored)).matches(stored[::-1])


def test_a_rank_of_a_plain_pipeline_is_named_without_coordinates():
    assert Mesh.of({"pp": 4}).rank_name(3) == "rank 3"
    assert Mesh.of({"pp": 2, "tp": 2}).rank_name(1, world_rank=2) == "rank 2 (pp 0, tp 1)"


def test_every_node_takes_as_many_ranks():
    assert [ranks_per_node(ranks, 8) for ranks in (3, 8, 12, 11, 64)] == [3, 8, 6, 1, 8]
