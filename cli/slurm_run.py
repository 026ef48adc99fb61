"""`pipeloom run --launcher slurm`: submits the run, shows its log, and answers as it would."""

import json
import os
import secrets
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeloom.cli.output import log, print_json, say
from pipeloom.cli.progress import progress_bar
from pipeloom.executor.launch.local_device import is_cpu
from pipeloom.executor.training.folders import lock_folders
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.simulator.base.errors import InputError, RunError, StoppedError, exit_status
from pipeloom.simulator.base.storage import format_json
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.plan.plan_file import plan_to_dict
from pipeloom.simulator.slurm import commands
from pipeloom.simulator.slurm.job import JobStatus, SlurmJob
from pipeloom.simulator.slurm.job_folder import LOG, JobFolder
from pipeloom.simulator.slurm.options import Resources
from pipeloom.simulator.spec.run_options import RunOptions, as_flags
from pipeloom.simulator.spec.scenario import Scenario

_POLL_S = 0.2
_CANCELLING_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_under_slurm(
    source: Scenario | Plan,
    options: RunOptions,
    sbatch_options: Sequence[str],
    detach: bool,
    as_json: bool,
) -> None:
    assert options.folder is not None
    file = options.folder / LOG
    shown = file.stat().st_size if file.exists() else 0
    job = _job_under_way(options) or _submit(source, options, sbatch_options, as_json)
    job_id = job.folder.job_id()
    if detach:
        if as_json:
            print_json({"ok": True, "job_id": job_id, "out": str(options.folder)})
        else:
            say(f"Slurm job {job_id} will log to {job.folder.log}.")
        return
    log(f"Following Slurm job {job_id}. Ctrl-C cancels it, and it outlives a closed terminal.")
    with _cancelling_on_signal(job) as signals:
        status = _follow(job, shown)
    _answer(job, status, signals, as_json)


def _job_under_way(options: RunOptions) -> SlurmJob | None:
    assert options.folder is not None
    for job in map(SlurmJob, JobFolder.all_of_run(options.folder)):
        if job.find() and not (status := job.poll()).has_ended:
            if options.auto_resume:
                return job
            raise InputError(
                f"{options.folder} is in use by Slurm job {status.job_id}, which is "
                f"{status.state}. Add --auto-resume to follow it, or give another --out.",
                "out",
            )
    return None


def _submit(
    source: Scenario | Plan, options: RunOptions, sbatch_options: Sequence[str], as_json: bool
) -> SlurmJob:
    assert options.folder is not None
    has_gpus = commands.has_gpus()
    if isinstance(source, Scenario) and not has_gpus and "device" not in source.model_fields_set:
        source = source.replace(device="cpu")
    job = SlurmJob(JobFolder.of_run(options.folder, secrets.token_hex(4)))
    with lock_folders(options):  # Bad input is refused now, and not after a wait in the queue.
        run = resolve_run(source, options, progress_bar, elsewhere=True)
        setup = run.plan.setup
        on_gpus = has_gpus and not (options.rehearse or is_cpu(setup.device))
        resources = Resources.of(run.ranks, setup.gpus_per_node, on_gpus)
        flags = as_flags(options.model_dump(mode="json", exclude_defaults=True) | {"json": as_json})
        job.write_files(format_json(plan_to_dict(run.plan)), flags, resources, run.saves)
    try:
        job.submit(resources, sbatch_options, Path.cwd(), os.environ)
    except BaseException:
        job.cancel()  # In case the controller took it after all.
        raise
    return job


@contextmanager
def _cancelling_on_signal(job: SlurmJob) -> Iterator[list[int]]:
    """Yield the signals so far. A second one stops waiting for the job to end."""
    signals: list[int] = []

    def cancel(number: int, _: object) -> None:
        if signals:
            job_id = job.folder.job_id()
            raise StoppedError(f"left Slurm job {job_id} to end. See `squeue -j {job_id}`.", number)
        signals.append(number)
        job.cancel()

    handlers = {number: signal.signal(number, cancel) for number in _CANCELLING_SIGNALS}
    # As for a local run, this asks for a checkpoint. The job is then requeued.
    handlers[signal.SIGUSR1] = signal.signal(signal.SIGUSR1, lambda *_: job.warn())
    try:
        yield signals
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _follow(job: SlurmJob, shown: int) -> JobStatus:
    """Copy the job's log from byte `shown` on, and say why the job waits."""
    last = None
    while True:
        status = job.poll()
        with suppress(FileNotFoundError), job.folder.log.open("rb") as stream:
            stream.seek(shown)
            lines, newline, _ = stream.read().rpartition(b"\n")
            shown += len(lines + newline)
            print((lines + newline).decode(errors="replace"), end="", file=sys.stderr, flush=True)
        if status.has_ended:
            return status
        if status != last and status.reason:
            log(f"Slurm job {status.job_id} is {status.state}: {status.reason}")
        last = status
        time.sleep(_POLL_S)


def _answer(job: SlurmJob, status: JobStatus, signals: list[int], as_json: bool) -> None:
    printed = job.folder.stdout.read_text() if job.folder.stdout.exists() else ""
    document = {"ok": status.state == "succeeded"}
    if as_json:
        # A job that was submitted without --json has left its result in the folder.
        is_json = "--json" in job.folder.spec().flags and printed.startswith("{")
        document |= json.loads(printed.splitlines()[0]) if is_json else job.result() or {}
    else:
        print(printed, end="")
    error = None if status.state == "succeeded" else _error(job, status, signals)
    if as_json:
        failure = {"ok": False, "error": str(error)} if error else {}
        print_json(document | failure | {"job_id": status.job_id})
    if error:
        log(f"Error: {error}")
        sys.exit(exit_status(error))


def _error(job: SlurmJob, status: JobStatus, signals: list[int]) -> InputError | RunError:
    message = status.reason or f"Slurm job {status.job_id} was cancelled."
    if signals:
        return StoppedError(message, signals[0])
    attempt = job.folder.attempt()
    was_refused = status.state == "failed" and attempt and attempt.exit_status == 2
    return InputError(message) if was_refused else RunError(message)
