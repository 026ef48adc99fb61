import json

import pytest

from pipeloom.simulator import InputError, Scenario, load_scenario, simulate
from pipeloom.simulator.costs.op_times import timed_stage_ops
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.device import device_names, device_to_dict, load_device
from pipeloom.simulator.spec.resolver import resolve
from tests.paths import ROOT

SAMPLE = ROOT / "tests/samples/v1/device.json"
LINKS = {"memory_gib": 8, "intra_node_gb_s": 10, "inter_node_gbit_s": 10}


def forward_times(scenario):
    timed = timed_stage_ops(resolve(scenario), Stage(0, range(1), False, False), "F")
    return {op.name: (us, source) for op, us, source in timed}


@pytest.mark.parametrize("name", [*device_names(), "paddle-gpt3"])
def test_a_preset_prices_a_model_and_survives_being_stored(name):
    device = load_device(name.upper())
    stored = load_device(json.loads(json.dumps(device_to_dict(device))))
    assert (stored, hash(stored), device.name) == (device, hash(device), name)
    assert 0 < simulate(Scenario(model="gpt3-6.7b", device=name, pp=2)).mfu < 0.8


def test_newer_gpus_are_faster():
    names = ["v100", "a100-40gb", "a100-80gb", "h100", "h200", "b200"]
    steps = [simulate(Scenario(model="llama3-70b", device=name, pp=2)).step_ms for name in names]
    assert steps == sorted(set(steps), reverse=True)


def test_a_version_1_file_opens_and_a_newer_one_is_refused():
    assert forward_times(Scenario(model="tiny", device=SAMPLE))["qkv_proj"] == (31.5, "shape_entry")
    with pytest.raises(InputError, match="format version 2"):
        load_device(json.loads(SAMPLE.read_text()) | {"format_version": 2})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mine.yaml", "Base: H100\nmemory-gib: 94\nops:\n  - {op: softmax, us: 7}\n"),
        ("mine.toml", 'base = "h100"\nmemory_gib = 94\n[[ops]]\nop = "softmax"\nus = 7\n'),
    ],
)
def test_a_handwritten_file_starts_from_a_preset(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    changes = {"memory_gib": 94, "ops": [{"op": "softmax", "us": 7}]}
    expected = device_to_dict(load_device("h100")) | changes
    assert device_to_dict(load_device(str(tmp_path / name))) == expected


def test_entries_join_those_of_the_base():
    device = {"base": "paddle-gpt3", "ops": [{"op": "mlp_norm", "us": 1}]}
    times = forward_times(Scenario(model="tiny", device=device))
    assert (times["mlp_norm"][0], times["attention_norm"][0]) == (1, 55)


def test_an_op_is_looked_up_by_shape_then_by_name_then_by_formula():
    entries = [
        {"op": "qkv_proj", "us": 1},
        {"op": "qkv_proj", "shape": [1, 128, 128, 384], "us": 2},
        {"op": "qkv_proj", "shape": [1, 128, 128, 384], "dtype": "fp32", "us": 3},
    ]
    scenario = Scenario(model="tiny", device={"base": "h100", "ops": entries})
    assert forward_times(scenario)["qkv_proj"] == (2, "shape_entry")
    assert forward_times(scenario.replace(dtype="fp32"))["qkv_proj"] == (3, "shape_entry")
    assert forward_times(scenario.replace(seq_len=64))["qkv_proj"] == (1, "op_entry")
    sources = simulate(scenario).to_dict()["cost_sources"]
    assert (sources["qkv_proj"], sources["out_proj"]) == ("shape_entry", "formula")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"device": LINKS}, "embedding has no cost"),
        ({"device": LINKS | {"memory_gb_s": 100}}, "qkv_proj has no cost"),
        ({"device": "v100", "dtype": "bf16"}, "v100 has no bf16"),
    ],
)
def test_an_op_without_a_cost_is_an_error(keys, message):
    with pytest.raises(InputError, match=message):
        simulate(Scenario(model="tiny", **keys))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("h1000", "Did you mean 'h100'"),
        ({"base": "./other.yaml"}, "unknown preset"),
        ({"base": "h100", "matmul_eficiency": 0.5}, "Did you mean 'matmul_efficiency'"),
        ({"base": "h100", "matmul_efficiency": 70}, "matmul_efficiency"),
        ({"base": "h100", "ops": [{"op": "sofmax", "us": 1}]}, "Did you mean 'softmax'"),
        ({"base": "h100", "ops": [{"op": "softmax", "us": -1}]}, "ops.0.us"),
        ({"base": "h100", "ops": [{"op": "loss", "us": 1}] * 2}, "loss is given twice"),
        ({"name": "bare"}, "'memory_gib' is required"),
    ],
)
def test_a_bad_device_is_refused_by_name(source, message):
    with pytest.raises(InputError, match=message):
        load_device(source)


def test_the_paddle_example_is_priced_by_paddles_map():
    times = forward_times(load_scenario(ROOT / "examples/gpt3-6.7b-paddle.yaml"))
    assert times["qkv_proj"] == (399, "shape_entry")
    assert times["all_reduce"] == (400, "op_entry")
    assert [name for name, (_, source) in times.items() if source == "formula"] == ["up_proj"]
