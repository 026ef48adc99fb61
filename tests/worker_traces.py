"""Writes simulated steps in the trace format of ByteDance's StragglerAnalysis."""

from pipeloom.simulator import simulate

_JOB_NAMES = {"F": "forward", "B": "backward", "I": "backward", "W": "backward-wgrad"}
GATHER_MS, REDUCE_MS, CLIP_MS, OPTIMIZER_MS = 3, 5, 1, 4


def worker_trace(replicas, steps=1, tp=1):
    """`replicas` has one scenario per data-parallel rank."""
    timelines = [simulate(scenario).timeline for scenario in replicas]
    pp = replicas[0].pp
    events = []
    for dp in range(len(replicas)):
        events.append(
            {"ph": "M", "name": "process_name", "pid": dp, "args": {"name": f"DP rank [{dp}]"}}
        )
        for thread in range(pp * tp):
            name = {"name": f"PP rank {thread // tp}, TP rank {thread % tp}, compute"}
            events.append(
                {"ph": "M", "name": "thread_name", "pid": dp, "tid": thread, "args": name}
            )
    spans = list(_spans(timelines, pp))
    period_ms = 1.1 * max(end_ms for *_, end_ms, _ in spans) + GATHER_MS
    return events + [
        {
            "ph": "X",
            "name": name,
            "pid": dp,
            "tid": rank * tp + peer,
            "ts": 1e3 * (step * period_ms + start_ms),
            "dur": 1e3 * (end_ms - start_ms),
            "args": {"step": 7 + step, "model_chunk": -1, "mb_id": -1} | args,
        }
        for step in range(steps)
        for dp, rank, name, start_ms, end_ms, args in spans
        for peer in range(tp)
    ]


def _spans(timelines, pp):
    reduce_ms = [
        max(timeline.jobs[rank][-1].end_ms for timeline in timelines) for rank in range(pp)
    ]
    clip_ms = max(reduce_ms) + REDUCE_MS
    for dp, timeline in enumerate(timelines):
        for (_, direction, _), source, target, start_ms, end_ms in timeline.transfers:
            yield dp, source, f"{_JOB_NAMES[direction]}-send", start_ms, end_ms, {}
            yield dp, target, f"{_JOB_NAMES[direction]}-recv", start_ms, end_ms, {}
        for rank, jobs in enumerate(timeline.jobs):
            yield dp, rank, "params-all-gather", -GATHER_MS, 0, {}
            for (stage, kind, micro_batch), start_ms, end_ms, _, _ in jobs:
                args = {"model_chunk": stage // pp, "mb_id": micro_batch}
                yield dp, rank, f"{_JOB_NAMES[kind]}-compute", start_ms, end_ms, args
            yield dp, rank, "grads-reduce-scatter", reduce_ms[rank], reduce_ms[rank] + REDUCE_MS, {}
            yield dp, rank, "optimizer-clip-main-grad", clip_ms, clip_ms + CLIP_MS, {}
            yield dp, rank, "optimizer", clip_ms + CLIP_MS, clip_ms + CLIP_MS + OPTIMIZER_MS, {}
