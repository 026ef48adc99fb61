import json

import pytest

from pipeloom.simulator import InputError, Scenario, load_plan, make_plan, save_plan, simulate
from pipeloom.simulator.spec.framework import framework_names, framework_to_dict, load_framework
from pipeloom.simulator.spec.framework_limits import MEGATRON, limits_of
from pipeloom.simulator.spec.resolver import resolve
from tests.paths import ROOT

SAMPLES = ROOT / "tests/samples"


@pytest.mark.parametrize("name", framework_names())
def test_a_preset_prices_a_model_and_survives_being_stored(name):
    framework = load_framework(name.upper())
    stored = load_framework(json.loads(json.dumps(framework_to_dict(framework))))
    assert (stored, hash(stored), framework.name) == (framework, hash(framework), name)
    result = simulate(Scenario(model="gpt3-6.7b", framework=name, pp=2))
    assert 0.1 < result.mfu < 0.8
    assert result.to_dict()["scenario"].get("framework", "megatron") == name


def test_a_version_1_file_opens_and_a_newer_one_is_refused():
    sample = SAMPLES / "v1/framework.json"
    framework = load_framework(str(sample))
    assert (framework.name, framework.attention_speed, framework.fused) == ("ours", 0.7, ("loss",))
    with pytest.raises(InputError, match="format version 2"):
        load_framework(json.loads(sample.read_text()) | {"format_version": 2})


def test_a_file_changes_only_the_keys_that_it_gives(tmp_path):
    (tmp_path / "mine.yaml").write_text("Base: NeMo\nhost-cost: 0.25\nFused: [Norms, loss]\n")
    changes = {"host_cost": 0.25, "fused": ["loss", "norms"]}
    found = load_framework(str(tmp_path / "mine.yaml"))
    assert framework_to_dict(found) == framework_to_dict(load_framework("nemo")) | changes


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("neemo", "neither a preset nor a file.*nemo"),
        ({"base": "h100"}, "unknown preset 'h100'"),
        ({"host_costs": 2}, "unknown key 'host_costs'.*host_cost"),
        ({"matmul_speed": 0}, "matmul_speed"),
        ({"fused": ["gelu"]}, "fused"),
        ({"schedules": ["2F2B"]}, "unknown name '2F2B'"),
    ],
)
def test_a_bad_framework_is_refused_with_the_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        simulate(Scenario(model="tiny", framework=source))


def test_a_plan_opens_without_its_framework_file(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text('base = "torchtitan"\nhost_cost = 3\n')
    plan = make_plan(Scenario(model="tiny", pp=2, framework=file))
    save_plan(plan, tmp_path / "plan.json")
    file.unlink()
    assert simulate(load_plan(tmp_path / "plan.json")).to_dict() == simulate(plan).to_dict()


def test_a_plan_that_names_no_framework_means_megatron():
    assert load_plan(SAMPLES / "v1/plan-overlap.json").setup.framework == load_framework("megatron")


def test_a_file_says_which_schedules_its_framework_runs():
    limits = limits_of(load_framework({"base": "nemo", "name": "ours", "schedules": ["zbv"]}))
    setup = resolve(Scenario(model="tiny", pp=2))
    assert limits.order_refusal(setup) == "ours has no 1F1B schedule. It runs ZBV."
    assert limits.order_refusal(resolve(Scenario(model="tiny", pp=2, schedule="ZBV"))) is None


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"cp": 2, "seq_len": 8192}, {"cp_exchange": "all_to_all"}),
        ({"tp": 2, "tp_overlap": "pipelined"}, {"sequence_parallel": True}),
    ],
)
def test_megatron_refuses_what_transformer_engine_cannot_run(keys, remedy):
    scenario = Scenario(model="mistral-7b", **keys)
    assert next(iter(remedy)) in MEGATRON.refusal(resolve(scenario))
    assert MEGATRON.refusal(resolve(scenario.replace(**remedy))) is None
