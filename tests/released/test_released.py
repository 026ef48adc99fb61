"""What a release offered is still offered, and what it computed still comes out the same."""

import json
from pathlib import Path

import pytest

from pipeloom.simulator import Scenario, simulate
from tests.api.serving import serving
from tests.released import figures, interface

HERE = Path(__file__).parent


def recorded(name, folder="*"):
    files = sorted(HERE.glob(f"{folder}/{name}.jsonl"))
    assert files
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def breaks(part, now, rows=None):
    """Return what programs written against a release would miss in `now`."""
    released = [row for row in rows or recorded("interface") if row["part"] == part]
    assert released
    found = []
    for row in released:
        if (facts := now.get(owner := row["owner"])) is None:
            found.append(f"{owner} is gone")
            continue
        found += [f"{owner} lost {fact}" for fact in {*row["offers"]} - {*facts["offers"]}]
        found += [f"{owner} needs {fact}" for fact in {*facts["requires"]} - {*row["requires"]}]
    return sorted(found)


def test_only_additions_pass():
    def released(plan, path=None, *, strict=False): ...
    def extended(plan, path=None, jobs=1, *, strict=False, quiet=False): ...
    def renamed(plan, file=None, *, strict=False): ...
    def reordered(plan, jobs=1, path=None, *, strict=False): ...
    def other_default(plan, path=None, *, strict=True): ...
    def needs_more(plan, path=None, *, strict=False, rank): ...

    rows = [{"part": "python", "owner": "save"} | interface.of_signature(released)]
    assert not breaks("python", {"save": interface.of_signature(extended)}, rows)
    assert breaks("python", {}, rows) == ["save is gone"]
    for changed in (renamed, reordered, other_default, needs_more):
        assert breaks("python", {"save": interface.of_signature(changed)}, rows)


def test_functions_and_classes_keep_their_signatures():
    assert breaks("python", interface.python_interface()) == []


def test_the_tuples_inside_a_plan_and_a_timeline_unpack_as_released():
    result = simulate(Scenario(model="gpt2", pp=2, tp=2, tp_overlap="paddle", schedule="ZBH2"))
    plan, timeline = result.plan, result.timeline
    pair = next(iter(plan.pairs.values()))
    spans = timeline.jobs[0], timeline.transfers, timeline.closing[0], timeline.memory[0]
    tuples = plan.stages[0], plan.jobs[0][0], pair, pair.cuts, *(listed[0] for listed in spans)
    assert [" ".join(each._fields) for each in tuples] == [
        "rank layers has_embedding has_head",
        "stage kind micro_batch",
        "backward forward cuts",
        "backward forward",
        "job start_ms end_ms partner stall",
        "message source target start_ms end_ms",
        "name start_ms end_ms",
        "time_ms gib",
    ]


def test_commands_keep_their_flags():
    assert breaks("command line", interface.command_line()) == []


def test_commands_keep_their_json_keys(tmp_path):
    assert breaks("command output", interface.command_output(tmp_path)) == []


def test_routes_keep_their_parameters_and_replies(tmp_path):
    with serving(tmp_path / "data") as server:
        assert breaks("routes", interface.routes(server.client)) == []
        assert breaks("replies", interface.replies(server.client)) == []


def decodes_past_its_window(keys):
    """The first release priced a read of the whole cache there, which was wrong."""
    window = isinstance(keys["model"], dict) and keys["model"].get("sliding_window")
    return window and window < keys["prompt_len"] + keys["new_tokens"]


@pytest.mark.parametrize("release", [file.parent.name for file in HERE.glob("*/scenarios.jsonl")])
def test_scenarios_keep_their_times_memory_and_jobs(release):
    devices = {row["name"]: row["file"] for row in recorded("devices", release)}
    for row in recorded("scenarios", release):
        now = figures.figures_of(row["scenario"], devices)
        for key, value in row["figures"].items():
            if key == "tokens_per_s" and decodes_past_its_window(row["scenario"]):
                assert value <= now[key] < 1.01 * value
                continue
            expected = value and pytest.approx(value, rel=1e-12)
            assert now[key] == expected, (key, row["scenario"])


@pytest.mark.parametrize("run", recorded("runs"), ids=lambda run: run["flags"]["model"])
def test_runs_keep_their_losses_and_json_keys(run, tmp_path):
    result = figures.trained(tmp_path, run["flags"])
    assert {*run["keys"]} <= {*interface.json_keys(result)}
    for key in ("losses", "grad_norms"):  # Processors differ in the order of their sums.
        assert result[key] == pytest.approx(run[key], rel=1e-5)
