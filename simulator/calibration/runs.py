"""Reads measured runs: JSON Lines, Pipeloom's run folders, and Megatron's logs."""

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from statistics import median
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import model_validator

from pipeloom.simulator.base.documents import format_of, parse_document, parse_json
from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import MAX_MEASURED_RUNS
from pipeloom.simulator.base.schema import (
    AS_WORD,
    PositiveAmount,
    Schema,
    input_errors,
    normal_key,
)
from pipeloom.simulator.base.text import StrPath, read_text
from pipeloom.simulator.formats.megatron_log import is_megatron_log, read_megatron_log
from pipeloom.simulator.formats.scenario_file import scenario_in
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.scenario import Scenario

Source = StrPath | Mapping[str, Any]

_NAME_KEYS = ("name", "case")
_JSON_LIST = re.compile(r"\s*\[\s*\{")
_JSON_LINES = re.compile(r'\s*+\{.*"scenario"', re.IGNORECASE)  # A log may start with a brace too.
_NO_DEVICE = "Megatron's logs do not name the GPU. Unless --device does, it is taken as h100."


class Measurement(Schema):
    measured_step_ms: PositiveAmount | None = None
    measured_peak_gib: PositiveAmount | None = None
    """The largest rank's."""
    memory_kind: Annotated[Literal["allocated", "reserved"], AS_WORD] = "allocated"
    out_of_memory: bool = False

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if not (self.measured_step_ms or self.measured_peak_gib or self.out_of_memory):
            raise InputError(
                "nothing was measured. Give measured_step_ms, measured_peak_gib or "
                "out_of_memory: true."
            )
        return self


class MeasuredRun(NamedTuple):
    name: str
    source: Scenario | Plan
    measured: Measurement


def read_runs(sources: Iterable[Source], notes: list[str]) -> list[MeasuredRun]:
    """Append to `notes` what the runs say but calibration does not use."""
    runs: list[MeasuredRun] = []
    unread: dict[str, None] = {}
    for number, source in enumerate(sources, 1):
        if isinstance(source, Mapping):
            found: Iterable[MeasuredRun] = [_from_row(source, f"run {number}", Path(), unread)]
        elif Path(source).expanduser().is_dir():
            found = [_from_folder(source, notes)]
        else:
            found = _from_text(read_text(source), source, unread, notes)
        for run in found:
            runs.append(run)
            if len(runs) > MAX_MEASURED_RUNS:
                raise LimitError(f"more runs than the limit of {MAX_MEASURED_RUNS:,}.", "runs")
    if not runs:
        raise InputError("there is no run to calibrate with.", "runs")
    if unread:
        notes.append(f"These keys of the runs were not used: {', '.join(list(unread)[:20])}.")
    return runs


def _from_text(
    text: str, path: StrPath, unread: dict[str, None], notes: list[str]
) -> Iterator[MeasuredRun]:
    if format_of(path) is None and not _JSON_LINES.match(text) and is_megatron_log(text):
        yield from _from_log(text, path, notes)
        return
    for place, row in _rows(text, path):
        yield _from_row(row, place, Path(path).expanduser().parent, unread)


def _from_log(text: str, path: StrPath, notes: list[str]) -> Iterator[MeasuredRun]:
    with input_errors(str(path)):
        runs = read_megatron_log(text)
    if _NO_DEVICE not in notes:
        notes.append(_NO_DEVICE)
    for number, run in enumerate(runs, 1):
        name = f"{path}, run {number}" if runs[1:] else str(path)
        notes += [f"{name}: {note}" for note in run.notes]
        keys = {"measured_step_ms": run.step_ms, "measured_peak_gib": run.peak_gib}
        measured = Measurement.parse(keys | {"out_of_memory": run.out_of_memory}, name)
        yield MeasuredRun(name, run.scenario, measured)


def _rows(text: str, path: StrPath) -> Iterator[tuple[str, object]]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path}: the file is empty.")
    first = lines[0][1].strip()
    if first.startswith("{") and ((first.endswith("}") and lines[1:]) or format_of(path) is None):
        for number, line in lines:
            place = f"{path}, line {number}"
            try:
                yield place, parse_json(line, place)
            except InputError as error:
                raise InputError(str(error).replace(f"{place}, line 1", place)) from None
    elif format_of(path) or _JSON_LIST.match(text):  # A run, a list of them, or the REST body.
        found = (parse_document if format_of(path) else parse_json)(text, str(path))
        found = found.get("runs", [found]) if isinstance(found, Mapping) else found
        for number, row in enumerate(found if isinstance(found, list) else [found], 1):
            yield f"{path}, run {number}", row
    else:
        raise InputError(
            f"{path} is neither JSON Lines, a Megatron log nor a run's folder. It starts with "
            f"{first[:40]!r}."
        )


def _from_row(row: object, place: str, folder: Path, unread: dict[str, None]) -> MeasuredRun:
    with input_errors(place):
        keys = {normal_key(k): v for k, v in row.items()} if isinstance(row, Mapping) else {}
        if not isinstance(keys.get("scenario"), Mapping):
            raise InputError(
                'a run is an object such as {"scenario": {"model": "llama3-8b", "pp": 4}, '
                '"measured_step_ms": 3200}.',
                "scenario",
            )
        scenario = scenario_in(keys.pop("scenario"), folder)
        names = [keys.pop(key) for key in _NAME_KEYS if key in keys]
        if "measured_peak_allocated_gib" in keys and "measured_peak_gib" not in keys:
            keys["measured_peak_gib"] = keys.pop("measured_peak_allocated_gib")
        # People keep their own columns beside a measurement. A misspelt one is still refused.
        known = Measurement.model_fields
        own = [key for key in keys if not get_close_matches(key[:80], known, cutoff=0.75)]
        unread |= dict.fromkeys(key[:80] for key in own)
        measured = Measurement.parse({k: v for k, v in keys.items() if k not in own})
    return MeasuredRun(str(names[0])[:200] if names else place, scenario, measured)


def _from_folder(path: StrPath, notes: list[str]) -> MeasuredRun:
    folder = RunFolder(Path(path).expanduser())
    record = folder.record()
    if record.kind != "training" or record.settings.get("stages"):
        what = "your own stages" if record.kind == "training" else record.kind
        raise InputError(f"{path} is a run of {what}. Only a model's training can calibrate.")
    result = folder.result() or {}
    step_ms = result.get("measured_step_ms")
    # The first step also finds the shapes and opens the links.
    if step_ms is None and (rows := folder.metrics()[0][1:]):
        step_ms = median(row["step_ms"] for row in rows)
        notes.append(f"{path} did not finish. Its time is the median of {len(rows)} steps.")
    # On a CPU, the peak is the whole process's.
    peaks = result.get("peak_memory_gib") if result.get("backend") == "nccl" else None
    crashed = "out of memory" in (folder.failure() or "")
    keys = {"measured_step_ms": step_ms, "measured_peak_gib": peaks and max(peaks)}
    keys["out_of_memory"] = crashed
    if step_ms is None and not crashed:
        raise InputError(f"{path} ended before its second step, so it has no step time.")
    return MeasuredRun(str(path), folder.plan(), Measurement.parse(keys, str(path)))
