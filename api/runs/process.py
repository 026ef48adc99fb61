"""One run as a process: `pipeloom run`, with the run's own folder as its `--out`.

The log is locked when it is opened, and every rank inherits it as stderr. The lock is therefore
free exactly when the run's last process is gone, which even a later server can tell.
"""

import asyncio
import fcntl
import os
import signal
from asyncio.subprocess import DEVNULL, Process
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeloom.api.data_folder import DataFolder
from pipeloom.api.runs.admission import CPU
from pipeloom.api.runs.request import RunRequest
from pipeloom.api.store.runs import RunOutcome
from pipeloom.api.subprocesses import python_command, signal_group, start_subprocess
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import KIB
from pipeloom.simulator.base.storage import write_atomically, writing
from pipeloom.simulator.results.run_folder import RunFolder

LOG = "log.txt"
_PLAN = "submitted-plan.json"
_GRACE_S = 5.0
_POLL_S = 0.02


class RunProcess:
    def __init__(self, folder: DataFolder, run_id: str, devices: list[str]) -> None:
        self.devices = devices
        self._folder = folder
        self._out = folder.run_dir(run_id)
        self._stopped: asyncio.Future[RunOutcome] = asyncio.get_running_loop().create_future()

    def stop(self, outcome: RunOutcome) -> None:
        """Make `run` end its processes and return `outcome`."""
        if not self._stopped.done():
            self._stopped.set_result(outcome)

    async def run(self, plan_file: bytes, request: RunRequest) -> RunOutcome:
        """Return how the run ended, once none of its processes is left."""
        await asyncio.to_thread(write_atomically, self._out / _PLAN, plan_file)
        process = await self._start(request)
        exited = asyncio.ensure_future(process.wait())
        either: list[asyncio.Future[Any]] = [exited, self._stopped]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        exited_by_itself = exited.done()
        if not exited_by_itself:
            signal_group(process, signal.SIGTERM)
            await asyncio.wait([exited], timeout=_GRACE_S)
        signal_group(process, signal.SIGKILL)
        code = await exited
        await wait_until_gone(self._out)
        return (
            await asyncio.to_thread(self._outcome, code)
            if exited_by_itself
            else self._stopped.result()
        )

    async def _start(self, request: RunRequest) -> Process:
        command = [
            *python_command("pipeloom.api.runs.watchdog"),
            *python_command("pipeloom.cli"),
            *("run", str(self._out / _PLAN), "--json"),
            *request.flags(out=self._out, **input_paths(self._folder, request)),
        ]
        gpus = ",".join(device for device in self.devices if device != CPU)
        with writing(self._out / LOG):
            log = (self._out / LOG).open("ab")
        with log:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            environment = {"CUDA_VISIBLE_DEVICES": gpus}
            return await start_subprocess(command, self._folder.root, DEVNULL, log, environment)

    def _outcome(self, code: int) -> RunOutcome:
        result = RunFolder(self._out).result()  # A failed verification has one too.
        if code == 0:
            return RunOutcome("succeeded", result=result)
        with (self._out / LOG).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 8 * KIB))
            tail = "\n" + log.read().decode(errors="replace")
        _, found, message = tail.rpartition("\nError: ")
        error = message.strip() if found else f"the run ended with status {code}. See its log."
        if code == 2 and not (found and message.endswith("\n")):  # A refusal always says why.
            error = f"{self._out / LOG}: cannot be written. The disk or your quota may be full."
        return RunOutcome("failed", error, result)


def input_paths(folder: DataFolder, request: RunRequest) -> dict[str, Path]:
    """Return what the request's `data` and `resume` stand for, or raise `InputError`."""
    paths = {}
    if request.data is not None:
        paths["data"] = folder.locate(request.data, "data")
        if not os.path.isfile(paths["data"]):  # noqa: PTH113 - `Path.is_file` raises on a long name.
            raise InputError(f"data: the data folder has no file '{request.data[:200]}'.", "data")
    if request.resume is not None:
        paths["resume"] = folder.run_dir(request.resume)
    return paths


async def wait_until_gone(run_dir: Path) -> None:
    """Wait for the processes of a run that has been killed, for as long as that can take."""
    with suppress(FileNotFoundError, TimeoutError), (run_dir / LOG).open("rb") as log:
        async with asyncio.timeout(2 * _GRACE_S):
            while True:
                with suppress(BlockingIOError):
                    return fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
                await asyncio.sleep(_POLL_S)
