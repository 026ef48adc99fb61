import pytest

from pipeloom.simulator import Scenario, analyze, export, simulate

COSTS = {"forward_ms": 4, "backward_input_ms": 5, "backward_weight_ms": 3, "p2p_ms": 1}


def analysis_of(scenario, folder):
    result = simulate(scenario)
    (folder / "trace.json").write_text(export(result.plan, "trace").text)
    return result, analyze(folder / "trace.json")


@pytest.mark.parametrize("p2p_overlap", [True, False])
@pytest.mark.parametrize("schedule", ["1F1B", "Interleaved1F1B", "ZBV"])
def test_an_exported_step_gives_its_scenario_back(schedule, p2p_overlap, tmp_path):
    keys = {"schedule": schedule, "p2p_overlap": p2p_overlap, "slow_ranks": {2: 1.5}}
    result, found = analysis_of(Scenario(pp=4, costs=COSTS, **keys), tmp_path)
    assert found.slowest["pp_rank"] == 2 and found.scenario.schedule == schedule
    assert found.measured_step_ms == pytest.approx(result.step_ms)
    assert found.replayed_step_ms == pytest.approx(result.step_ms)
    assert found.bubble == pytest.approx(result.bubble)
    assert simulate(found.scenario).step_ms == pytest.approx(result.step_ms)


def test_a_pairs_wait_for_its_forward_is_not_work(tmp_path):
    scenario = Scenario(model="gpt3-1.3b", pp=4, tp=2, tp_overlap="paddle")
    result, found = analysis_of(scenario, tmp_path)
    assert any(span.stall for spans in result.timeline.jobs for span in spans)
    assert found.bubble == pytest.approx(result.bubble, abs=1e-3)
