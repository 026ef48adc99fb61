import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeloom.simulator import InputError, Scenario, load_plan, make_plan, save_plan, simulate
from pipeloom.simulator.plan.plan_file import plan_from_dict, plan_to_dict
from tests.paths import TESTS
from tests.random_plans import random_plan
from tests.strategies import mutated

SAMPLES = TESTS / "samples/v1"


@pytest.mark.parametrize("seed", range(10))
def test_a_plan_survives_saving(seed, tmp_path):
    plan = random_plan(seed)
    save_plan(plan, tmp_path / "plan.json")
    loaded = load_plan(tmp_path / "plan.json")
    assert (loaded.programs, loaded.stages, loaded.scenario) == (
        plan.programs,
        plan.stages,
        plan.scenario,
    )


def test_a_plan_opens_without_the_files_that_it_was_made_from(tmp_path):
    files = {
        "model": ("config.json", '{"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2, '
                  '"n_positions": 32, "vocab_size": 99}'),
        "device": ("gpu.yaml", "base: h100\nmemory_gib: 7"),
        "schedule": ("own.csv", "0F0,0I0,0W0\n1F0,1B0\n"),
    }  # fmt: skip
    for name, text in files.values():
        (tmp_path / name).write_text(text)
    plan = make_plan(Scenario(**{key: tmp_path / name for key, (name, _) in files.items()}))
    save_plan(plan, tmp_path / "plan.json")
    for name, _ in files.values():
        (tmp_path / name).unlink()
    assert simulate(load_plan(tmp_path / "plan.json")).to_dict() == simulate(plan).to_dict()


def test_version_1_plans_still_open():
    given_costs = simulate(load_plan(SAMPLES / "plan-costs.json"))
    assert (given_costs.step_ms, given_costs.peak_memory_gib) == (14, [3, 1])
    overlapped = simulate(load_plan(SAMPLES / "plan-overlap.json"))
    assert overlapped.layer_split == [1, 1]
    assert overlapped.timeline.jobs[0][2].partner == (0, "F", 2)


def test_an_axis_that_a_stored_mesh_lacks_has_size_1():
    plan = make_plan(Scenario(model="tiny", pp=2, tp=2))
    document = plan_to_dict(plan)
    assert plan_from_dict(document | {"mesh": [["pp", 2], ["tp", 2]]}).programs == plan.programs
    for mesh in ([["pp", 2]], [["tp", 2], ["pp", 2]], [["pp", 2], ["dp", 2], ["tp", 2]]):
        with pytest.raises(InputError, match="mesh"):
            plan_from_dict(document | {"mesh": mesh})


def test_a_newer_version_is_refused():
    document = plan_to_dict(make_plan(Scenario())) | {"format_version": 3, "experts": 8}
    with pytest.raises(InputError, match=r"format version 3.*Upgrade"):
        plan_from_dict(document)


@settings(max_examples=300)
@given(
    st.data(),
    st.sampled_from(["v1/plan-costs.json", "v1/plan-overlap.json", "v2/plan-overlap.json"]),
)
def test_a_damaged_plan_is_refused_or_still_runs(data, name):
    document = data.draw(mutated(json.loads((SAMPLES.parent / name).read_text())))
    try:
        result = simulate(plan_from_dict(document))
    except InputError as refusal:
        assert str(refusal)
    else:
        assert sum(result.breakdown_ms.values()) == pytest.approx(result.step_ms)
