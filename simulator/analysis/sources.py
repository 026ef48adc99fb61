"""`analyze`: detects whether the input is a run folder or a trace, and of which format."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path

from pipeloom.simulator.analysis.events import HOW_TO_RECORD, Trace, parse_trace
from pipeloom.simulator.analysis.exported_trace import is_exported_trace, read_exported_trace
from pipeloom.simulator.analysis.profiler_trace import read_profiler_traces
from pipeloom.simulator.analysis.report import Analysis
from pipeloom.simulator.analysis.steps import Replica, TracedStep, observed_delays, placement_of
from pipeloom.simulator.analysis.worker_trace import is_worker_trace, read_worker_traces
from pipeloom.simulator.base.documents import parse_json
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.base.text import StrPath, decode, read_text
from pipeloom.simulator.results.run_folder import RunFolder, is_run_folder


@gc_paused()
def analyze(paths: StrPath | Iterable[StrPath]) -> Analysis:
    """Explain one run folder, or the trace files of one job, or a folder of those files."""
    listed = [Path(paths)] if isinstance(paths, str | PathLike) else list(map(Path, paths))
    if any(map(is_run_folder, listed)):
        if len(listed) > 1:
            raise InputError("give one run folder by itself, or the trace files of one job.")
        return Analysis(_run_steps(RunFolder(listed[0])))
    files = [file for path in listed for file in _trace_files(path)]
    return _analyze_traces([_parse(read_text(file), str(file)) for file in files])


@gc_paused()
def analyze_uploads(files: Mapping[str, bytes]) -> Analysis:
    """Explain trace files that are given by name and content."""
    return _analyze_traces([_parse(decode(data, name), name) for name, data in files.items()])


def _parse(text: str, source: str) -> Trace:
    return parse_trace(parse_json(text, source, machine_written=True), source)


def _trace_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for pattern in ("*.json", "*.json.gz") for file in path.glob(pattern))


def _analyze_traces(traces: Sequence[Trace]) -> Analysis:
    if not traces:
        raise InputError(f"there is no run or trace to read. {HOW_TO_RECORD}")
    if all(map(is_worker_trace, traces)):
        return Analysis(read_worker_traces(traces))
    if len(traces) == 1 and is_exported_trace(traces[0]):
        return Analysis([read_exported_trace(traces[0])])
    return Analysis(read_profiler_traces(traces))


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
