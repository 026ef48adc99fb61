"""`analyze`: detects whether the input is a run folder or a trace, and of which format."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path

from pipeloom.simulator.analysis.events import HOW_TO_RECORD, Trace, odd_event_notes, parse_trace
from pipeloom.simulator.analysis.exported_trace import is_exported_trace, read_exported_trace
from pipeloom.simulator.analysis.profiler_trace import read_profiler_traces
from pipeloom.simulator.analysis.report import Analysis
from pipeloom.simulator.analysis.steps import Replica, TracedStep, observed_delays, placement_of
from pipeloom.simulator.analysis.worker_trace import is_worker_trace, read_worker_traces
from pipeloom.simulator.base.documents import parse_json
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.base.limits import MAX_GPUS, MAX_LAYERS
from pipeloom.simulator.base.text import StrPath, decode, read_text
from pipeloom.simulator.planning.layer_split import split_evenly
from pipeloom.simulator.results.run_folder import RunFolder, is_run_folder

Layers = int | Sequence[int]


@gc_paused()
def analyze(
    paths: StrPath | Iterable[StrPath],
    *,
    pp: int | None = None,
    tp: int | None = None,
    layers: Layers | None = None,
) -> Analysis:
    """Explain one run folder, or the trace files of one job, or a folder of those files.

    `pp` and `tp` give the layout where profiler traces do not. `layers` is the model's number of
    layers, or each stage's, and turns a proposed split from shares into layers.
    """
    _check_counts(pp=pp, tp=tp)
    listed = [Path(paths)] if isinstance(paths, str | PathLike) else list(map(Path, paths))
    if any(map(is_run_folder, listed)):
        if len(listed) > 1:
            raise InputError("give one run folder by itself, or the trace files of one job.")
        _refuse_tp(tp)
        folder = RunFolder(listed[0])
        steps = _run_steps(folder)
        _check_pp(steps, pp)
        return Analysis(steps, layers=_split(steps, layers) or _run_split(folder), is_run=True)
    files = [file for path in listed for file in _trace_files(path)]
    return _analyze_traces([_parse(read_text(file), str(file)) for file in files], pp, tp, layers)


@gc_paused()
def analyze_uploads(
    files: Mapping[str, bytes],
    pp: int | None = None,
    tp: int | None = None,
    layers: Layers | None = None,
) -> Analysis:
    """Explain trace files that are given by name and content."""
    _check_counts(pp=pp, tp=tp)
    traces = [_parse(decode(data, name), name) for name, data in files.items()]
    return _analyze_traces(traces, pp, tp, layers)


def _parse(text: str, source: str) -> Trace:
    return parse_trace(parse_json(text, source, machine_written=True), source)


def _trace_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [file for pattern in ("*.json", "*.json.gz") for file in path.glob(pattern)]
    if not files and (steps := sorted(path.glob("iteration_*"))):
        raise InputError(f"{path} has a folder for each profiled step. Give one: {steps[-1]}")
    return sorted(files)


def _analyze_traces(
    traces: Sequence[Trace], pp: int | None, tp: int | None, layers: Layers | None
) -> Analysis:
    if not traces:
        raise InputError(f"there is no run or trace to read. {HOW_TO_RECORD}")
    # Traces that state no rank are in the order of their names, with rank2 before rank10.
    traces = sorted(traces, key=lambda trace: (len(trace.source), trace.source))
    if all(map(is_worker_trace, traces)):
        _refuse_tp(tp)
        steps, notes = read_worker_traces(traces)
    elif len(traces) == 1 and is_exported_trace(traces[0]):
        _refuse_tp(tp)
        steps, notes = [read_exported_trace(traces[0])], []
    else:
        steps, notes = read_profiler_traces(traces, pp, tp)
    _check_pp(steps, pp)
    return Analysis(steps, odd_event_notes(traces) + notes, _split(steps, layers))


def _check_counts(**counts: int | None) -> None:
    for key, count in counts.items():
        if count is not None and not (type(count) is int and 1 <= count <= MAX_GPUS):
            raise InputError(f"{key} should be from 1 to {MAX_GPUS:,}; it is {count!r}.", key)


def _refuse_tp(tp: int | None) -> None:
    if tp is not None:
        raise InputError("tp is for torch.profiler traces. This input names its own ranks.", "tp")


def _placement(steps: Sequence[TracedStep]) -> tuple[int, ...]:
    return next(iter(steps[0].replicas.values())).placement


def _check_pp(steps: Sequence[TracedStep], pp: int | None) -> None:
    if pp not in (None, found := len(set(_placement(steps)))):
        raise InputError(f"pp is {pp}, but the input shows {found} pipeline ranks.", "pp")


def _split(steps: Sequence[TracedStep], layers: Layers | None) -> Sequence[int] | None:
    if layers is None:
        return None
    stages = len(_placement(steps))
    split = split_evenly(layers, stages) if isinstance(layers, int) else layers
    if len(split) != stages or min(split) < 0 or not stages <= sum(split) <= MAX_LAYERS:
        raise InputError(
            f"layers should be the model's number of layers, from {stages} to {MAX_LAYERS:,}, or "
            f"one number for each of the {stages} stages.",
            "layers",
        )
    return split


def _run_split(folder: RunFolder) -> Sequence[int] | None:
    return folder.plan().layer_split


def _run_steps(folder: RunFolder) -> list[TracedStep]:
    if folder.record().kind == "evaluation":
        raise InputError(f"{folder.path} is an evaluation, which has no training step to explain.")
    steps = list(folder.timelines().values())
    if not steps:
        raise InputError(f"{folder.path} has no timelines. A run writes them when it ends.")
    delays = [
        observed_delays([timeline.jobs for timeline in own], own[0].blocking_sends)
        for own in zip(*steps)
    ]
    return [
        TracedStep(
            max(timeline.step_ms for timeline in step),
            {
                dp_rank: Replica(timeline, placement_of(timeline.jobs), *delays[dp_rank])
                for dp_rank, timeline in enumerate(step)
            },
        )
        for step in steps
    ]
