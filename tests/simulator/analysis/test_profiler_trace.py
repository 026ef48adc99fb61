import gzip
import json
import time

import pytest

from pipeloom.simulator import InputError, Scenario, simulate
from pipeloom.simulator.analysis import analyze, analyze_uploads
from pipeloom.simulator.analysis.differences import differences
from tests.ranks import run_on_ranks

SLEEP_S = (0.01, 0.06)  # Of each forward, by rank.


def record(schedule_name, folder):
    """Profile two steps of torch's own pipelining."""
    import torch
    import torch.distributed as dist
    from torch.distributed import pipelining

    dp = dist.get_world_size() // 2
    rank, dp_rank = divmod(dist.get_rank(), dp)
    group = [dist.new_group([first, first + dp]) for first in range(dp)][dp_rank]

    class Stage(torch.nn.Linear):
        def forward(self, hidden):
            time.sleep(SLEEP_S[rank])
            return super().forward(hidden)

    indices = {"Interleaved1F1B": [rank, rank + 2], "DualPipeV": [rank, 3 - rank]}
    own = indices.get(schedule_name, [rank])
    count = 2 * len(own)
    stages = [
        pipelining.PipelineStage(Stage(8, 8), index, count, "cpu", group=group) for index in own
    ]
    schedule = getattr(pipelining, f"Schedule{schedule_name}")(
        stages if len(own) > 1 else stages[0], 4, loss_fn=torch.nn.functional.mse_loss
    )
    optimizer = torch.optim.SGD(stages[0].submod.parameters(), lr=0.1)
    batch = torch.ones(8, 8)

    def step():
        inputs = [batch] if 0 in own else []
        schedule.step(*inputs, target=batch if count - 1 in own else None)
        optimizer.step()

    step()
    with torch.profiler.profile() as profiler:
        dist.barrier()
        step()
        step()
    profiler.export_chrome_trace(f"{folder}/rank{dist.get_rank()}.json" + ".gz" * rank)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("GPipe", "FThenB"), ("Interleaved1F1B", "Interleaved1F1B"), ("DualPipeV", "DualPipeV")],
)
def test_real_traces_of_torchs_pipelining(theirs, ours, tmp_path):
    run_on_ranks(2, record, theirs, tmp_path)
    analysis = analyze(tmp_path)
    assert analysis.to_dict()["steps"] == 2
    assert analysis.slowest == {"pp_rank": 1, "dp_rank": 0}
    assert (analysis.scenario.schedule, analysis.scenario.micro_batches) == (ours, 4)
    for stage in analysis.stages:
        assert stage["forward_ms"] >= 1e3 * SLEEP_S[stage["rank"]]
    # Stage 0 waits most of a slow forward for each gradient, inside its backward's label.
    assert analysis.stages[0]["backward_ms"] < 1e3 * SLEEP_S[1] / 2
    assert [span.name for span in analysis.measured.closing[1]] == ["optimizer"]

    moved = json.loads(gzip.decompress((tmp_path / "rank1.json.gz").read_bytes()))
    for event in moved["traceEvents"]:
        event["ts"] = event.get("ts", 0) + 5e6
    first = (tmp_path / "rank0.json").read_bytes()
    again = analyze_uploads({"b": json.dumps(moved).encode(), "a": first})
    assert again.measured_step_ms == pytest.approx(analysis.measured_step_ms, rel=1e-4)
    assert again.replayed_step_ms == pytest.approx(analysis.replayed_step_ms, rel=1e-4)
    with pytest.raises(InputError, match="same rank"):
        analyze([tmp_path / "rank0.json"] * 2)
    with pytest.raises(InputError, match="every rank"):
        analyze(tmp_path / "rank0.json")


def test_real_traces_of_two_stages_in_two_replicas(tmp_path):
    run_on_ranks(4, record, "GPipe", tmp_path)
    analysis = analyze(tmp_path)
    assert (analysis.scenario.pp, analysis.scenario.dp) == (2, 2)
    assert "Stage 1 is slow in every replica" in analysis.summary[1]


def test_a_trace_without_labels_gets_instructions(tmp_path):
    run_on_ranks(2, record, "1F1B", tmp_path)
    with pytest.raises(InputError, match=r"no job labels.*label_jobs.*record_function"):
        analyze(tmp_path)


def test_on_a_gpu_a_job_is_the_kernels_that_its_label_launched():
    """The host issues everything in the first millisecond, and the device follows.

    Each job also starts a long all-reduce and a copy, on streams of their own.
    """
    timeline = simulate(Scenario(pp=2, micro_batches=3, costs={"forward_ms": [2, 5]})).timeline
    files = {}
    for rank, spans in enumerate(timeline.jobs):
        events = []
        for index, (job, start_ms, end_ms, _, _) in enumerate(spans):
            ts, key, wait_key = 10 * index, {"correlation": index}, {"correlation": -1 - index}
            events += [
                {"name": f"PP:{job}", "cat": "user_annotation", "ts": ts, "dur": 9},
                {"name": "launch", "cat": "cuda_runtime", "ts": ts + 1, "args": wait_key},
                {"name": "launch", "cat": "cuda_runtime", "ts": ts + 2, "args": key},
                {"name": "ncclDevKernel_SendRecv", "cat": "kernel", "ts": ts, "args": wait_key},
                {"name": "gemm", "cat": "kernel", "ts": 1e3 * (1 + start_ms), "args": key}
                | {"dur": 1e3 * (end_ms - start_ms)},
                {"name": "ncclDevKernel_AllReduce", "cat": "kernel", "tid": 20, "args": key}
                | {"ts": 1e3 * end_ms, "dur": 50_000},
                {"name": "copy_kernel", "cat": "kernel", "tid": 24, "ts": ts, "args": key},
            ]
        complete = [{"ph": "X", "dur": 1} | event for event in events]
        document = {"traceEvents": complete, "distributedInfo": {"rank": rank}}
        files[f"{rank}.json"] = json.dumps(document).encode()
    analysis = analyze_uploads(files)
    assert analysis.measured_step_ms == pytest.approx(timeline.step_ms)
    assert analysis.replayed_step_ms == pytest.approx(timeline.step_ms)
    assert analysis.bubble == pytest.approx(timeline.bubble)


def test_differences_name_the_cause_and_not_the_waits_that_follow():
    predicted = simulate(Scenario(pp=2)).timeline
    measured = simulate(Scenario(pp=2, costs={"forward_ms": [1, 3]})).timeline
    assert differences(predicted, measured) == [
        "Rank 1's forwards took 24 ms a step, against 8 ms predicted."
    ]
    assert differences(predicted, predicted) == ["No part differs by more than 2% of the step."]
