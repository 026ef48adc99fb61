"""Each check on real ranks, with and without the fault that it is there to find."""

import time
from collections import Counter
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from pipeloom.executor.comm.mesh import Backend
from pipeloom.executor.doctor import overlap, step
from pipeloom.executor.doctor.cluster import Cluster, RankInfo
from pipeloom.executor.doctor.environment import check_backend, check_versions
from pipeloom.executor.doctor.gradients import check_gradients
from pipeloom.executor.doctor.links import check_links
from pipeloom.executor.doctor.pairs import Peer, pairs_by_tier, rounds_of
from pipeloom.executor.doctor.plans import gradient_scenarios, step_scenario
from pipeloom.executor.launch import World
from pipeloom.executor.runtime.pipeline import Pipeline
from pipeloom.simulator import make_plan
from tests.ranks import run_on_ranks

GLOO = Backend("gloo", torch.device("cpu"), "a test says so")


def _infos(nodes, **changes):
    versions = {"torch": "2.13.0"}
    return [RankInfo(f"host{node}", node, 64, versions, "cpu", **changes) for node in nodes]


def _cluster(nodes=None, seconds=600, **changes):
    size = dist.get_world_size()
    world = World(dist.get_rank(), size, GLOO)
    return Cluster(world, _infos(nodes or [0] * size, **changes), seconds)


def test_a_rank_with_other_versions_or_no_gpu_is_named():
    ranks = _infos([0, 0, 2, 2], gpu="H100")
    cluster = Cluster(World(0, 4, GLOO), ranks, 60)
    assert check_versions(cluster).ok and check_backend(cluster).ok
    assert "gloo, because a test says so" in check_backend(cluster).detail
    ranks[3] = ranks[3]._replace(versions={"torch": "2.11.0"}, gpu=None)
    versions, backend = check_versions(cluster), check_backend(cluster)
    assert not versions.ok and "rank 3 on host2 has torch 2.11.0" in versions.detail
    assert not backend.ok and "rank 3 on host2 has no GPU" in backend.detail


@pytest.mark.parametrize(("nodes", "each"), [(1, 8), (2, 8), (3, 5), (64, 8), (511, 1), (7, 72)])
def test_the_rounds_of_links_do_not_grow_with_the_cluster(nodes, each):
    node_of = [node * each for node in range(nodes) for _ in range(each)]
    for tier, pairs in pairs_by_tier(node_of).items():
        assert {node_of[a] == node_of[b] for a, b in pairs} == {tier == "inside a node"}
        assert {rank for pair in pairs for rank in pair} == set(range(nodes * each))
        rounds = rounds_of(pairs)
        assert len(rounds) <= 7
        assert sorted(pair for together in rounds for pair in together) == pairs
        for together in rounds:
            assert max(Counter(rank for pair in together for rank in pair).values()) == 1


def _links(nodes, delay_ms, seconds=600):
    """Real messages, with a clock that gives a round trip 20 ms and what `delay_ms` adds."""
    calls = count()

    def time_ms(peer, work):
        work()
        pair = tuple(sorted((dist.get_rank(), peer.rank)))
        return peer._larger(20.0 + delay_ms(pair, next(calls)))

    with patch.object(Peer, "time_ms", time_ms), patch(f"{check_links.__module__}._REPEATS", 2):
        return {check.name: check for check in check_links(_cluster(nodes, seconds))}


def _link_cases():
    one, two = [0] * 4, [0, 0, 2, 2]
    found = {
        "slow link": _links(one, lambda pair, _: 200 * (pair == (1, 3))),
        "slow rank": _links(one, lambda pair, _: 200 * (2 in pair)),
        "slow network": _links(two, lambda pair, _: 200 * (pair[1] - pair[0] == 2)),
        "slow cable": _links(two, lambda pair, _: 200 * (pair == (1, 3))),
        # The first pass takes 16 timings on each rank.
        "passing noise": _links(one, lambda pair, call: 200 * (pair == (1, 3) and call < 16)),
        "lasting noise": _links(one, lambda pair, call: 200 * (pair == (1, 3) or call >= 16)),
        "no time": _links(one, lambda pair, _: 200 * (pair == (1, 3)), seconds=0),
    }
    receive = dist.recv

    def damaging(tensor, source):
        receive(tensor, source)
        if (dist.get_rank(), source) == (3, 0) and len(tensor) > 1:
            tensor[-1] += 1

    with patch.object(dist, "recv", damaging):
        return found | {"damage": _links(one, lambda *_: 0)}


@pytest.fixture(scope="module")
def links():
    first, *others = run_on_ranks(4, _link_cases)
    assert all(other == first for other in others)
    return first


def test_a_slow_link_or_rank_is_named(links):
    link, rank = (links[case]["links inside a node"] for case in ("slow link", "slow rank"))
    assert not link.ok and "Slow: rank 1 ↔ rank 3 at 0.00953 GB/s. Compare" in link.detail
    assert "usually 0.105 GB/s" in link.detail
    assert not rank.ok and "All links of rank 2 are slow" in rank.detail


def test_links_between_nodes_are_compared_with_each_other(links):
    assert [check.ok for check in links["slow network"].values()] == [True, True]
    inside, between = links["slow cable"].values()
    assert inside.ok and not between.ok and between.name == "links between nodes"
    assert "Slow: rank 1 on host0 ↔ rank 3 on host2" in between.detail


def test_noise_is_no_slow_link(links):
    for case in ("passing noise", "lasting noise"):
        assert links[case]["links inside a node"].detail.endswith("None is slow.")
    hurried = links["no time"]["links inside a node"]
    assert hurried.ok and not hurried.judged and "rank 1 ↔ rank 3" in hurried.detail


def test_a_link_that_changes_data_fails(links):
    check = links["damage"]["links inside a node"]
    assert not check.ok and "Data arrived changed: rank 0 ↔ rank 3." in check.detail


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 6, 7, 8, 9, 13, 17, 24, 35, 509, 512])
def test_any_number_of_ranks_has_small_plans(ranks):
    scenarios = gradient_scenarios(ranks, on_gpus=True)
    assert "split backward" in scenarios
    assert ("dp" in scenarios) == ("ZeRO" in scenarios) == (ranks > 1)
    assert ("mixed" in scenarios) == any(ranks % factor == 0 for factor in range(2, ranks))
    for scenario in scenarios.values():
        setup = make_plan(scenario).setup
        assert setup.gpus == ranks and setup.global_batch_size <= max(64, ranks)
    assert make_plan(step_scenario(ranks, "h100", on_gpus=True)).setup.gpus == ranks


def _gradients():
    scenario, true_step = gradient_scenarios(4, on_gpus=False)["mixed"], Pipeline.step

    def wrong_step(pipeline, *args, **kwargs):
        loss = true_step(pipeline, *args, **kwargs)
        if dist.get_rank() == 3:
            pipeline.stages[1].get_parameter("final_norm.weight").grad[0] += 0.01
        return loss

    right = check_gradients(_cluster(), "mixed", scenario)
    with patch.object(Pipeline, "step", wrong_step):
        return right, check_gradients(_cluster(), "mixed", scenario)


def test_one_wrong_gradient_on_one_rank_fails():
    right, wrong = run_on_ranks(4, _gradients)[0]
    assert right.ok and right.detail.startswith("pp 2 × tp 2, ZBH1")
    assert not wrong.ok and "The worst is final_norm.weight. Do not train" in wrong.detail


def _overlap(hides, obstacle=None, **changes):
    """A transfer takes 10 ms and a matmul 1 ms, on a clock of our own."""
    clock = SimpleNamespace(ms=0.0)

    def post(*_):
        arrival_ms = clock.ms + 10

        def wait():
            clock.ms = max(clock.ms, arrival_ms)

        if not hides:
            wait()
        return [SimpleNamespace(wait=wait)]

    def time_ms(_, work):
        clock.ms = 0.0
        work()
        return clock.ms

    with (
        patch.object(overlap.Transport, "post", post),
        patch.object(Peer, "time_ms", time_ms),
        patch.object(torch, "mm", lambda *_, out: setattr(clock, "ms", clock.ms + 1)),
        patch.object(Cluster, "lacks_cores", return_value=obstacle),
    ):
        [check] = overlap.check_overlap(_cluster(**changes))
    return check


def _overlap_cases():
    shared = _overlap(False, gpu="H100", gpu_uuid="the same")
    return _overlap(True), _overlap(False), _overlap(False, "the cores are busy"), shared


def test_a_transfer_that_does_not_hide_fails_only_where_it_could():
    hidden, serial, busy, shared = run_on_ranks(3, _overlap_cases)[2]
    assert hidden.ok and hidden.judged and "100% of the transfer is hidden" in hidden.detail
    assert not serial.ok and "both at once 30 ms: 0% of" in serial.detail
    assert "p2p_overlap: false" in serial.advice
    assert busy.ok and not busy.judged and "the cores are busy" in busy.detail
    assert shared.ok and not shared.judged


def _step(measured_ms, obstacle=None):
    with (
        patch.object(step, "_predicted_ms", return_value=100.0),
        patch.object(step, "_measured_ms", side_effect=measured_ms),
        patch.object(Cluster, "lacks_cores", return_value=obstacle),
    ):
        return step.check_step(_cluster())


def _step_cases():
    return _step([110]), _step([400, 110]), _step([400, 400]), _step([400], "the cores are busy")


def test_a_step_far_from_its_prediction_fails_only_twice_on_a_quiet_machine():
    near, once, twice, busy = run_on_ranks(1, _step_cases)[0]
    assert near.ok and near.judged and "measured 110 ms; predicted 100 ms" in near.detail
    assert once == near
    assert not twice.ok and "pipeloom analyze" in twice.advice
    assert busy.ok and not busy.judged


def _cores():
    cluster = _cluster()
    with patch.object(time, "thread_time", return_value=0.0):  # As if it never got a core.
        starved = cluster.lacks_cores(threads=1)
    cluster.ranks[:] = [rank._replace(cores=2) for rank in cluster.ranks]
    return starved, cluster.lacks_cores(threads=2)


def test_too_few_cores_and_busy_cores_are_noticed():
    starved, few = run_on_ranks(2, _cores)[0]
    assert "busy with other work" in starved
    assert few == "2 ranks share 2 cores"
