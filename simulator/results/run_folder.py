"""A run folder is what `pipeloom run --out` keeps. Reading one needs no torch.

run.json        the format version, the kind of run and its settings
plan.json       the plan that ran
metrics.jsonl   one line a step, appended as the steps end
timelines/      step-000004-dp0.json: one measured step of one data-parallel replica
checkpoints/    step-000006/: renamed into place once complete
tensorboard/    with --tensorboard: an event file for each start
result.json     what `--json` prints; there once a run has ended, until a later one has
failure.txt     the fault that ended the run, if one did
"""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeloom.simulator.base.documents import parse_json, read_document
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import Schema, input_errors
from pipeloom.simulator.base.storage import (
    check_format_version,
    format_json,
    replacing,
    sync,
    write_atomically,
    write_json,
    writing,
)
from pipeloom.simulator.base.text import StrPath, read_text
from pipeloom.simulator.engine.timeline import Timeline
from pipeloom.simulator.engine.timeline_file import timeline_from_dict, timeline_to_dict
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.plan.plan_file import load_plan, plan_to_dict
from pipeloom.simulator.spec.run_options import RunKind

FORMAT_VERSION = 1


_RECORD, _PLAN, _METRICS, _RESULT = "run.json", "plan.json", "metrics.jsonl", "result.json"
_TIMELINES, _CHECKPOINTS, _TENSORBOARD = "timelines", "checkpoints", "tensorboard"
_FAILURE = "failure.txt"
_ENTRIES = (_RECORD, _PLAN, _METRICS, _RESULT, _TIMELINES, _CHECKPOINTS)
_TIMELINE_NAME = re.compile(r"step-([0-9]+)-dp([0-9]+)\.json")
_CHECKPOINT_NAME = re.compile(r"step-([0-9]+)")


class RunRecord(Schema):
    format_version: int = FORMAT_VERSION
    kind: RunKind
    steps: int
    """The step that the run was to reach."""
    settings: dict[str, Any]


def is_run_folder(path: StrPath) -> bool:
    return (Path(path).expanduser() / _RECORD).is_file()


@dataclass(frozen=True)
class RunFolder:
    """Each method reads the disk anew, so a run in progress can be followed."""

    path: Path

    def record(self) -> RunRecord:
        if not is_run_folder(self.path):
            raise InputError(
                f"{self.path} is not a run's folder: it has no {_RECORD}. "
                "Give the --out of an earlier `pipeloom run`."
            )
        with input_errors(str(self.path / _RECORD)):
            document = read_document(self.path / _RECORD)
            check_format_version(document, FORMAT_VERSION, "run")
            return RunRecord.parse(document)

    def plan(self) -> Plan:
        self.record()
        return load_plan(self.path / _PLAN)

    def metrics(self, offset: int = 0) -> tuple[list[dict[str, Any]], int]:
        """Return the complete lines from byte `offset` on, and the offset to ask for next."""
        file = self.path / _METRICS
        try:
            with file.open("rb") as stream:
                stream.seek(offset)
                data = stream.read()
        except FileNotFoundError:
            return [], offset
        except OSError as error:
            raise InputError(f"{file}: cannot be read: {error.strerror}.") from None
        whole = data[: data.rfind(b"\n") + 1]
        lines = whole.decode(errors="replace").splitlines()
        return [_row(line, file) for line in lines if line.strip()], offset + len(whole)

    def begun_ns(self) -> int | None:
        """Return when the run in this folder last began or resumed, by the file system's clock."""
        return _modified_ns(self.path / _RECORD)

    def has_stepped_since(self, begun_ns: int | None) -> bool:
        """Whether a run has begun since `begun_ns` was read, and has finished a step."""
        now_ns, stepped_ns = self.begun_ns(), _modified_ns(self.path / _METRICS)
        return now_ns != begun_ns and (stepped_ns or 0) > (now_ns or 0)

    def result(self) -> dict[str, Any] | None:
        """Return None until the run has ended, even if the run that it continues left a result."""
        file = self.path / _RESULT
        result: dict[str, Any] | None = read_document(file) if file.is_file() else None
        if isinstance(result, dict) and is_run_folder(self.path):
            steps = self.record().steps
            return result if result.get("steps", steps) == steps else None
        return result

    def failure(self) -> str | None:
        file = self.path / _FAILURE
        return read_text(file) if file.is_file() else None

    def record_failure(self, message: str) -> None:
        write_atomically(self.path / _FAILURE, message + "\n")

    def timelines(self) -> dict[int, list[Timeline]]:
        """Return each recorded step's timelines, one per data-parallel replica."""
        self.record()
        by_step: dict[int, list[Timeline]] = {}
        for (step, _), file in self._numbered(_TIMELINES, _TIMELINE_NAME):
            with input_errors(str(file)):
                by_step.setdefault(step, []).append(timeline_from_dict(read_document(file)))
        return by_step

    def median_timeline(self) -> Timeline | None:
        return median_timeline(self.timelines())

    def checkpoints(self) -> list[Path]:
        """Return the complete checkpoints, oldest first."""
        return [folder for _, folder in self._numbered(_CHECKPOINTS, _CHECKPOINT_NAME)]

    def latest_checkpoint(self) -> Path | None:
        return next(reversed(self.checkpoints()), None)

    def checkpoint_path(self, step: int) -> Path:
        return self.path / _CHECKPOINTS / f"step-{step:06d}"

    @property
    def tensorboard(self) -> Path:
        return self.path / _TENSORBOARD

    def event_files(self) -> list[Path]:
        return sorted(self.tensorboard.glob("events.out.tfevents.*.pipeloom"))

    def contents(self) -> list[Path]:
        """Return what a new run here would replace."""
        return [self.path / name for name in _ENTRIES if (self.path / name).exists()]

    def begin(self, record: RunRecord, plan: Plan, continue_after: int | None = None) -> None:
        """Remove an earlier run, or keep its checkpoints, its result and its metrics to a step."""
        kept = []
        if continue_after is not None:
            kept = [row for row in self.metrics()[0] if row["step"] <= continue_after]
        files: dict[StrPath, str | bytes] = {
            self.path / _PLAN: format_json(plan_to_dict(plan)),
            self.path / _METRICS: "".join(map(_line, kept)),
            self.path / _RECORD: format_json(record.model_dump(mode="json")),
        }
        # Nothing is removed until the new files are written.
        with replacing(files), writing(self.path):
            for checkpoint in self.checkpoints() if continue_after is None else ():
                self.discard(checkpoint)
            for file in self.event_files() if continue_after is None else ():
                file.unlink()
            for _, file in self._numbered(_TIMELINES, _TIMELINE_NAME):
                file.unlink()
            if continue_after is None:
                (self.path / _RESULT).unlink(missing_ok=True)
            (self.path / _FAILURE).unlink(missing_ok=True)

    def commit_checkpoint(self, draft: Path, path: Path, keep: int) -> None:
        """Rename a complete checkpoint into place, then remove all but the latest `keep`."""
        sync(self.path / _METRICS)  # So that a power cut keeps the metrics of its steps too.
        sync(draft)
        draft.rename(path)
        sync(path.parent)
        for old in self.checkpoints()[:-keep]:
            self.discard(old)

    def discard(self, checkpoint: Path) -> None:
        """Rename it first, so that a kill cannot leave half a checkpoint under its name."""
        hidden = checkpoint.with_name(".discarded")
        shutil.rmtree(hidden, ignore_errors=True)
        shutil.rmtree(checkpoint.rename(hidden))

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        file = self.path / _METRICS
        with writing(file), file.open("a", encoding="utf-8") as stream:
            stream.write(_line(row))

    def finish(
        self, result: Mapping[str, Any], timelines: Mapping[int, Sequence[Timeline]]
    ) -> None:
        for step, replicas in timelines.items():
            for replica, timeline in enumerate(replicas):
                file = self.path / _TIMELINES / f"step-{step:06d}-dp{replica}.json"
                write_atomically(file, json.dumps(timeline_to_dict(timeline)))
        write_json(self.path / _RESULT, result)

    def _numbered(self, folder: str, name: re.Pattern[str]) -> list[tuple[tuple[int, ...], Path]]:
        matches = ((name.fullmatch(entry.name), entry) for entry in (self.path / folder).glob("*"))
        return sorted((tuple(map(int, match.groups())), entry) for match, entry in matches if match)


def median_timeline(timelines: Mapping[int, Sequence[Timeline]]) -> Timeline | None:
    """Return the slowest replica's timeline of the median step."""

    def step_ms(timeline: Timeline) -> float:
        return timeline.step_ms

    steps = sorted((max(replicas, key=step_ms) for replicas in timelines.values()), key=step_ms)
    return steps[(len(steps) - 1) // 2] if steps else None


def _modified_ns(file: Path) -> int | None:
    try:
        return file.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def _row(line: str, file: Path) -> dict[str, Any]:
    row = parse_json(line, str(file))
    if not isinstance(row, dict) or type(row.get("step")) is not int:
        raise InputError(f"{file} is damaged: the line {line[:40]!r} has no step. Remove it.")
    return row


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, allow_nan=False) + "\n"
