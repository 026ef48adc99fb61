"""Recomputation of some parts of a layer, or of some layers of a stage."""

from itertools import combinations

import pytest

from pipeloom.simulator import (
    InputError,
    Scenario,
    compare,
    load_plan,
    make_plan,
    save_plan,
    simulate,
)
from pipeloom.simulator.costs.blocks import block_costs, stage_cost
from pipeloom.simulator.costs.op_times import timed_stage_ops
from pipeloom.simulator.costs.ops import stage_ops
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.schedules.stages import Stage, make_stages
from pipeloom.simulator.spec.resolver import resolve

LAYER = Stage(0, range(5, 6), False, False)


def ops(kind, **keys):
    return stage_ops(resolve(Scenario(**keys)), LAYER, kind)


def saved(**keys):
    return sum(op.saved_bytes for op in ops("F", **keys))


def redone(**keys):
    return [op for op in ops("B", **keys) if op.recomputed]


@pytest.mark.parametrize(
    ("parts", "per_sbh", "scores"),
    [
        ([], 34, 5),
        (["attention"], 34, 0),
        (["mlp"], 18, 5),
        (["norms"], 30, 5),
        ("mlp,norms", 14, 5),
    ],
)
def test_saved_bytes_follow_korthikantis_count(parts, per_sbh, scores):
    # Section 4.1: sbh (34 + 5as/h). The MLP's inner tensors are 16 sbh, a norm's output 2 sbh.
    s, h, a = 2048, 12288, 96
    got = saved(model="gpt3-175b", seq_len=s, flash_attention=False, recompute=parts)
    assert got == s * h * per_sbh + scores * a * s * s


def test_each_part_redoes_its_own_ops():
    def names(part, **keys):
        return [op.name for op in redone(recompute=[part], **keys)]

    assert names("mlp", model="llama3-8b") == ["up_proj", "activation", "down_proj"]
    assert names("norms", model="llama3-8b") == ["mlp_norm", "attention_norm"]
    assert names("attention", model="llama3-8b") == ["attention"]
    deepseek = {"model": "deepseek-v3", "dp": 8, "ep": 8}
    assert {"q_up_proj", "kv_up_proj", "attention"} <= {*names("attention", **deepseek)}
    assert names("experts", **deepseek).count("all_to_all") == 2
    assert names("mlp", **deepseek) == []  # This layer has experts.


@pytest.mark.parametrize("keys", [{}, {"tp": 2, "sequence_parallel": True}, {"fp8": True}])
def test_every_further_part_costs_time_and_saves_memory(keys):
    def cost(recompute):
        setup = resolve(Scenario(model="deepseek-v3", dp=8, ep=8, recompute=recompute, **keys))
        stage = stage_cost(block_costs(setup), Stage(0, range(2, 4), False, False))
        return stage.jobs["B"].ms, stage.activation_gib

    names = ("attention", "mlp", "experts", "norms")
    costs = {parts: cost(parts) for size in range(5) for parts in combinations(names, size)}
    costs[*names, "the rest"] = cost("full")
    for fewer, more in combinations(costs, 2):
        if {*fewer} < {*more}:
            assert costs[fewer][0] < costs[more][0] and costs[fewer][1] > costs[more][1], more


def test_torchtitans_selective_keeps_attention_and_every_other_matmul():
    # Of wq, wk, wv, wo, w1, w3 and w2, it computes wk, wo and w3 again.
    keys = {"model": "llama3-8b", "seq_len": 1000, "framework": "torchtitan"}
    keys["recompute"] = "selective"
    assert sum(op.flops for op in redone(**keys)) == pytest.approx(
        2 * 1000 * 4096 * (1024 + 4096 + 14336)
    )
    layer_input = q = attention = w2 = 4096
    assert saved(**keys) == 2 * 1000 * (layer_input + q + 1024 + attention + 14336 + w2)


@pytest.mark.parametrize(
    "typed", ["attention,mlp", " MLP, Attention", "[mlp, attention]", ["mlp", "core-attn", "mlp"]]
)
def test_parts_read_alike_in_any_order_or_spelling(typed):
    assert Scenario(recompute=typed).recompute == ("attention", "mlp")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"recompute": "atention"}, "attention"),
        ({"recompute": ["full", "mlp"]}, "full stands alone"),
        ({"recompute": ["experts"]}, "no experts"),
        ({"recompute": ["mlp"], "model": "mixtral-8x7b"}, "no dense MLP"),
        ({"recompute_layers": 2}, "only with recompute: full"),
        ({"recompute": "full", "recompute_layers": "1,2,3"}, "3 entries, but there are 2 stages"),
        ({"recompute": "full", "recompute_layers": 33}, "the model's 32 layers"),
    ],
)
def test_what_cannot_be_recomputed_is_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        resolve(Scenario(**{"model": "llama3-8b", "pp": 2} | keys))


def test_no_layers_is_none_and_all_layers_is_full():
    def figures(**keys):
        result = simulate(Scenario(model="llama3-8b", pp=4, dp=2, zero=1, **keys))
        return result.step_ms, result.peak_memory_gib

    assert figures(recompute="full", recompute_layers=0) == figures()
    assert figures(recompute="full", recompute_layers=32) == figures(recompute="full")


def test_each_stage_recomputes_its_own_first_layers(tmp_path):
    keys = {"model": "gpt3-6.7b", "pp": 2, "tp": 2, "layer_split": "even", "schedule": "Eager1F1B"}
    scenario = Scenario(recompute="full", recompute_layers="3,0", tp_overlap="paddle", **keys)
    plan = make_plan(scenario)
    for stage, cost, count in zip(plan.stages, simulate(plan).draft.costs.stages, (3, 0)):
        timed = timed_stage_ops(plan.setup, stage, "B")
        assert [one.op for one in timed] == [*stage_ops(plan.setup, stage, "B")]
        assert [one.op.name for one in timed].count("qkv_proj") == count
        again_us = sum(us for op, us, _ in timed if op.recomputed and not op.collective)
        assert cost.jobs["B"].recompute_ms == pytest.approx(again_us / 1e3)
    save_plan(plan, tmp_path / "plan.json")
    assert load_plan(tmp_path / "plan.json").pairs == plan.pairs != {}
    assert [r.schedule for r in compare(scenario, ["1F1B", "ZBV"]).results] == ["1F1B"]


@pytest.mark.parametrize(
    "keys",
    [
        {"model": "llama3-8b", "recompute": "full", "recompute_layers": [6, 2, 0]},
        {"model": "deepseek-v3", "dp": 8, "ep": 8},  # Three dense layers, and MTP in the head.
    ],
)
def test_no_split_has_a_faster_slowest_stage(keys):
    draft = make_draft(resolve(Scenario(pp=3, micro_batches=1, **keys)))
    blocks, layers = block_costs(draft.setup), draft.setup.model.layers

    def slowest_ms(stages):
        return max(sum(stage_cost(blocks, each).jobs[kind].ms for kind in "FB") for each in stages)

    splits = ((a, b - a, layers - b) for a, b in combinations(range(layers + 1), 2))
    least_ms = min(slowest_ms(make_stages(range(3), split)) for split in splits)
    assert slowest_ms(draft.stages) == pytest.approx(least_ms)
