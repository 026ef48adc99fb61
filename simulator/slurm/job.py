"""Submits a run's job exactly once, follows it and cancels it.

All state is in Slurm and in the job's folder, so any process can take over from one that died.
"""

import fcntl
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pipeloom.simulator.base.storage import write_atomically, writing
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.slurm import commands
from pipeloom.simulator.slurm.commands import NoAnswerError, QueueEntry, RefusedError
from pipeloom.simulator.slurm.job_folder import (
    NO_JOB,
    STOPPED_STATUSES,
    Attempt,
    JobFolder,
    JobSpec,
)
from pipeloom.simulator.slurm.options import Resources, sbatch_options

_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.25, 10.0

_SCRIPT = """\
#!/bin/sh
# Its arguments are a Python and the job's folder. Signals wait until the job can act on them.
exec "$1" -P -c '
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
from pipeloom.simulator.slurm.batch import main
main()
' "$2"
"""

# Inside an allocation, these would describe the outer job to the new one.
_OUTER_JOB = ("SLURM_", "SRUN_")
_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"}
_CUT_SHORT = {
    "TIMEOUT": "reached its time limit",
    "DEADLINE": "could not end before its deadline",
    "PREEMPTED": "was preempted, and the cluster does not requeue",
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "got a node that did not boot",
}
_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", *_CUT_SHORT}


class JobStatus(NamedTuple):
    state: Literal["queued", "running", "succeeded", "failed", "cancelled", "interrupted"]
    job_id: str | None
    reason: str | None = None  # Why it waits, or why it did not succeed.

    @property
    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")


class SlurmJob:
    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        self._status = JobStatus("queued", None)
        self._files: object = None
        self._changed_s = self._next_poll_s = 0.0

    def write_files(
        self, plan_file: str | bytes, flags: list[str], resources: Resources, saves: bool
    ) -> None:
        write_atomically(self.folder.plan, plan_file)
        write_atomically(self.folder.script, _SCRIPT)
        spec = JobSpec(
            flags=flags,
            ranks_per_node=resources.ranks_per_node,
            saves=saves,
            earlier_run_ns=RunFolder(self.folder.out).begun_ns(),
        )
        self.folder.write_spec(spec)

    def submit(
        self,
        resources: Resources,
        options: Sequence[str],
        cwd: Path,
        environment: Mapping[str, str],
    ) -> None:
        """After a crash or a `NoAnswerError`, call this again only if `find` finds nothing."""
        folder = self.folder
        with self._submission_lock() as lock:
            answer = commands.call(
                "sbatch",
                *sbatch_options(resources, options, cwd, folder.log),
                *(str(folder.script), sys.executable, str(folder.path)),
                environment={
                    name: value
                    for name, value in environment.items()
                    if name.startswith("SLURM_CONF") or not name.startswith(_OUTER_JOB)
                },
                keep_open=[lock],
            )
        job_id = answer.strip().rpartition("\n")[2].partition(";")[0]
        if not job_id.isdecimal():
            raise RefusedError(f"sbatch gave no job id, but {answer.strip()[:200]!r}.")
        if folder.claim(job_id) != job_id:  # It was cancelled meanwhile, or is a second job.
            commands.call("scancel", job_id)

    def find(self) -> bool:
        """Return whether the submission is settled, even if its submitter died during `sbatch`.

        Should the controller act on a request still later, only the job that claims the folder
        runs.
        """
        if self.folder.job_id() is None and self.folder.submission_lock.exists():
            with self._submission_lock():
                if job_id := commands.job_of_script(self.folder.script):
                    self.folder.claim(job_id)
        # A job that Slurm has already forgotten has claimed the folder itself.
        return self.folder.job_id() is not None

    def warn(self) -> None:
        """Have a running job save and be requeued, as before its time limit."""
        with suppress(NoAnswerError, RefusedError):
            if self._status.state == "running" and self._status.job_id:
                commands.call("scancel", "--batch", "--signal=USR1", self._status.job_id)

    def result(self) -> dict[str, Any] | None:
        """Return the run's result, unless that is of a run which the folder held before."""
        run, attempt = RunFolder(self.folder.out), self.folder.attempt()
        if attempt is None:
            return None
        is_own = attempt.exit_status == 0 or run.begun_ns() != self.folder.spec().earlier_run_ns
        return run.result() if is_own else None

    def cancel(self) -> None:
        """Have the job cancelled by the next `poll` that reaches the controller."""
        self.folder.mark_cancelled()
        self.folder.claim(NO_JOB)

    def poll(self) -> JobStatus:
        """Call this as often as you like: the longer nothing changes, the less it asks Slurm."""
        job_id, attempt = self.folder.job_id(), self.folder.attempt()
        files, now_s = (job_id, attempt, self.folder.is_cancelled()), time.monotonic()
        if files != self._files:
            self._files, self._changed_s = files, now_s
        elif now_s < self._next_poll_s:
            return self._status
        status = self._ask(job_id)
        if status != self._status:
            self._status, self._changed_s = status, now_s
        wait_s = min(max((now_s - self._changed_s) / 4, _SHORTEST_POLL_S), _LONGEST_POLL_S)
        self._next_poll_s = time.monotonic() + wait_s
        return status

    @contextmanager
    def _submission_lock(self) -> Iterator[int]:
        """`sbatch` inherits this lock, so one that outlives its caller is waited for."""
        with writing(self.folder.submission_lock):
            lock = self.folder.submission_lock.open("a")
        with lock:
            with suppress(OSError):  # Not every file system has locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()

    def _ask(self, job_id: str | None) -> JobStatus:
        if job_id is None:
            return self._status
        if job_id == NO_JOB:
            with suppress(NoAnswerError, RefusedError):  # It would end as soon as it started.
                if late := commands.job_of_script(self.folder.script):
                    commands.call("scancel", late)
            return JobStatus("cancelled", None)
        try:
            entry = commands.queue_entry(job_id, self.folder.script)
            if entry and entry.state not in {*_ENDED, "COMPLETING"} and self.folder.is_cancelled():
                commands.call("scancel", job_id)
            return self._status_of(job_id, entry, self.folder.attempt())
        except (NoAnswerError, RefusedError) as error:
            attempt = self.folder.attempt()
            if attempt and attempt.exit_status in (0, 1, 2):
                return self._ending(job_id, None, attempt)
            is_running = attempt is not None and attempt.exit_status is None
            return JobStatus("running" if is_running else "queued", job_id, str(error))

    def _status_of(
        self, job_id: str, entry: QueueEntry | None, attempt: Attempt | None
    ) -> JobStatus:
        if entry and entry.state == "COMPLETED" and not (attempt and attempt.exit_status == 0):
            return JobStatus("running", job_id)  # A network file system can lag behind.
        if entry is None or entry.state in _ENDED:
            return self._ending(job_id, entry, attempt)
        if entry.state not in _WAITING:
            paused = entry.state in ("SUSPENDED", "STOPPED")
            return JobStatus("running", job_id, entry.state.capitalize() if paused else None)
        reason = entry.reason or entry.state.capitalize()
        if attempt:
            lost = ", ".join(commands.lost_nodes(attempt.nodes))
            reason += f"; requeued after losing node {lost}" if lost else "; requeued"
        return JobStatus("queued", job_id, reason)

    def _ending(self, job_id: str, entry: QueueEntry | None, attempt: Attempt | None) -> JobStatus:
        state, job = entry and entry.state, f"Slurm job {job_id}"
        if attempt and attempt.exit_status == 0:
            return JobStatus("succeeded", job_id)
        if self.folder.is_cancelled():
            return JobStatus("cancelled", job_id)
        if state == "CANCELLED":
            return JobStatus("cancelled", job_id, f"{job} was cancelled from outside Pipeloom.")
        if state in _CUT_SHORT:
            lost = commands.lost_nodes(attempt.nodes) if attempt and state == "NODE_FAIL" else []
            which = f": {', '.join(lost)}" if lost else ""
            return JobStatus("interrupted", job_id, f"{job} {_CUT_SHORT[state]}{which}.")
        if state == "OUT_OF_MEMORY":
            advice = "Ask for more with --sbatch-option=--mem=SIZE."
            return JobStatus("failed", job_id, f"{job} ran out of memory. {advice}")
        if attempt and attempt.exit_status and not attempt.requeued:
            was_stopped = attempt.exit_status in STOPPED_STATUSES
            return JobStatus("interrupted" if was_stopped else "failed", job_id, attempt.error)
        if entry is None:
            cause = "was cancelled or lost a node, too long ago for Slurm to say which"
            return JobStatus("interrupted", job_id, f"{job} {cause}.")
        hint = "" if attempt else f" Its nodes must see {self.folder.out} and {sys.executable}."
        return JobStatus("failed", job_id, f"{job} failed ({entry.reason}).{hint} See its log.")
