"""The planning routes and stored plans, against what the commands print."""

import gzip
import json

import pytest

from pipeloom.api.schemas.catalogue import ConvertedConfig, Presets
from pipeloom.api.schemas.results import (
    AnalysisReply,
    ComparisonReply,
    InferenceReply,
    OverlapReply,
    ResultReply,
    SearchReply,
)
from pipeloom.api.schemas.stored import PlanPage, PlanWithFile, StoredPlan
from pipeloom.cli.main import main
from pipeloom.simulator import Scenario, load_plan, simulate
from pipeloom.simulator.engine.timeline_file import TimelineDocument, timeline_from_dict
from tests.api.replies import problem, typed
from tests.worker_traces import worker_trace

COSTS = {"pp": 4, "micro_batches": 8, "costs": {"p2p_ms": 0.5}}
MODEL = {"model": "tiny-llama", "pp": 2, "tp": 2, "micro_batches": 4}
TOO_LARGE = {"model": "llama3-8b", "pp": 2, "memory_gib": 70}
INFERENCE = MODEL | {"mode": "inference", "prompt_len": 8, "new_tokens": 3}


@pytest.fixture
def printed(capsys, tmp_path):
    def run(command, scenario, *flags):
        file = tmp_path / "scenario.json"
        file.write_text(json.dumps(scenario))
        with pytest.raises(SystemExit) as ended:
            main([command, str(file), *flags, "--json"])
        assert ended.value.code == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("command", "scenario", "options", "reply_type"),
    [
        ("simulate", COSTS, {}, ResultReply),
        ("simulate", MODEL, {}, ResultReply),
        ("simulate", TOO_LARGE, {}, ResultReply),
        ("simulate", {"pp": 2, "micro_batches": 2, "schedule": "auto"}, {}, ResultReply),
        ("simulate", INFERENCE, {}, InferenceReply),
        ("compare", MODEL, {}, ComparisonReply),
        ("compare", COSTS, {"schedules": "gpipe, 1F1B"}, ComparisonReply),
        ("overlap", MODEL, {"policy": "paddle", "window_us": 9}, OverlapReply),
        (
            "search",
            {"model": "tiny", "global_batch_size": 4},
            {"gpus": 2, "for": "torch"},
            SearchReply,
        ),
    ],
)
def test_a_route_replies_with_its_commands_json(
    client, printed, command, scenario, options, reply_type
):
    reply = typed(client.post(f"/v1/{command}", json=scenario, params=options), reply_type)
    assert reply == printed(command, scenario, *(f"--{key}={v}" for key, v in options.items()))


def test_compare_gives_the_known_step_times(client):
    reply = client.post("/v1/compare?schedules=FThenB,1F1B,Eager1F1B&jobs=false", json=COSTS).json()
    assert {each["schedule"]: each["step_ms"] for each in reply["results"]} == {
        "FThenB": 36,
        "1F1B": 41,
        "Eager1F1B": 36,
    }
    assert not any("jobs" in each for each in reply["results"])


def test_windows_together_hold_the_whole_timeline(client):
    def jobs(**window):
        reply = typed(client.post("/v1/timeline", json=COSTS, params=window), TimelineDocument)
        assert reply["step_ms"] == 41
        return {job["name"] for rank in reply["ranks"] for job in rank["jobs"]}

    assert jobs(end_ms=1.2) == {"0F0", "0F1"}
    assert jobs(end_ms=20) | jobs(start_ms=20) == jobs()
    assert len(jobs()) == 2 * 4 * 8
    backwards = client.post("/v1/timeline?start_ms=2&end_ms=1", json=COSTS)
    assert problem(backwards, 422, "invalid-input")["key"] == "end_ms"


def test_a_generation_has_a_timeline_and_a_trace_but_no_plan(client):
    step_ms = client.post("/v1/simulate", json=INFERENCE).json()["step_ms"]
    timeline = typed(client.post("/v1/timeline", json=INFERENCE), TimelineDocument)
    assert timeline["step_ms"] == pytest.approx(step_ms)
    assert [len(rank["jobs"]) for rank in timeline["ranks"]] == [4 * 3] * 2
    trace = client.post("/v1/export?to=trace", json=INFERENCE).json()
    assert trace["otherData"]["step_ms"] == timeline["step_ms"]
    routes = ("compare", "overlap", "search?gpus=4", "plans", "export?to=plan", "export?to=slurm")
    refusals = [client.post(f"/v1/{route}", json=INFERENCE) for route in routes]
    view = client.post("/v1/views/compare", json={"scenario": INFERENCE})
    for refusal in [*refusals, view]:
        document = problem(refusal, 422, "invalid-input")
        assert document["key"] == "mode"
        assert ("Inference view" if refusal is view else "simulate") in document["detail"]


def test_a_stored_plan_reads_back_in_every_form(client, tmp_path):
    created = client.post("/v1/plans", json=MODEL)
    stored, path = typed(created, StoredPlan, 201), created.headers["location"]
    whole = typed(client.get(path), PlanWithFile)
    file = client.get(f"{path}/export?to=plan")
    assert whole == stored | {"plan": file.json()}
    assert file.headers["content-disposition"] == 'attachment; filename="plan.json"'
    (tmp_path / "plan.json").write_bytes(file.content)
    assert simulate(load_plan(tmp_path / "plan.json")).step_ms == stored["step_ms"]
    assert timeline_from_dict(client.get(f"{path}/timeline").json()).step_ms == stored["step_ms"]
    for target in client.get("/v1/presets").json()["exports"]:
        of_plan = client.get(f"{path}/export", params={"to": target})
        assert of_plan.status_code == 200, of_plan.text
        assert of_plan.content == client.post(f"/v1/export?to={target}", json=MODEL).content
    notes = client.get(f"{path}/export?to=torch-csv").headers["pipeloom-notes"]
    assert any("layers" in note for note in json.loads(notes))
    assert (
        "megatron"
        in problem(client.get(f"{path}/export?to=megatorn"), 422, "invalid-input")["detail"]
    )


def test_pages_neither_repeat_nor_skip_while_plans_arrive(client):
    made = [client.post("/v1/plans", json={"pp": pp}).json()["id"] for pp in range(1, 6)]
    seen, paging = [], {"limit": 2}
    while paging.get("cursor", True):
        page = typed(client.get("/v1/plans", params=paging), PlanPage)
        assert len(page["items"]) <= 2
        seen += [plan["id"] for plan in page["items"]]
        paging["cursor"] = page["next_cursor"]
        client.post("/v1/plans", json={})
    assert seen[:5] == made[::-1]
    assert len(set(seen)) == len(seen)


def test_uploaded_traces_are_analysed(client):
    trace = json.dumps(worker_trace([Scenario(**COSTS, slow_ranks={2: 2})])).encode()
    form = client.post("/v1/analyze", files={"traces": ("trace.json.gz", gzip.compress(trace))})
    found = typed(form, AnalysisReply)
    assert [stage["forward_ms"] for stage in found["stages"]] == pytest.approx([1, 1, 2, 1])
    assert found["slowest"]["pp_rank"] == 2
    assert client.post("/v1/analyze", content=trace).json() == found
    assert client.post("/v1/analyze?view=true", content=trace).status_code == 200
    split = client.post("/v1/analyze?layers=24", content=trace).json()["even_split"]
    assert sum(split["layers"]) == 24
    assert "pp is 7" in client.post("/v1/analyze?pp=7", content=trace).text
    damaged = client.post("/v1/analyze", files={"traces": ("rank0.json", trace[:99])})
    assert "rank0.json" in problem(damaged, 422, "invalid-input")["detail"]


def test_every_preset_name_is_valid_in_a_scenario(client):
    presets = typed(client.get("/v1/presets"), Presets)
    for key in ("model", "device", "framework", "schedule"):
        for name in presets[f"{key}s"]:
            scenario = {"model": "tiny", "pp": 2, "auto_budget_s": 0, key: name}
            assert client.post("/v1/simulate", json=scenario).status_code == 200, name


def test_a_dropped_config_becomes_an_inline_model(client):
    config = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12}
    config |= {"n_positions": 1024, "vocab_size": 50257}
    saved = json.dumps(config).encode("utf-16")
    converted = typed(client.post("/v1/models/from-config", content=saved), ConvertedConfig)
    result = client.post("/v1/simulate", json={"model": converted["model"]}).json()
    assert converted["parameters"] == result["parameters"] == 124_439_808


def test_the_dashboard_needs_nothing_from_another_host(client):
    page = client.get("/")
    assert page.headers["content-type"].startswith("text/html")
    assert "default-src 'self'" in page.headers["content-security-policy"]
    plotly = client.get("/static/plotly.min.js")
    assert plotly.headers["content-type"].startswith("text/javascript")
    assert "plotly.js" in plotly.text[:100]
    problem(client.get("/docs"), 404, None)
    assert "verdict" in client.post("/v1/views/compare", json={"scenario": COSTS}).json()
    assert (
        "compare"
        in problem(client.post("/v1/views/compair", json={}), 422, "invalid-input")["detail"]
    )


def test_metrics_count_requests_by_route_and_not_by_path(server):
    sample = 'pipeloom_requests_total{method="GET",route="/v1/plans/{plan_id}",status="404"}'
    before = server.metric(sample)
    for plan_id in ("a", "b", "c"):
        problem(server.client.get(f"/v1/plans/{plan_id}"), 404, "not-found")
    assert server.metric(sample) == before + 3
