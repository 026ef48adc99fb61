import pytest

from pipeloom.simulator import (
    InputError,
    Scenario,
    load_plan,
    make_plan,
    save_plan,
    search,
    simulate,
)
from pipeloom.simulator.costs.ops import stage_ops
from pipeloom.simulator.costs.throughput import flops_per_token
from pipeloom.simulator.planning.planner import draft_of
from pipeloom.simulator.spec.lora import adapter_parameters

GIB = 2**30
# The count that peft prints for Llama 3 8B with rank 16 on every linear layer.
ADAPTERS = 41_943_040


def llama(**keys):
    return Scenario(**{"model": "llama3-8b", "seq_len": 2048, "lora_rank": 16} | keys)


def count_adapters(setup):
    return sum(adapter_parameters(setup.model, own, setup.lora) for own in setup.model.layer_specs)


@pytest.mark.parametrize(
    "keys, count",
    [
        ({}, ADAPTERS),
        ({"lora_targets": "all-linear"}, ADAPTERS),
        ({"lora_rank": 8, "lora_targets": "q_proj,v_proj"}, 3_407_872),
        ({"lora_rank": 8, "lora_targets": ["self_attn.v_proj", "q_proj"]}, 3_407_872),
    ],
)
def test_adapters_are_counted_as_peft_counts_them(keys, count):
    assert count_adapters(make_plan(llama(**keys)).setup) == count


@pytest.mark.parametrize("zero, gradient_shards, state_shards", [(0, 1, 1), (1, 1, 4), (3, 4, 4)])
def test_only_adapters_have_gradients_and_optimizer_state(zero, gradient_shards, state_shards):
    [rank] = draft_of(make_plan(llama(dp=4, zero=zero))).costs.ranks
    held = {name: gib * GIB for name, gib in rank.resident_gib.items()}
    assert held["weights"] == pytest.approx(2 * (8_030_261_248 + ADAPTERS) / gradient_shards)
    assert held["gradients"] == pytest.approx(4 * ADAPTERS / gradient_shards)
    assert held["optimizer_state"] == pytest.approx(12 * ADAPTERS / state_shards)
    assert held["gradient_scratch"] == 0


def test_w_jobs_and_the_steps_end_work_on_adapters_alone():
    keys = {"model": "gpt2", "seq_len": 1024, "pp": 2, "dp": 2, "schedule": "ZBH1"}
    plan, full = (make_plan(llama(**keys, lora_rank=rank)) for rank in (8, None))
    for stage in plan.stages:
        names = [op.name for op in stage_ops(plan.setup, stage, "W")]
        assert names == ["lora_weight_grad"] * 4 * len(stage.layers)
    assert "tied_embedding" in str(full.programs) and "tied_embedding" not in str(plan.programs)
    ours, theirs = (draft_of(each).costs.ranks[0] for each in (plan, full))
    assert ours.optimizer_ms < 0.02 * theirs.optimizer_ms


def test_mfu_counts_no_product_for_a_frozen_weights_gradient():
    setup = make_plan(llama()).setup
    matrices = 8_030_261_248 - 128_256 * 4096 - 65 * 4096
    saved = flops_per_token(setup.model, 2048) - flops_per_token(setup.model, 2048, setup.lora)
    assert saved == 2 * matrices - 6 * ADAPTERS


def test_a_saved_plan_keeps_lora(tmp_path):
    plan = make_plan(llama(pp=2, lora_alpha=32, lora_dropout=0.05, lora_targets="q_proj"))
    save_plan(plan, tmp_path / "plan.json")
    loaded = load_plan(tmp_path / "plan.json")
    assert loaded.scenario == plan.scenario and loaded.setup.lora_alpha == 32
    assert simulate(loaded).step_ms == simulate(plan).step_ms


def test_search_offers_only_layouts_that_lora_runs():
    found = search(Scenario(model="llama3-70b", lora_rank=16, global_batch_size=16), gpus=4)
    assert found.results
    for result in found.results:
        assert result.scenario.lora_rank == 16 and result.scenario.tp == 1 and result.fits


def test_a_target_that_is_not_priced_is_noted():
    [note] = make_plan(llama(lora_targets="q_proj,w1")).setup.pricing_notes
    assert note.startswith("No adapter is priced for w1:")


@pytest.mark.parametrize(
    "keys, problem",
    [
        ({"tp": 2}, "LoRA runs through transformers, and so without tp: 2"),
        ({"lora_rank": None, "lora_alpha": 8}, "lora_alpha applies only with lora_rank"),
        ({"lora_targets": ".*proj"}, "names of linear layers"),
        ({"lora_targets": []}, "names of linear layers"),
        ({"lora_dropout": 1}, "lora_dropout"),
        ({"model": None}, "lora_rank is read by the cost model"),
    ],
)
def test_bad_lora_settings_are_refused_by_name(keys, problem):
    with pytest.raises(InputError, match=problem):
        make_plan(llama(**keys))
