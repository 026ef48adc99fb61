import pytest

from pipeloom.simulator import InputError, Scenario, make_plan, simulate
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Use, keys_for

MODEL = {"layers": 30, "hidden": 64, "heads": 4, "vocab": 100}


def resolved(**keys):
    return make_plan(Scenario(**keys)).scenario


def test_defaults():
    scenario = resolved(pp=3)
    assert (scenario.micro_batches, scenario.schedule, scenario.virtual_stages) == (12, "1F1B", 1)
    assert (scenario.costs.forward_ms, scenario.costs.p2p_ms) == (1, 0)
    assert resolved(model="llama3-8b").seq_len == 4096
    assert resolved(model="gpt2").seq_len == 1024
    assert [resolved(model="tiny", device=name).dtype for name in ("h100", "cpu")] == [
        "bf16",
        "fp32",
    ]


@pytest.mark.parametrize(
    "keys",
    [
        {"pp": 4, "schedule": "gpipe", "costs": {"backward_ms": [1, 2, 3, 4], "p2p_ms": 0.5}},
        {"pp": 2, "schedule": "zbv", "slow_ranks": {1: 2}, "slow_links": {0: 3}},
        {"pp": 2, "dp": 2, "zero": 1, "fp32_residual": True},
        {"pp": 2, "compile": True},
        {"pp": 2, "compile": True, "model": "tiny"},
        {"pp": 2, "dtype": "bf16", "costs": {"forward_ms": 3}},
        {"pp": 4, "model": MODEL, "tp": 2, "dp": 2, "global_batch_size": 12, "recompute": "FULL"},
        {"pp": 2, "model": "tiny", "device": "cpu", "costs": {"forward_ms": 2}, "seq_len": 16},
        {"pp": 2, "model": "tiny", "device": {"base": "h100", "memory_gib": 1}},
    ],
)
def test_a_resolved_scenario_is_valid_input_and_gives_the_same_result(keys):
    first = simulate(Scenario(**keys))
    assert simulate(Scenario(**first.scenario.to_dict())).to_dict() == first.to_dict()


@pytest.mark.parametrize("model", ["tiny", None])
def test_compile_is_noted_as_unpriced_and_written_only_when_it_is_on(model):
    eager, compiled = (simulate(Scenario(model=model, compile=on)) for on in (False, True))
    assert "compile" not in eager.scenario.to_dict() and not eager.notes
    assert compiled.scenario.compile and "compile" in compiled.notes[0]
    assert compiled.step_ms == eager.step_ms


def test_a_global_batch_that_does_not_divide_is_refused():
    with pytest.raises(
        InputError, match=r"32 is not a multiple of dp 23 × .* 1 = 23. Use 23 or 46"
    ):
        resolved(dp=23, global_batch_size=32)
    assert resolved(dp=2, micro_batch_size=4, global_batch_size=32).micro_batches == 4


@pytest.mark.parametrize(
    ("keys", "key", "message"),
    [
        ({"micro_batchs": 4}, "micro_batchs", "Did you mean 'micro_batches'"),
        ({"costs": {"forwrd_ms": 1}}, "costs.forwrd_ms", "Did you mean 'forward_ms'"),
        ({"costs": {"forward_ms": -1}}, "costs.forward_ms", "greater than or equal to 0"),
        ({"costs": {"p2p_ms": float("nan")}}, "costs.p2p_ms", "finite"),
        ({"costs": {"backward_ms": 2, "backward_input_ms": 1}}, "costs.backward_ms", "both halv"),
        ({"pp": 2, "costs": {"forward_ms": [1, 2, 3]}}, "costs.forward_ms", "3 entries.* 2 stages"),
        ({"pp": 2.5}, "pp", "integer"),
        ({"pp": True}, "pp", "number"),
        ({"schedule": "1F1C"}, "schedule", "Did you mean '1F1B'"),
        ({"schedule": "ZBV", "virtual_stages": 3}, "virtual_stages", "needs virtual_stages 2"),
        ({"pp": 2, "slow_ranks": {2: 1.5}}, "slow_ranks", "no rank 2"),
        ({"pp": 2, "slow_ranks": {1: 2, "1": 3}}, "slow_ranks", "twice"),
        ({"micro_batches": 3, "global_batch_size": 4}, "global_batch_size", "one of the two"),
        ({"costs": {}, "recompute": "full"}, "recompute", "cost model"),
        ({"flash_attention": False}, "flash_attention", "cost model"),
        ({"model": MODEL, "costs": {}, "gpus_per_node": 4}, "gpus_per_node", "cost model"),
        ({"model": MODEL, "tp": 3}, "tp", "3 does not divide the model's heads, 4"),
        ({"model": MODEL, "tp": 2, "seq_len": 7, "sequence_parallel": 1}, "seq_len", "tp 2 .* 7"),
        ({"model": MODEL, "pp": 4, "layer_split": [7] * 4}, "layer_split", "28.*30 layers"),
        ({"model": MODEL, "pp": 33}, "pp", "33 stages are too many for 30 layers"),
        ({"model": "gpt2", "seq_len": 2048}, "seq_len", "1024 positions"),
        ({"new_tokens": 4}, "new_tokens", "mode: inference"),
        ({"micro_batches": 1_000_000_000}, "micro_batches", "limit of 32,768"),
        ({"pp": 512, "micro_batches": 32_768}, "micro_batches", "limit of 4,000,000"),
    ],
)
def test_bad_input_is_refused_by_name(keys, key, message):
    with pytest.raises(InputError, match=message) as refusal:
        resolved(**keys)
    assert refusal.value.key == key


def test_a_list_per_stage_implies_the_stages_per_rank():
    assert resolved(pp=2, schedule="LoopedBFS", costs={"forward_ms": [1] * 6}).virtual_stages == 3


def test_replacing_one_batch_key_drops_the_other():
    scenario = Scenario(global_batch_size=8).replace(micro_batches=3)
    assert scenario.to_dict() == {"micro_batches": 3}


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        ({"pp": 2, "slow_links": {1: 5}}, "crosses link 1"),
        ({"recompute": "full"}, "not this prediction: recompute"),
        ({"model": "tiny", "zero": 1}, "zero: 1 has no effect while dp is 1"),
    ],
)
def test_a_setting_without_effect_is_pointed_out(keys, note):
    assert note in simulate(Scenario(**keys)).notes[0]


def test_every_key_reaches_the_setup():
    assert all(hasattr(resolve(Scenario()), key) for key in Scenario.model_fields)


def test_a_keys_mark_decides_where_it_is_refused():
    values = {"gpus_per_node": 4, "inter_node_gbit_s": 1, "prompt_len": 3, "new_tokens": 3}
    values |= {"framework": "nemo", "expert_imbalance": 2}
    for key in keys_for(Use.PRICING, Use.INFERENCE):
        with pytest.raises(InputError) as refusal:
            resolve(Scenario(**{key: values[key]}))
        assert refusal.value.key == key
