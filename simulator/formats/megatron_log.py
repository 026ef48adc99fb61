"""Reads what Megatron-LM prints while it trains: its arguments, iterations and memory."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.formats.importing import ImportOptions
from pipeloom.simulator.formats.megatron_config import argument_flags
from pipeloom.simulator.formats.megatron_import import import_flags
from pipeloom.simulator.spec.scenario import Scenario

_WARM_UP = 5  # Iterations after a start, in which kernels compile and the allocator grows.
_MAX_LINE_CHARS = 4096

# Launchers and loggers put their own tags first, so no pattern is tied to the start of a line.
_COLOUR = re.compile(r"\x1b\[[0-9;]*+m")
_ARGUMENTS = re.compile(r"--- (end of )?arguments ---")
_ARGUMENT = re.compile(r"(?<!\w)([A-Za-z_]\w*+) (\.++|(?<=\w{48} ))(?: (.*)|$)")
_PADDED_VOCAB = re.compile(r"padded vocab \(size: \d++\).{,40}\(new size: (\d{1,9})\)")
_ITERATION = re.compile(r"iteration[ =]++(\d{1,12})/ *+\d++ *+\|")
_STEP_MS = re.compile(r"elapsed.time.per.iteration.\(?(m?s)\)?[:=] *+(\d{1,12}(?:\.\d++)?)")
_BATCH = re.compile(r"global.batch.size[:=] *+(\d{1,9})")
_SKIPPED = re.compile(r"number.of.(?:skipped|nan).iterations[:=] *+0*+[1-9]")
_PEAK = re.compile(
    r"\(after (\d{1,12}) iterations\) memory \(MB\).{,80}?max allocated: (\d{1,12}(?:\.\d++)?)"
)
_OUT_OF_MEMORY = re.compile(r"(?:CUDA|HIP)(?: error:)? out of memory|torch\.\S{,8}OutOfMemoryError")
_SIGN = re.compile(r"--- arguments ---|num_layers \.{5}|elapsed.time.per.iteration")


class LoggedRun(NamedTuple):
    scenario: Scenario
    step_ms: float | None
    peak_gib: float | None
    out_of_memory: bool
    notes: list[str]


class _Report(NamedTuple):
    """One line of progress. Its time is the mean of the iterations since the line before."""

    iteration: int
    step_ms: float
    batch: int | None
    has_skipped: bool  # A skipped iteration has no optimizer step.


@dataclass
class _Launch:
    arguments: dict[str, str] = field(default_factory=dict)
    reports: list[_Report] = field(default_factory=list)
    peaks: list[tuple[int, float]] = field(default_factory=list)  # By iteration, in MiB.
    out_of_memory: bool = False

    @property
    def has_measurements(self) -> bool:
        return bool(self.reports or self.peaks or self.out_of_memory)


def is_megatron_log(text: str) -> bool:
    return _SIGN.search(text) is not None


def read_megatron_log(text: str) -> list[LoggedRun]:
    """Return a run for each scenario in the log. Restarts of one scenario are one run."""
    launches = _launches(text)
    if not any("hidden_size" in launch.arguments for launch in launches):
        raise InputError(
            "the log lacks Megatron's printed arguments. The first rank prints them, and the last "
            "rank the iterations: join the nodes' logs into one file, the first node's first."
        )
    same: dict[tuple[str, bool], list[tuple[LoggedRun, list[float]]]] = {}
    for launch in launches:
        if launch.has_measurements and "hidden_size" in launch.arguments:
            run, times = _run_of(launch)
            key = run.scenario.model_dump_json(), run.out_of_memory
            same.setdefault(key, []).append((run, times))
    runs = [_merged(parts) for parts in same.values()]
    if runs := [run for run in runs if run.step_ms or run.peak_gib or run.out_of_memory]:
        return runs
    raise InputError(
        "the log has no steady iteration, no memory report and no out-of-memory error. The first "
        "iterations are warm-up, and only the last rank prints them."
    )


def _launches(text: str) -> list[_Launch]:
    launches = [_Launch()]
    # Other libraries print their settings in the same form, after Megatron's.
    in_arguments = "--- arguments ---" not in text
    for raw in text.replace("\xa0", " ").split("\n"):
        line, launch = _COLOUR.sub("", raw[:_MAX_LINE_CHARS]).rstrip(), launches[-1]
        if " arguments ---" in line and (edge := _ARGUMENTS.search(line)):
            in_arguments = not edge[1]
            if in_arguments and launch.arguments:
                launches.append(_Launch())
        elif in_arguments and (argument := _ARGUMENT.search(line)):
            launch.arguments.setdefault(argument[1], (argument[3] or "").strip())
        elif "padded vocab" in line and (vocab := _PADDED_VOCAB.search(line)):
            launch.arguments["padded_vocab_size"] = vocab[1]
        else:
            _measure(line, launch)
    return launches


def _measure(line: str, launch: _Launch) -> None:
    """Ranks print at once, so one line may hold several things."""
    if "memory (MB)" in line:
        launch.peaks += [(int(at), float(mib)) for at, mib in _PEAK.findall(line)]
    if "emory" in line and _OUT_OF_MEMORY.search(line):
        launch.out_of_memory = True
    if "elapsed" in line and (at := _ITERATION.search(line)) and (time := _STEP_MS.search(line)):
        batch = _BATCH.search(line)
        step_ms = float(time[2]) * (1 if time[1] == "ms" else 1000)
        skipped = _SKIPPED.search(line) is not None
        # A logger may repeat a line.
        if step_ms and not (launch.reports and launch.reports[-1].iteration == int(at[1])):
            launch.reports.append(_Report(int(at[1]), step_ms, batch and int(batch[1]), skipped))


def _run_of(launch: _Launch) -> tuple[LoggedRun, list[float]]:
    """Return the run without its step time, and the times of its steady reports."""
    arguments, notes = dict(launch.arguments), []
    # Before Transformer Engine, the layers were Megatron's own, and sends were scattered.
    if "transformer_impl" in arguments:
        arguments.pop("scatter_gather_tensors_in_pipeline", None)
    arguments.setdefault("transformer_impl", "local")
    if batch := launch.reports[-1].batch if launch.reports else None:
        if str(batch) != arguments.get("global_batch_size"):
            notes.append(f"The run is priced at the batch of its last iteration, {batch:,}.")
        arguments["global_batch_size"] = str(batch)
        arguments |= dict.fromkeys(("rampup_batch_size", "step_batch_size_schedule"), "None")
    flags = argument_flags(arguments)
    flags.gpus = flags.count("--world-size")
    imported = import_flags(flags, ImportOptions(approximate=True), lists_unread=False)
    # A run that crashed never reached its peak.
    peak_mib = None if launch.out_of_memory else max((mib for _, mib in launch.peaks), default=None)
    if peak_mib and {at for at, _ in launch.peaks} == {1}:
        notes.append(
            "Its only memory report follows iteration 1, in which the optimizer's state may not "
            "have stood beside the activations. Later peaks can be higher."
        )
    peak_gib = peak_mib / 1024 if peak_mib else None
    run = LoggedRun(imported.scenario, None, peak_gib, launch.out_of_memory, imported.notes + notes)
    return run, [ms for part in _starts(launch.reports) for ms in _steady_ms(part, batch)]


def _starts(reports: Iterable[_Report]) -> Iterator[list[_Report]]:
    """Split where the count goes back, as after a restart that printed no arguments."""
    part: list[_Report] = []
    for report in reports:
        if part and report.iteration < part[-1].iteration:
            yield part
            part = []
        part.append(report)
    yield part


def _steady_ms(reports: list[_Report], batch: int | None) -> list[float]:
    """The first report includes the start, and the first at a new batch may include the old."""
    steady = [
        report
        for before, report in pairwise(reports)
        if report.batch == batch
        and (before.batch == batch or report.iteration == before.iteration + 1)
        and not report.has_skipped
    ]
    warm = [report for report in steady if report.iteration >= reports[0].iteration + _WARM_UP]
    return [report.step_ms for report in warm or steady[len(steady) // 2 :]]


def _merged(parts: list[tuple[LoggedRun, list[float]]]) -> LoggedRun:
    runs, times = [run for run, _ in parts], [ms for _, own in parts for ms in own]
    notes = list(dict.fromkeys(note for run in runs for note in run.notes))
    if not times and not runs[0].out_of_memory:
        notes.append("It has no steady iteration, so only its memory is used.")
    peak_gib = max(run.peak_gib or 0 for run in runs) or None
    return runs[0]._replace(
        step_ms=median(times) if times else None, peak_gib=peak_gib, notes=notes
    )
