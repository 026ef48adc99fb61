"""What a job and those who follow it share: `slurm/NAME/` in the run's folder.

job.json      what to run
plan.json     the plan, as submitted
job.sbatch    the batch script
submitting    locked while `sbatch` runs
job-id        written once, by the submitter or by the job, whichever is first
attempt.json  the latest start of the job, and how it ended
stdout.txt    what that attempt printed as its answer
cancelled     there once the job is to be cancelled
"""

import os
import secrets
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pipeloom.simulator.base.documents import read_document
from pipeloom.simulator.base.schema import Schema
from pipeloom.simulator.base.storage import write_atomically, write_json, writing

LOG = "log.txt"
NO_JOB = "none"  # In place of an id: the submission was given up.
STOPPED_STATUSES = (128 + signal.SIGTERM, 128 + signal.SIGUSR1)  # Of a run that can go on.


class JobSpec(Schema):
    flags: list[str]
    """Those of `pipeloom run`."""
    ranks_per_node: int
    saves: bool
    earlier_run_ns: int | None = None
    """When a run that the folder already held had begun."""


class Attempt(Schema):
    number: int
    nodes: str
    fruitless: int = 0
    """How many attempts in a row have been stopped before they saved a step."""
    exit_status: int | None = None
    error: str | None = None
    requeued: bool = False


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @classmethod
    def of_run(cls, out: Path, name: str) -> Self:
        return cls(out.absolute() / "slurm" / name)

    @classmethod
    def all_of_run(cls, out: Path) -> list[Self]:
        return [cls(file.parent) for file in sorted(out.absolute().glob("slurm/*/job.json"))]

    @property
    def out(self) -> Path:
        return self.path.parents[1]

    @property
    def log(self) -> Path:
        return self.out / LOG

    @property
    def plan(self) -> Path:
        return self.path / "plan.json"

    @property
    def script(self) -> Path:
        return self.path / "job.sbatch"

    @property
    def submission_lock(self) -> Path:
        return self.path / "submitting"

    @property
    def stdout(self) -> Path:
        return self.path / "stdout.txt"

    def spec(self) -> JobSpec:
        return JobSpec.parse(read_document(self.path / "job.json"))

    def write_spec(self, spec: JobSpec) -> None:
        write_json(self.path / "job.json", spec.model_dump())

    def attempt(self) -> Attempt | None:
        file = self.path / "attempt.json"
        return Attempt.parse(read_document(file)) if file.exists() else None

    def write_attempt(self, attempt: Attempt) -> None:
        write_json(self.path / "attempt.json", attempt.model_dump())

    def job_id(self) -> str | None:
        with suppress(FileNotFoundError):
            return (self.path / "job-id").read_text().strip()
        return None

    def claim(self, job_id: str) -> str:
        """Make this the run's job unless it has one, and return the id that counts."""
        if self.job_id() is None:
            draft = self.path / f".job-id.{secrets.token_hex(4)}"
            write_atomically(draft, f"{job_id}\n")
            with writing(self.path), suppress(FileExistsError):
                os.link(draft, self.path / "job-id")  # Unlike a rename, this never replaces.
            draft.unlink()
        return self.job_id() or job_id

    def is_cancelled(self) -> bool:
        return (self.path / "cancelled").exists()

    def mark_cancelled(self) -> None:
        write_atomically(self.path / "cancelled", "")
