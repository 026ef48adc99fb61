"""The program of the batch job. It starts a torchrun on each node, and requeues a stopped run."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from pipeloom.simulator.base.limits import KIB
from pipeloom.simulator.base.storage import writing
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.slurm import commands
from pipeloom.simulator.slurm.commands import NoAnswerError, RefusedError
from pipeloom.simulator.slurm.job_folder import STOPPED_STATUSES, Attempt, JobFolder, JobSpec
from pipeloom.simulator.spec.run_options import ONE_SIGNAL_VARIABLE

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_MOST_FRUITLESS = 3
_POLL_S = 0.2
_STRAGGLERS_S = 20  # How long the other nodes may take to end after the first.


def main() -> None:
    received: list[int] = []
    for number in _SIGNALS:
        signal.signal(number, lambda number, _: received.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    folder, job_id = JobFolder(Path(sys.argv[1])), os.environ["SLURM_JOB_ID"]
    if folder.claim(job_id) != job_id or folder.is_cancelled():
        sys.exit(f"Slurm job {job_id} ends at once: its run was cancelled, or has another job.")
    sys.exit(_attempt(folder, job_id, received))


def _attempt(folder: JobFolder, job_id: str, received: list[int]) -> int:
    spec, earlier, run = folder.spec(), folder.attempt(), RunFolder(folder.out)
    attempt = Attempt(
        number=earlier.number + 1 if earlier else 1,
        nodes=os.environ["SLURM_JOB_NODELIST"],
        fruitless=earlier.fruitless if earlier else 0,
    )
    folder.write_attempt(attempt)
    again = f" again, for attempt {attempt.number}," if earlier else ""
    _log(f"Slurm job {job_id} starts{again} on {attempt.nodes}.")
    flags = spec.flags
    if earlier and run.begun_ns() != spec.earlier_run_ns:  # The run in the folder is this job's.
        flags = [*(flag for flag in flags if flag != "--overwrite"), "--auto-resume"]
    log_start, checkpoint = folder.log.stat().st_size, run.latest_checkpoint()
    status = _run_ranks(folder, spec, flags, received)
    error = _error_in_log(folder.log, log_start, status) if status else None
    attempt = attempt.model_copy(update={"exit_status": status, "error": error})
    if status in STOPPED_STATUSES:
        fruitless = attempt.fruitless + 1 if run.latest_checkpoint() == checkpoint else 0
        attempt = _requeue(folder, job_id, attempt.model_copy(update={"fruitless": fruitless}))
    folder.write_attempt(attempt)
    return status


def _run_ranks(folder: JobFolder, spec: JobSpec, flags: list[str], received: list[int]) -> int:
    run = RunFolder(folder.out)
    begun_ns = run.begun_ns()
    # Slurm may signal the ranks too, and its own SIGKILL is what ends a save that takes too long.
    environment = os.environ | {ONE_SIGNAL_VARIABLE: "1"}
    if cpus := environment.get("SLURM_CPUS_PER_TASK"):  # Some versions of srun do not inherit it.
        environment["SRUN_CPUS_PER_TASK"] = cpus
    with writing(folder.stdout), folder.stdout.open("wb") as stdout:
        command = [*_srun_command(spec), "run", str(folder.plan), *flags]
        srun = subprocess.Popen(command, stdout=stdout, env=environment)
    forwarded = False
    while True:
        with suppress(subprocess.TimeoutExpired):
            status = srun.wait(_POLL_S)
            return status if status >= 0 else 128 - status
        # The warning waits for a first step, or a short time limit would never let one happen.
        if received and spec.saves and not forwarded and run.has_stepped_since(begun_ns):
            srun.send_signal(signal.SIGUSR1)  # srun forwards this one, but kills on SIGTERM.
            forwarded = True


def _srun_command(spec: JobSpec) -> list[str]:
    nodes, address = int(os.environ["SLURM_JOB_NUM_NODES"]), "127.0.0.1"
    if nodes > 1:
        address = commands.node_address(os.environ["SLURMD_NODENAME"])
    with socket.socket() as probe:  # Slurm runs this program on the job's first node.
        probe.bind(("", 0))
        port = probe.getsockname()[1]
    return [
        *("srun", "--export=ALL", "--quiet", "--kill-on-bad-exit=0", f"--wait={_STRAGGLERS_S}"),
        *(sys.executable, "-m", "pipeloom.executor.launch.agent"),
        *(f"--nnodes={nodes}", f"--nproc-per-node={spec.ranks_per_node}"),
        *(f"--master-addr={address}", f"--master-port={port}", "-m", "pipeloom.executor"),
    ]


def _requeue(folder: JobFolder, job_id: str, attempt: Attempt) -> Attempt:
    """Requeue the job, unless Slurm is already ending it: to cancel it, or to requeue it itself."""
    try:
        entry = commands.queue_entry(job_id, folder.script)
        if folder.is_cancelled() or not entry or entry.state != "RUNNING":
            return attempt
        if attempt.fruitless >= _MOST_FRUITLESS:
            error = f"stopped {_MOST_FRUITLESS} times before it saved a step. Give it more --time."
            return attempt.model_copy(update={"error": f"Slurm job {job_id} was {error}"})
        requeued = attempt.model_copy(update={"requeued": True})
        folder.write_attempt(requeued)  # Now, since a requeue ends this program.
        _log(f"Slurm job {job_id} is requeued, and will go on from its last checkpoint.")
        commands.call("scontrol", "requeue", job_id)
    except (NoAnswerError, RefusedError) as refusal:
        _log(error := f"Slurm job {job_id} could not be requeued: {refusal}")
        return attempt.model_copy(update={"error": f"{error} The run was {attempt.error}"})
    return requeued


def _error_in_log(log: Path, start: int, status: int) -> str:
    """Return the attempt's first error. Later ones are its echoes on other nodes."""
    with log.open("rb") as stream:
        stream.seek(max(start, stream.seek(0, os.SEEK_END) - 64 * KIB))
        text = stream.read().decode(errors="replace")
    for pattern in (r"^Error: (.*(?:\n .*)*)", r"^(?:srun|slurmstepd\S*): error: (.*)"):
        if found := re.search(pattern, text, re.MULTILINE):
            return found[1]
    if status in STOPPED_STATUSES:
        return "stopped by a signal."
    return f"the run ended with status {status}. See its log."


def _log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
