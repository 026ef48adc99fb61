"""Subprocesses that cannot outlive the server.

Each leads its own process group and reads a pipe from the server. The system closes that pipe
however the server ends, `kill -9` included, and the child then kills its whole group.
"""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

from pipeloom.api.settings import TOKEN_VARIABLE


def python_command(module: str) -> list[str]:
    return [sys.executable, "-m", module]


async def start_subprocess(
    command: Sequence[str],
    cwd: Path,
    stdout: int,
    stderr: IO[bytes] | None = None,
    environment: Mapping[str, str] | None = None,
) -> Process:
    return await asyncio.create_subprocess_exec(
        *command,
        stdin=PIPE,
        stdout=stdout,
        stderr=stderr,
        cwd=cwd,
        env={**child_environment(), **(environment or {})},
        start_new_session=True,
    )


def child_environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
    return inherited | _safe_imports()


def signal_group(child: Process, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for zombies.
        os.killpg(child.pid, number)


def kill_own_group() -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    raise AssertionError("SIGKILL cannot be survived")


def _safe_imports() -> dict[str, str]:
    """Keep the working directory, which is the data folder, off the import path."""
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    absolute = os.pathsep.join(str(Path(entry).absolute()) for entry in entries)
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": absolute}
