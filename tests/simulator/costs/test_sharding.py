import random

import pytest

from pipeloom.simulator import Scenario, make_plan, simulate
from pipeloom.simulator.base.errors import PlanError
from pipeloom.simulator.costs.blocks import block_costs
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.engine.simulation import run_engine
from pipeloom.simulator.plan.plan_file import plan_from_dict, plan_to_dict
from pipeloom.simulator.planning.drafts import draft_schedule
from pipeloom.simulator.searching.bounds import Priced
from pipeloom.simulator.searching.sheet import layout_bound
from pipeloom.simulator.spec.models.parameters import parameter_count
from pipeloom.simulator.spec.resolver import resolve

GIB = 2**30
STATE = ("weights", "gradients", "optimizer_state")
DENSE = {"layers": 12, "hidden": 768, "heads": 12, "vocab": 3000, "gated_mlp": True}
DENSE |= {"ffn_hidden": 1920, "tied_embeddings": False}
SPARSE = DENSE | {"experts": 6, "experts_per_token": 2, "expert_ffn_hidden": 480, "dense_layers": 6}
EXPERT_PARAMETERS = 6 * 6 * 3 * 768 * 480
BYTES_PER_MS = 1e7


def device(gb_s=10):
    """One link rate and no latency, so that a time is bytes over that rate."""
    return {
        "base": "h100",
        "gpus_per_node": 512,
        "intra_node_gb_s": gb_s,
        "intra_node_efficiency": 1,
        "intra_node_latency_us": 0,
        "overlap_slowdown": 0,
    }


def scenario(**keys):
    return Scenario(**{"model": DENSE, "device": device(), "pp": 1, "micro_batches": 3} | keys)


def draft(**keys):
    return draft_schedule(resolve(scenario(**keys)))


def state_bytes(priced):
    return GIB * sum(rank.resident_gib[part] for rank in priced.costs.ranks for part in STATE)


def exposed_ms(priced, rank=0):
    """Return what a step waits for its replicas."""
    costs = priced.costs
    in_jobs = sum(costs.stages[job.stage].jobs[job.kind].fsdp_ms for job in priced.jobs[rank])
    closing = costs.ranks[rank].collective_ms
    return in_jobs + closing.get("gradients", 0) + closing.get("parameters", 0)


@pytest.mark.parametrize(("zero", "gb"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.88)])
def test_the_state_is_that_of_the_zero_papers_first_table(zero, gb):
    # Rajbhandari et al., arXiv 1910.02054: 7.5B parameters on 64 GPUs, with 16-bit gradients.
    priced = draft(dp=64, zero=zero, grad_dtype="bf16")
    each = state_bytes(priced) / parameter_count(priced.setup.model)
    assert 7.5 * each == pytest.approx(gb, rel=0.005)


@pytest.mark.parametrize(("zero", "volume"), [(0, 2), (1, 2), (2, 2), (3, 3)])
def test_the_traffic_is_that_of_the_zero_paper(zero, volume):
    priced = draft(dp=6, zero=zero, grad_dtype="bf16", dp_overlap=False, micro_batches=1)
    moved = volume * 2 * parameter_count(priced.setup.model) * 5 / 6
    assert exposed_ms(priced) == pytest.approx(moved / BYTES_PER_MS)


@pytest.mark.parametrize("schedule", ["1F1B", "Interleaved1F1B", "ZBV"])
@pytest.mark.parametrize("recompute", ["none", "full"])
def test_under_a_pipeline_stage_3_pays_for_each_micro_batch_and_stage_2_once(schedule, recompute):
    keys = {"pp": 2, "dp": 3, "micro_batches": 6, "schedule": schedule, "recompute": recompute}
    for zero, each_bytes in ((2, 2 + 4), (3, 6 * (2 + 2 + 4))):
        priced = draft(zero=zero, dp_overlap=False, **keys)
        moved = each_bytes * parameter_count(priced.setup.model) * 2 / 3
        assert exposed_ms(priced, 0) + exposed_ms(priced, 1) == pytest.approx(moved / BYTES_PER_MS)


def test_reducing_once_a_step_keeps_whole_gradients():
    one, two = (state_bytes(draft(pp=2, dp=3, zero=zero)) for zero in (1, 2))
    assert one == two


@pytest.mark.parametrize(
    ("keys", "size"),
    [
        ({"dp": 5}, 2.4),
        ({"dp": 5, "pp": 2}, 2.4),
        ({"dp": 1}, 2),
        ({"dp": 5, "dtype": "fp32"}, 4.8),
    ],
)
def test_the_executor_keeps_the_shard_beside_the_whole_weight_at_stage_2(keys, size):
    def weights(**more):
        ranks = draft(**keys | more).costs.ranks
        return sum(rank.resident_gib["weights"] for rank in ranks)

    whole = 4 if "dtype" in keys else 2
    assert weights(zero=2, framework="pipeloom") == pytest.approx(weights(zero=0) * size / whole)
    assert weights(zero=2) == weights(zero=1, framework="pipeloom") == weights(zero=0)


def test_torchs_fsdp_keeps_no_16_bit_shard():
    priced = draft(dp=6, zero=3, framework="torchtitan")
    assert state_bytes(priced) == pytest.approx(16 / 6 * parameter_count(priced.setup.model))


@pytest.mark.parametrize("gb_s", [1, 20, 100, 3000])
def test_a_job_takes_as_long_as_two_streams_block_by_block(gb_s):
    priced = draft(model=SPARSE, device=device(gb_s), dp=3, zero=3)
    blocks = block_costs(priced.setup)
    held = [blocks.embedding, *blocks.layers, blocks.head]
    for kind, gathered, reduced in (("F", 2, 0), ("B", 2, 4), ("I", 2, 0), ("W", 0, 4)):
        order = held if kind == "F" else held[::-1]
        byte_ms = [block.parameters.total() * 2 / 3 / (gb_s * 1e6) for block in order]
        compute = link = gathered * byte_ms[0]
        for block, before, after in zip(order, [0, *byte_ms], [*byte_ms[1:], 0]):
            link = max(link, compute) + reduced * before + gathered * after
            compute = max(compute + block.jobs[kind].ms, link)
        waited = compute + reduced * byte_ms[-1] - sum(block.jobs[kind].ms for block in order)
        assert priced.costs.stages[0].jobs[kind].fsdp_ms == pytest.approx(waited)


def test_two_layers_are_held_whole():
    priced = draft(dp=3, zero=3)
    layer = (4 * 768 + 3 * 1920 + 2) * 768
    held = priced.costs.ranks[0].resident_gib
    assert held["gathered_weights"] * GIB == 2 * 2 * layer
    assert held["unsharded_gradients"] * GIB == (2 + 4) * layer


def test_one_replica_has_nothing_to_shard():
    whole, sharded = (simulate(scenario(zero=zero)) for zero in (0, 3))
    assert (whole.step_ms, whole.peak_memory_gib) == (sharded.step_ms, sharded.peak_memory_gib)


def test_each_parameter_goes_by_its_own_replicas():
    priced = draft(model=SPARSE, dp=3, cp=2, ep=3, zero=1, dp_overlap=False)
    dense, experts = parameter_count(priced.setup.model) - EXPERT_PARAMETERS, EXPERT_PARAMETERS / 3
    rank = priced.costs.ranks[0]
    assert rank.resident_gib["optimizer_state"] * GIB == pytest.approx(
        12 * (dense / 6 + experts / 2)
    )
    moved = 4 * (dense * 5 / 6 + experts / 2)
    assert rank.collective_ms["gradients"] == pytest.approx(moved / BYTES_PER_MS)


def test_experts_are_reduced_where_dense_weights_have_no_replicas():
    result = simulate(
        scenario(model=SPARSE, tp=2, expert_tp=1, sequence_parallel=True, dp_overlap=False)
    )
    assert result.breakdown_ms["gradients"] == pytest.approx(4 * EXPERT_PARAMETERS / BYTES_PER_MS)


def test_a_framework_may_hide_more_of_zero_1():
    keys = {"pp": 3, "dp": 3, "zero": 1, "schedule": "Interleaved1F1B", "virtual_stages": 2}
    switches = ("overlaps_weight_gather", "overlaps_across_stages")
    none, gather, both = (
        exposed_ms(draft(framework=dict.fromkeys(switches[:count], True), device=device(2), **keys))
        for count in range(3)
    )
    assert none > gather > both > 0


def test_a_plan_lists_the_collectives():
    def program(rank, **keys):
        keys = {"model": SPARSE, "pp": 2, "dp": 4, "ep": 2, "layer_split": "even"} | keys
        listed = plan_to_dict(make_plan(scenario(micro_batches=1, **keys)))["programs"][rank]
        return " ".join(
            action for action in listed if "SEND" not in action and "RECV" not in action
        )

    end = "grad_norm:all_reduce@pp optimizer"
    assert program(0, zero=3) == (
        f"unshard:all_gather@dp 0F0 unshard:all_gather@dp 0B0 reduce_grad:reduce_scatter@dp {end}"
    )
    assert "1B0 reduce_grad:reduce_scatter@dp reduce_grad:reduce_scatter@expert_dp" in program(
        1, zero=3
    )
    assert program(1, zero=2) == (
        f"1F0 1B0 gradients:reduce_scatter@dp expert_gradients:reduce_scatter@expert_dp {end} "
        "parameters:all_gather@dp expert_parameters:all_gather@expert_dp"
    )
    assert "expert" not in program(1, ep=1)


@pytest.mark.parametrize("action", ["unshard:all_gather@dp", "reduce_grad:reduce_scatter@dp"])
def test_the_checker_misses_an_action(action):
    stored = plan_to_dict(make_plan(scenario(pp=2, dp=2, zero=3, schedule="ZBV")))
    stored["programs"][1].remove(action)
    with pytest.raises(PlanError, match=f"rank 1 runs .* where zero 3 has {action}"):
        plan_from_dict(stored)


@pytest.mark.parametrize("seed", range(12))
def test_the_engine_the_scorer_and_the_bounds_agree(seed):
    dice = random.Random(seed)
    keys = dice.choice([{"cp": 2}, {"tp": 2}, {"model": SPARSE, "ep": 2}])
    keys |= {"schedule": dice.choice(["1F1B", "Interleaved1F1B", "ZBV", "DualPipeV"])}
    keys |= {"pp": 2, "dp": 4, "micro_batches": 6, "zero": 2 + (seed % 3 > 0)}
    keys |= {"device": device(dice.choice([5, 200])), "slow_ranks": {1: 1.5}}
    keys |= {"framework": "pipeloom"} if seed % 2 else {}
    priced = draft(**keys)
    plan = plan_from_dict(plan_to_dict(make_plan(scenario(**keys))))
    timeline = run_engine(plan, priced)
    assert timeline.step_ms == pytest.approx(score(priced))
    tighter = Priced(priced.setup, priced.stages, priced.costs, None)
    for bound in (layout_bound(priced.setup), tighter.schedule_bound(priced.setup.schedule)):
        assert bound.ms <= timeline.step_ms
        assert bound.gib <= max(timeline.peak_memory_gib)


def test_a_pair_keeps_its_gathers():
    keys = {"pp": 2, "tp": 2, "dp": 2, "micro_batches": 6, "schedule": "Eager1F1B"}
    keys |= {"tp_overlap": "paddle", "dp_overlap": False}
    whole, sharded = (simulate(scenario(zero=zero, **keys)).draft.costs for zero in (0, 3))
    job, pair = next(iter(sharded.pairs.items()))
    jobs = sharded.stages[job.stage].jobs
    assert pair.end_ms - whole.pairs[job].end_ms == pytest.approx(
        jobs["B"].fsdp_ms + jobs["F"].fsdp_ms
    )


@pytest.mark.parametrize(("gpus_per_node", "hides"), [(2, True), (8, False)])
def test_collectives_inside_a_node_hide_a_gather_between_nodes(gpus_per_node, hides):
    keys = {"tp": 2, "dp": 3, "zero": 3, "gpus_per_node": gpus_per_node, "inter_node_gbit_s": 1}
    priced = draft(device=device(1), **keys)
    job = priced.costs.stages[0].jobs["F"]
    serial = draft(device=device(1), dp_overlap=False, **keys).costs.stages[0].jobs["F"]
    assert (serial.ms - job.ms > job.collective_ms / 2) == hides
