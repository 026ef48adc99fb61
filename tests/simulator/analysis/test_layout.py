"""Which traces are stages, replicas and tensor-parallel peers."""

import json

import pytest

from pipeloom.simulator import InputError, Scenario, simulate
from pipeloom.simulator.analysis import analyze_uploads

OUTERMOST, INNERMOST = [0, 0, 1, 1, 2, 2], [0, 1, 2, 0, 1, 2]


def traces(stages, evidence=None, named=False, groups=None):
    """One file for each rank. Stage `s` has forwards of `s + 1` ms."""
    pp = max(stages) + 1
    costs = {"forward_ms": list(range(1, pp + 1))}
    jobs = simulate(Scenario(pp=pp, micro_batches=3, schedule="FThenB", costs=costs)).timeline.jobs
    files = {}
    for rank, stage in enumerate(stages):
        events = []
        for job, start_ms, end_ms, _, _ in jobs[stage]:
            word = {"F": "Forward", "B": "Backward"}[job.kind]
            name = f"PP:{job}" if named else f"{word} {job.micro_batch}"
            events.append({"name": name, "ts": 1e3 * start_ms, "dur": 1e3 * (end_ms - start_ms)})
            if evidence == "messages" and job.kind == "F":
                ops = ["c10d::recv_"] * (stage > 0) + ["c10d::send"] * (stage < pp - 1)
                events += [{"name": op, "ts": 1e3 * start_ms + 1, "dur": 1} for op in ops]
        configs = [{"pg_desc": name, "ranks": of(rank)} for name, of in (groups or {}).items()]
        document = {
            "traceEvents": [event | {"ph": "X"} for event in events],
            "distributedInfo": {"rank": rank, "world_size": len(stages), "pg_config": configs},
        }
        files[f"rank{rank}.json"] = json.dumps(document).encode()
    return files


def layout(files, **given):
    analysis = analyze_uploads(files, **given)
    forwards_ms = [stage["forward_ms"] for stage in analysis.stages]
    assert forwards_ms == pytest.approx(range(1, len(forwards_ms) + 1))
    return analysis.scenario.pp, analysis.scenario.dp


def only(files, *ranks):
    return {name: files[name] for name in (f"rank{rank}.json" for rank in ranks)}


@pytest.mark.parametrize("stages", [OUTERMOST, INNERMOST, OUTERMOST * 2])
def test_sends_and_receives_tell_stages_from_replicas(stages):
    assert layout(traces(stages, "messages")) == (3, len(stages) // 3)


def test_a_named_process_group_tells_them_too():
    groups = {"mesh_pp": lambda rank: [rank // 3 * 3 + stage for stage in range(3)]}
    assert layout(traces(INNERMOST, groups=groups)) == (3, 2)


def test_without_either_it_asks():
    with pytest.raises(InputError, match="--pp") as refusal:
        analyze_uploads(traces(OUTERMOST))
    assert refusal.value.key == "pp"
    assert layout(traces(OUTERMOST), pp=3) == (3, 2)


def test_one_whole_pipeline_is_enough_but_a_part_of_one_is_not():
    files = traces(OUTERMOST, "messages")
    assert layout(only(files, 1, 3, 5)) == (3, 1)
    for ranks in [(0, 4), (0, 2), (2, 4), (0, 1, 2, 4, 5)]:
        with pytest.raises(InputError, match="every rank"):
            analyze_uploads(only(files, *ranks))


def test_labelled_traces_that_lack_the_last_stages_are_no_shorter_pipeline():
    groups = {"PIPELINE_MODEL_PARALLEL_GROUP": lambda rank: [rank % 2 + 2 * s for s in range(3)]}
    with pytest.raises(InputError, match="1 of 3 ranks"):
        analyze_uploads(only(traces(OUTERMOST, named=True, groups=groups), 0))
    assert "later stages" in analyze_uploads(only(traces(OUTERMOST, named=True), 0, 2)).notes[0]


def test_tensor_parallel_peers_are_not_replicas():
    stages = [0] * 4 + [1] * 4
    groups = {"TENSOR_MODEL_PARALLEL_GROUP": lambda rank: [rank // 2 * 2, rank // 2 * 2 + 1]}
    assert layout(traces(stages, named=True, groups=groups)) == (2, 2)
    assert layout(traces(stages, named=True), tp=2) == (2, 2)
    assert "give --tp" in analyze_uploads(traces(stages, named=True)).notes[0]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"pp": 2}, "shows 3 pipeline ranks"),
        ({"pp": 0}, "pp should be"),
        ({"tp": 3}, "run other stages"),
        ({"layers": 2}, "layers should be"),
        ({"layers": [4, 4]}, "each of the 3 stages"),
    ],
)
def test_a_layout_that_the_traces_contradict_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        analyze_uploads(traces(OUTERMOST, "messages"), **given)
