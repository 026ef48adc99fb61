import json

import jsonschema_rs
import pytest

from pipeloom.simulator import Scenario, load_scenario
from tests.paths import TESTS
from tests.worker_traces import worker_trace

CUTS = json.loads((TESTS / "data/overlap_cuts.json").read_text())


def test_simulate_prints_the_contracts_fields(pipeloom):
    result = pipeloom("simulate --model gpt2 --pp 2 --micro-batches 4 --json").json
    assert result["parameters"] == 124_439_808
    assert result["jobs"][1] == [f"1{kind}{index}" for index in range(4) for kind in "FB"]
    assert sum(result["breakdown_ms"].values()) == pytest.approx(result["step_ms"])
    assert sum(result["layer_split"]) == 12
    assert result["tokens_per_s"] == pytest.approx(4 * 1024 / result["step_ms"] * 1e3)
    assert {"schedule", "scenario", "rank_span_ms", "bubble", "fits", "mfu"} <= result.keys()


def test_simulate_draws_a_timeline_and_gives_advice(pipeloom):
    out = pipeloom("simulate --pp 4 --micro-batches 8").out
    assert "33 ms" in out
    assert next(line for line in out.splitlines() if line.startswith("rank 3")).count("B") == 8
    assert "but pick" in out.splitlines()[-1]


@pytest.mark.parametrize(
    "flags",
    [
        "--no-p2p-overlap --slow-ranks 1:2 --costs p2p_ms=0.5,forward_ms=[1,3] --micro-batches 3",
        "--p2p-overlap false --slow-ranks 1=2 --costs {p2p_ms:.5,forward_ms:[1,3]} "
        "--micro_batches=3",
        '--p2p_overlap=No --slow-ranks {"1":2} --costs {"p2p_ms":0.5,"forward_ms":[1,3]} '
        "--global-batch-size 3e0",
    ],
)
def test_flags_override_the_file(pipeloom, tmp_path, flags):
    (tmp_path / "s.yaml").write_text("pp: 2\nglobal_batch_size: 16\nschedule: gpipe\n")
    scenario = pipeloom("simulate", tmp_path / "s.yaml", flags, "--json").json["scenario"]
    assert (scenario["pp"], scenario["schedule"], scenario["micro_batches"]) == (2, "FThenB", 3)
    assert (scenario["p2p_overlap"], scenario["slow_ranks"]) == (False, {"1": 2})
    assert (scenario["costs"]["p2p_ms"], scenario["costs"]["forward_ms"]) == (0.5, [1, 3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("simulate --pp 0", "pp: should be greater"),
        ("simulate missing.yaml", "missing.yaml: cannot be read"),
        ("simulate --model gpt3-175", "Did you mean 'gpt3-175b'"),
        ("simulate --model tiny --pp 2 --layer-split 3,4", "sums to 7"),
        ("compare --schedules 1F1B,ZB1", "unknown name 'ZB1'"),
        ("overlap --pp 2", "give a model"),
        ("overlap --model tiny --tp 2 --policy fast", "unknown policy"),
        ("analyze pyproject.toml", "not valid JSON"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(pipeloom, arguments, message):
    outcome = pipeloom(arguments, "--json")
    assert outcome.status == 2
    assert message in outcome.err
    assert message in outcome.json["error"]


def test_compare_ranks_and_writes_one_page(pipeloom, tmp_path):
    scenario = "--pp 4 --micro-batches 8 --costs p2p_ms=0.5,activation_gib=1"
    outcome = pipeloom(
        "compare", scenario, "--schedules 1f1b,eager1f1b --html", tmp_path / "r.html"
    )
    assert outcome.out.splitlines()[-1].startswith("Pick Eager1F1B")
    assert "Pick Eager1F1B" in (tmp_path / "r.html").read_text()
    results = pipeloom("compare", scenario, "--json").json["results"]
    assert [r["step_ms"] for r in results] == sorted(r["step_ms"] for r in results)


def test_plan_check_and_simulate_go_together(pipeloom, tmp_path):
    plan = tmp_path / "plan.json"
    assert pipeloom("plan --pp 2 --micro-batches 2 --json -o", plan).json["format_version"] == 2
    assert pipeloom("check --json", plan).json["ok"]
    assert pipeloom("simulate --json", plan).json["step_ms"] == 9
    assert "finished plan" in pipeloom("simulate --pp 4", plan).err
    whole = plan.read_text()
    assert pipeloom("plan --pp 0 -o", plan).status == 2
    assert plan.read_text() == whole
    plan.write_text(whole.replace('"1B1",', ""))
    outcome = pipeloom("check --json", plan)
    assert (outcome.status, outcome.json["ok"]) == (2, False)
    assert "1B1 is missing" in outcome.err


def test_check_names_the_cycle_in_a_lowered_csv(pipeloom, tmp_path):
    (tmp_path / "s.csv").write_text(
        "0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1\n"
        "1RECV_F0,1F0,1B0,1SEND_B0,1RECV_F1,1F1,1B1,1SEND_B1\n"
    )
    outcome = pipeloom("check", tmp_path / "s.csv")
    assert outcome.status == 2
    assert "rank 0 → rank 1 → rank 0" in outcome.err


def test_overlap_reads_an_ops_file(pipeloom, tmp_path):
    (tmp_path / "ops.json").write_text(json.dumps(CUTS[2]))
    paddle = pipeloom("overlap --policy paddle --json", tmp_path / "ops.json").json
    assert paddle["forward_cuts"] == CUTS[2]["forward_cuts"]
    assert paddle["sequential_us"] - paddle["overlapped_us"] == pytest.approx(
        0.175 * 32 * 400, abs=7
    )
    assert "97.3%" in pipeloom("overlap", tmp_path / "ops.json").out


def test_overlap_of_a_scenario_without_collectives_hides_nothing(pipeloom):
    report = pipeloom("overlap --model tiny --pp 2 --json").json
    assert (report["hidden_fraction"], report["backward_cuts"]) == (0, [])


def test_analyze_writes_a_scenario_for_compare(pipeloom, tmp_path):
    traced = Scenario(pp=2, costs={"forward_ms": [10, 20]})
    (tmp_path / "trace.json").write_text(json.dumps(worker_trace([traced])))
    outcome = pipeloom("analyze", tmp_path / "trace.json", "-o", tmp_path / "measured.yaml")
    assert "The slowest is pp rank 1" in outcome.out
    assert load_scenario(tmp_path / "measured.yaml").costs.forward_ms == (10, 20)


def test_the_schema_accepts_resolved_scenarios_and_refuses_mistakes(pipeloom):
    validator = jsonschema_rs.validator_for(pipeloom("schema").json)
    for flags in ("--model tiny --pp 2 --slow-ranks 1:2", "--pp 2 --costs forward_ms=[1,2]"):
        assert validator.is_valid(pipeloom("simulate --json", flags).json["scenario"])
    for mistake in ({"ppp": 2}, {"pp": 0}, {"recompute": "all"}, {"costs": {"p2p_ms": -1}}):
        assert not validator.is_valid(mistake)


def test_version_and_completion(pipeloom, monkeypatch):
    assert pipeloom("--version").out.startswith("pipeloom 0.")
    monkeypatch.setenv("_PIPELOOM_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "pipeloom simulate --micro-b")
    monkeypatch.setenv("COMP_CWORD", "2")
    assert pipeloom().out.split() == ["--micro-batch-size", "--micro-batches"]


@pytest.mark.parametrize("command", ["simulate", "compare --schedules 1F1B", "search"])
def test_the_terminal_shows_the_layout_the_error_and_the_cost(pipeloom, command):
    layout = "--model tiny-moe --pp 1 --tp 1 --dp 2 --cp 2 --ep 4 --micro-batch-size 1"
    text = pipeloom(command, layout, "--tokens 2T --gpu-hour-price 3").out
    for words in ("on 4 × ", "cp 2", "ep 4", "an error of about", "2,000,000,000,000 tokens take"):
        assert words in text


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--recompute full --recompute-layers 2,0", "recompute_layers", [2, 0]),
        ("--recompute full --recompute-layers 2", "recompute_layers", 2),
        ("--recompute attention,mlp", "recompute", ["attention", "mlp"]),
        ("--recompute mlp", "recompute", ["mlp"]),
    ],
)
def test_flags_read_lists(pipeloom, flags, key, value):
    document = pipeloom("simulate --model tiny --pp 2 --json", flags).json
    assert document["scenario"][key] == value
