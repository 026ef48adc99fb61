import pytest

from pipeloom.simulator import InputError, Scenario, diff, make_plan, simulate

A = Scenario(model="llama3-8b", tp=2, pp=2, dp=2, global_batch_size=16)


@pytest.mark.parametrize(
    "changes",
    [
        {"recompute": "full"},
        {"tp": 4, "dp": 1},
        {"zero": 3},
        {"schedule": "ZBV", "tp_overlap": "best"},
        {"model": "qwen3-30b-a3b", "ep": 2},
    ],
)
def test_the_parts_sum_to_the_differences(changes):
    found = diff(A, A.replace(**changes)).to_dict()
    a, b = found["a"], found["b"]
    assert {key: values["b"] for key, values in found["changes"].items()} == changes
    assert sum(found["parts_ms"].values()) == pytest.approx(b["step_ms"] - a["step_ms"], abs=1e-6)
    peaks = max(a["peak_memory_gib"]), max(b["peak_memory_gib"])
    assert sum(found["parts_gib"].values()) == pytest.approx(peaks[1] - peaks[0], abs=1e-6)
    assert min(found["memory_gib"]["b"].values()) >= 0


def test_recomputation_is_named_as_the_cause_of_both_differences():
    found = diff(A, A.replace(recompute="full"))
    assert "slower" in found.verdict
    assert "): recompute +" in found.verdict
    assert "less memory: activations −" in found.verdict
    assert found.parts_gib["weights"] == 0


def test_textbook_schedules_differ_by_their_bubble_and_their_activations():
    scenario = Scenario(pp=4, micro_batches=8, costs={"activation_gib": 1})
    found = diff(scenario.replace(schedule="FThenB"), scenario.replace(schedule="ZBH1"))
    idle_ms = sum(ms for name, ms in found.parts_ms.items() if name.startswith("idle_"))
    assert (found.step_ms, idle_ms) == pytest.approx((-6, -6))
    assert found.memory_gib["a"] == {"activations": 8, "workspace": 0}


def test_defaults_that_follow_are_listed_apart_and_unequal_work_is_noted():
    found = diff(Scenario(model="tiny", pp=2), Scenario(model="tiny", pp=4))
    assert found.changes == {"pp": {"a": 2, "b": 4}}
    assert found.implied["micro_batches"] == {"a": 8, "b": 16}
    assert "tokens per second" in found.notes[0]


def test_a_plan_does_not_differ_from_its_scenario():
    found = diff(A, make_plan(A))
    assert (found.changes, found.implied) == ({}, {})
    assert found.verdict == "B takes the same time as A. It needs the same memory."


def test_an_error_names_its_side():
    with pytest.raises(InputError, match=r"^B: .*tp 3"):
        diff(A, A.replace(tp=3))


def test_results_are_taken_as_they_are():
    b = A.replace(recompute="full")
    assert diff(simulate(A), simulate(b)).to_dict() == diff(make_plan(A), make_plan(b)).to_dict()
