"""The local launcher. A run is a `pipeloom run` process, which ends with the server.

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
from pipeloom.api.machine import Machine
from pipeloom.api.runs.admission import CPU, Need, admit, free_devices
from pipeloom.api.runs.launcher import Submission
from pipeloom.api.runs.request import RunRequest, run_flags
from pipeloom.api.store.plans import Plans, PlanSummary
from pipeloom.api.store.runs import RunOutcome
from pipeloom.api.subprocesses import python_command, signal_group, start_subprocess
from pipeloom.simulator.base.limits import KIB
from pipeloom.simulator.base.storage import write_atomically, writing
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.slurm.job_folder import LOG, STOPPED_STATUSES

_PLAN = "submitted-plan.json"
_GRACE_S = 5.0
_POLL_S = 0.02
_INTERRUPTED = RunOutcome("interrupted", "the service stopped while this run was in flight.")


class LocalLauncher:
    name = "local"
    has_own_queue = False

    def __init__(self, folder: DataFolder, plans: Plans, machine: Machine) -> None:
        self.folder, self.plans, self._machine = folder, plans, machine
        self.taken: set[str] = set()  # The devices of the runs in flight.

    def admit(self, plan: PlanSummary, request: RunRequest, verify_gib: float) -> Need:
        # A run on the CPU will give its memory back, and the next is admitted again by then.
        measure = None if CPU in self.taken else self._machine.measure_free_gib
        return admit(self._machine, plan, request, verify_gib, measure() if measure else None)

    def has_room(self, need: Need) -> bool:
        return free_devices(self._machine, need, self.taken) is not None

    def submit(self, submission: Submission) -> "RunProcess":
        devices = free_devices(self._machine, submission.need, self.taken) or []
        self.taken.update(devices)
        return RunProcess(self, submission, devices)

    async def reattach(self, run_id: str, request: RunRequest) -> RunOutcome:
        await wait_until_gone(self.folder.run_dir(run_id))
        return _INTERRUPTED


class RunProcess:
    def __init__(self, launcher: LocalLauncher, submission: Submission, devices: list[str]) -> None:
        self._launcher, self._request, self._devices = launcher, submission.request, devices
        self._folder = launcher.folder
        self._out = launcher.folder.run_dir(submission.run_id)
        self._stopped: asyncio.Future[RunOutcome] = asyncio.get_running_loop().create_future()

    async def poll(self) -> RunOutcome:
        try:
            return await self._run(await self._launcher.plans.file(self._request.own_plan_id))
        finally:
            self._launcher.taken.difference_update(self._devices)

    async def cancel(self) -> None:
        self._stop(RunOutcome("cancelled"))

    def release(self) -> None:
        self._stop(_INTERRUPTED)

    def _stop(self, outcome: RunOutcome) -> None:
        """Make `_run` end its processes and return `outcome`."""
        if not self._stopped.done():
            self._stopped.set_result(outcome)

    async def _run(self, plan_file: bytes) -> RunOutcome:
        """Return how the run ended, once none of its processes is left."""
        await asyncio.to_thread(write_atomically, self._out / _PLAN, plan_file)
        process = await self._start()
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

    async def _start(self) -> Process:
        command = [
            *python_command("pipeloom.api.runs.watchdog"),
            *python_command("pipeloom.cli"),
            *("run", str(self._out / _PLAN)),
            *run_flags(self._folder, self._out, self._request),
        ]
        gpus = ",".join(device for device in self._devices if device != CPU)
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
        return RunOutcome("interrupted" if code in STOPPED_STATUSES else "failed", error, result)


async def wait_until_gone(run_dir: Path) -> None:
    """Wait for the processes of a run that has been killed, for as long as that can take."""
    with suppress(FileNotFoundError, TimeoutError), (run_dir / LOG).open("rb") as log:
        async with asyncio.timeout(2 * _GRACE_S):
            while True:
                with suppress(BlockingIOError):
                    return fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
                await asyncio.sleep(_POLL_S)
