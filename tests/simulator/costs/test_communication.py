import itertools

import pytest

from pipeloom.simulator import Scenario
from pipeloom.simulator.costs.op import Exchange, Op
from pipeloom.simulator.costs.op_times import hardware_of, time_op, timed_stage_ops
from pipeloom.simulator.costs.topology import dp_group, pp_group, tp_group
from pipeloom.simulator.planning.drafts import draft_schedule
from pipeloom.simulator.spec.mesh import LAYER_GROUPS
from pipeloom.simulator.spec.models.lookup import find_model
from pipeloom.simulator.spec.models.parameters import parameter_count
from pipeloom.simulator.spec.resolver import resolve

# Without latency, a time is bytes over a rate: 100 GB/s inside a node and 10 GB/s between nodes.
DEVICE = {
    "base": "h100",
    "intra_node_gb_s": 100,
    "inter_node_gbit_s": 80,
    **dict.fromkeys(["intra_node_efficiency", "inter_node_efficiency"], 1),
    **dict.fromkeys(["intra_node_latency_us", "inter_node_latency_us"], 0),
}
INSIDE, BETWEEN = 1e8, 1e7  # Bytes per ms.
MESSAGE = 4096 * 4096 * 2
PARAMETERS = parameter_count(find_model("llama3-8b"))


def draft(**keys):
    return draft_schedule(resolve(Scenario(**{"model": "llama3-8b", "device": DEVICE} | keys)))


def test_each_group_gets_the_tier_of_its_worst_placed_members():
    device = DEVICE | {"inter_node_latency_us": 1}
    for pp, dp, tp, node in itertools.product([1, 3], [1, 2, 3, 5], [1, 2, 3, 4], [1, 4, 6, 8]):
        setup = resolve(
            Scenario(model="gpt2", device=device, pp=pp, dp=dp, tp=tp, gpus_per_node=node)
        )
        gpus = itertools.product(range(pp), range(dp), range(tp))
        nodes = {gpu: number // node for number, gpu in enumerate(gpus)}
        if tp > 1:
            crosses = any(nodes[p, d, t] != nodes[p, d, 0] for p, d, t in nodes)
            assert bool(tp_group(setup).latency_us) == crosses
        for rank in range(pp if dp > 1 else 0):
            crosses = any(nodes[rank, d, t] != nodes[rank, 0, t] for _, d, t in nodes)
            assert bool(dp_group(setup, rank).latency_us) == crosses
        for rank, other in itertools.permutations(range(pp), 2):
            crosses = any(nodes[rank, d, t] != nodes[other, d, t] for _, d, t in nodes)
            assert bool(pp_group(setup, rank, other).latency_us) == crosses


@pytest.mark.parametrize(
    ("keys", "axes", "size", "rate"),
    [
        ({"dp": 4}, "dp", 4, INSIDE),
        ({"dp": 4, "tp": 8}, "dp", 4, BETWEEN),
        ({"dp": 4, "tp": 8}, "tp", 8, INSIDE),
        ({"dp": 4, "tp": 8}, ("dp", "tp"), 32, 8 * BETWEEN),
        ({"pp": 3, "dp": 2, "tp": 4}, ("pp", "tp"), 12, 4 * BETWEEN),
    ],
)
def test_a_collective_op_is_priced_on_the_group_of_its_own_axes(keys, axes, size, rate):
    hardware = hardware_of(draft(**keys).setup)
    all_reduce = Exchange("all_reduce", axes, MESSAGE)
    ring_us = 1e3 * 2 * (size - 1) / size * MESSAGE / rate
    for op in (Op("all_reduce", (), collective=all_reduce), Op("loss", (), inner=(all_reduce,))):
        assert time_op(op, hardware).us == pytest.approx(ring_us)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_layouts_share_a_layers_price_only_if_its_groups_are_the_same(sequence_parallel):
    whole = draft(tp=4, dp=4, sequence_parallel=sequence_parallel)
    ops = [op for kind in "FB" for op, _, _ in timed_stage_ops(whole.setup, whole.stages[0], kind)]
    used = {each.axes for op in ops for each in (op.collective, *op.inner) if each}
    assert used and used <= set(LAYER_GROUPS)
    assert hardware_of(whole.setup) == hardware_of(draft(tp=4, pp=2).setup)
    assert hardware_of(whole.setup) != hardware_of(draft(tp=4, dp=4, gpus_per_node=6).setup)


@pytest.mark.parametrize(
    ("keys", "ms"),
    [
        ({"tp": 1}, MESSAGE / INSIDE),
        ({"tp": 1, "fp32_residual": True}, 2 * MESSAGE / INSIDE),
        ({"tp": 8, "scatter_gather": False}, MESSAGE / BETWEEN),
        ({"tp": 8}, MESSAGE / 8 / BETWEEN + MESSAGE * 7 / 8 / INSIDE),
        ({"tp": 8, "sequence_parallel": True}, MESSAGE / 8 / BETWEEN),
    ],
)
def test_a_transfer(keys, ms):
    assert draft(pp=2, **keys).costs.transfer_ms == pytest.approx((ms,))


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_layer_waits_for_two_ring_all_reduces_or_their_halves(sequence_parallel):
    stages = draft(pp=4, tp=4, layer_split="even", sequence_parallel=sequence_parallel).costs.stages
    all_reduce_ms = 2 * 3 / 4 * MESSAGE / INSIDE
    assert stages[1].jobs["F"].collective_ms == pytest.approx(8 * 2 * all_reduce_ms)


def test_weight_grad_hides_collectives_only_in_a_whole_backward():
    plain, hidden = (
        draft(pp=4, tp=2, layer_split="even", tp_overlap=policy).costs.stages[1].jobs
        for policy in ("none", "weight_grad")
    )
    assert [hidden[kind] for kind in "FIW"] == [plain[kind] for kind in "FIW"]
    assert plain["B"].ms == pytest.approx(plain["I"].ms + plain["W"].ms)
    assert 0 < hidden["B"].collective_ms < plain["B"].collective_ms / 2
    saved_ms = plain["B"].collective_ms - hidden["B"].collective_ms
    assert plain["B"].ms - hidden["B"].ms == pytest.approx(saved_ms)


@pytest.mark.parametrize("kind", "FBIW")
def test_a_job_takes_as_long_as_its_ops(kind):
    whole = draft(tp=8, tp_overlap="none", recompute="full", seq_len=512)
    ops_us = sum(us for _, us, _ in timed_stage_ops(whole.setup, whole.stages[0], kind))
    overhead_us = 0 if kind == "W" else whole.setup.device.job_overhead_us
    assert whole.costs.stages[0].jobs[kind].ms * 1e3 == pytest.approx(ops_us + overhead_us)


@pytest.mark.parametrize(("dp", "rate"), [(4, INSIDE), (32, 8 * BETWEEN)])
def test_gradients_are_reduced_in_fp32(dp, rate):
    [rank] = draft(dp=dp, dp_overlap=False).costs.ranks
    ring_ms = 2 * (dp - 1) / dp * 4 * PARAMETERS / rate
    assert rank.collective_ms["gradients"] == pytest.approx(ring_ms)
    [overlapped] = draft(dp=dp).costs.ranks
    assert 0.05 * ring_ms < overlapped.collective_ms["gradients"] < 0.9 * ring_ms


def test_zero_scatters_gradients_gathers_weights_and_shards_the_optimizer():
    [whole], [sharded] = (draft(dp=4, dp_overlap=False, zero=zero).costs.ranks for zero in (0, 1))
    all_reduce_ms = whole.collective_ms["gradients"]
    assert sharded.collective_ms["gradients"] == pytest.approx(all_reduce_ms / 2)
    assert sharded.collective_ms["parameters"] == pytest.approx(all_reduce_ms / 4)
    assert sharded.optimizer_ms == pytest.approx(whole.optimizer_ms / 4)


def test_a_tied_embedding_is_reduced_only_between_two_ranks():
    ranks = draft(model="gpt3-6.7b", pp=4).costs.ranks
    ms = 50257 * 4096 * 4 / INSIDE
    reduced = [rank.collective_ms.get("tied_embedding", 0) for rank in ranks]
    assert reduced == pytest.approx([ms, 0, 0, ms])
    v_shaped = draft(model="gpt3-6.7b", pp=4, schedule="ZBV").costs.ranks
    assert not any("tied_embedding" in rank.collective_ms for rank in v_shaped)


def test_the_gradient_norm_costs_latency_once_there_are_shards():
    [alone] = draft(device="h100").costs.ranks
    assert alone.collective_ms["grad_norm"] == 0
    assert 0 < draft(device="h100", pp=4, tp=8).costs.ranks[0].collective_ms["grad_norm"] < 1


def test_a_measured_optimizer_rate_replaces_the_formula():
    [rank] = draft(device=DEVICE | {"optimizer_ns_per_parameter": 2}).costs.ranks
    assert rank.optimizer_ms == pytest.approx(2 * PARAMETERS / 1e6)
