"""Slurm's own commands, called without a shell. None of them needs the accounting database."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pipeloom.simulator.base.errors import InputError, RunError

_TIMEOUT_S = 120.0  # Slurm's own MessageTimeout comes first.
_NO_ANSWER = re.compile(
    "unable to contact slurm controller|socket timed out|zero bytes were transmitted|"
    "communication connection failure|connection refused|standby mode|temporarily unavailable",
    re.IGNORECASE,
)
# These would filter or reformat an answer.
_DISPLAY_VARIABLES = ("SQUEUE_", "SINFO_", "SCANCEL_")


class RefusedError(InputError):
    """Slurm has answered, with an error."""


class NoAnswerError(RunError):
    """The controller has not answered. It may still have acted on the request."""


class QueueEntry(NamedTuple):
    state: str
    reason: str


def check_installed() -> None:
    for name in ("sbatch", "squeue", "scancel", "sinfo"):
        if shutil.which(name) is None:
            raise InputError(
                f"--launcher slurm needs Slurm's `{name}`, which is not on PATH. Start Pipeloom "
                "on a login node of the cluster.",
                "launcher",
            )


def call(
    *words: str, environment: Mapping[str, str] = os.environ, keep_open: Sequence[int] = ()
) -> str:
    """Return a command's output. It inherits the descriptors `keep_open`, and so their locks."""
    variables = {k: v for k, v in environment.items() if not k.startswith(_DISPLAY_VARIABLES)}
    try:
        done = subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=variables,
            pass_fds=keep_open,
            timeout=_TIMEOUT_S,
            start_new_session=True,  # Ctrl-C must not cut a request short.
        )
    except subprocess.TimeoutExpired:
        raise _no_answer(f"{words[0]} waited for {_TIMEOUT_S:g} s") from None
    except OSError as error:
        raise _no_answer(f"{words[0]} cannot be started: {error.strerror}") from None
    if done.returncode == 0:
        return done.stdout
    cause = " ".join(re.sub(rf"{words[0]}: (error: )?", "", done.stderr).split()).rstrip(".")
    if done.returncode < 0 or _NO_ANSWER.search(cause):
        raise _no_answer(cause or f"{words[0]} was killed")
    raise RefusedError(f"{words[0]} refused: {cause}.")


def _no_answer(cause: str) -> NoAnswerError:
    return NoAnswerError(f"Slurm's controller does not answer: {cause}.")


def queue_entry(job_id: str, script: Path) -> QueueEntry | None:
    """Return None once Slurm has forgotten the job, some minutes after its end."""
    try:
        lines = _squeue(f"--jobs={job_id}", "--format=%T|%r|%o")
    except RefusedError as error:
        if "Invalid job id" in str(error):
            return None
        raise _no_answer(str(error).rstrip(".")) from None
    for line in lines:
        if _runs_script(line, script):  # Ids are used again.
            state, reason, _ = line.split("|", 2)
            return QueueEntry(state, "" if reason == "None" else reason)
    return None


def job_of_script(script: Path) -> str | None:
    """Return the id of this user's job that runs `script`."""
    try:
        lines = _squeue(f"--user={os.getuid()}", "--format=%A %o")
    except RefusedError as error:  # The job may exist all the same.
        raise _no_answer(str(error).rstrip(".")) from None
    return next((line.split()[0] for line in lines if _runs_script(line, script)), None)


def has_gpus() -> bool:
    return "gpu" in call("sinfo", "--all", "--noheader", "--format=%G")


def node_address(name: str) -> str:
    return call("sinfo", "--all", "--noheader", f"--nodes={name}", "--format=%o").split()[0]


def lost_nodes(node_list: str) -> list[str]:
    """Return those that are down or do not respond, each with Slurm's reason."""
    words = ("--all", "--noheader", "--Node", f"--nodes={node_list}", "--format=%T %N (%E)")
    nodes = (line.partition(" ") for line in call("sinfo", *words).splitlines())
    lost = (node for state, _, node in nodes if state.startswith(("down", "fail")) or "*" in state)
    return sorted(set(lost))


def _runs_script(line: str, script: Path) -> bool:
    """A job's folder has a random name, and may be reached by several paths."""
    return f"/{script.parent.name}/{script.name}" in line


def _squeue(*options: str) -> list[str]:
    text = call("squeue", "--all", "--noheader", "--states=all", *options)
    return re.split(r"\n(?=\d+ )", text)  # A script's path may hold a line break.
