"""Starts runs in the order of their arrival, as devices come free.

The database is the queue. Each change is written there before it is acted on or acknowledged, so
a new server carries on from the database alone.
"""

import asyncio
import logging
from typing import NamedTuple

from pipeloom.api.data_folder import DataFolder
from pipeloom.api.machine import Machine
from pipeloom.api.problems import ProblemError, internal_problem
from pipeloom.api.runs.admission import Need, admit, free_devices
from pipeloom.api.runs.process import RunProcess, input_paths, wait_until_gone
from pipeloom.api.runs.request import RunRequest
from pipeloom.api.store.plans import Plans
from pipeloom.api.store.runs import Run, RunOutcome, Runs
from pipeloom.simulator.base.errors import DiskFullError, InputError
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.scenario import Scenario

_RETRY_S = 1.0
_CANCELLED = RunOutcome("cancelled")
_INTERRUPTED = RunOutcome("interrupted", "the service stopped while this run was in flight.")

_log = logging.getLogger(__name__)


class _ActiveRun(NamedTuple):
    process: RunProcess
    task: asyncio.Task[None]


class RunQueue:
    def __init__(
        self, folder: DataFolder, machine: Machine, plans: Plans, runs: Runs, limit: int
    ) -> None:
        self._folder, self._machine, self._limit = folder, machine, limit
        self._plans, self._runs = plans, runs
        self._active: dict[str, _ActiveRun] = {}
        self._lock = asyncio.Lock()  # Held from reading a status to acting on it.
        self._retry: asyncio.Task[None] | None = None
        self._closed = False

    async def open(self) -> None:
        """Take over from an earlier server, however it ended."""
        async with self._lock:
            for run in await self._runs.with_status("running"):
                await wait_until_gone(self._folder.run_dir(run.id))
                await self._runs.end(run.id, _INTERRUPTED)
            await self._start_due_runs()

    async def close(self) -> None:
        """Interrupt the runs in flight. Those that wait will start under the next server."""
        async with self._lock:
            self._closed = True
            if self._retry:
                self._retry.cancel()
            await self._advance()
            active = list(self._active.values())
        for process, _ in active:
            process.stop(_INTERRUPTED)
        await asyncio.gather(*(task for _, task in active))

    async def submit(self, request: RunRequest, idempotency_key: str | None) -> Run:
        async with self._lock:
            if idempotency_key and (earlier := await self._runs.with_key(idempotency_key)):
                if earlier.request != request.changed():
                    raise ProblemError(
                        "key-reused",
                        f"this Idempotency-Key started run {earlier.id} from another body. "
                        "Use a new key for a new run.",
                    )
                return earlier
            need = await self._admit(request)
            if (waiting := len(await self._runs.with_status("queued"))) >= self._limit:
                raise ProblemError("busy", f"{waiting} runs are waiting. Cancel one, or try later.")
            run = await self._runs.add(request.changed(), need.ranks, idempotency_key)
            await self._advance()
            return run

    async def cancel(self, run_id: str) -> Run:
        """Return the run once it has ended, and none of its processes is left."""
        async with self._lock:
            active = self._active.get(run_id)
            if (await self._runs.get(run_id)).status == "queued":
                await self._runs.end(run_id, _CANCELLED)
                await self._advance()
        if active is not None:
            active.process.stop(_CANCELLED)
            await asyncio.shield(active.task)
        run = await self._runs.get(run_id)
        if run.status != "cancelled":
            raise ProblemError("conflict", f"run {run_id} has already ended as {run.status}.")
        return run

    async def _admit(self, request: RunRequest) -> Need:
        if request.resume is not None:
            self._check_resumable(await self._runs.get(request.resume))
        plan = await self._plans.summary(request.plan_id)
        self._folder.check_scenario(Scenario.parse(plan["scenario"]))
        input_paths(self._folder, request)
        if not request.rehearse and (model := await self._plans.model(request.plan_id)):
            Model.parse(model).check_runnable()
        return admit(self._machine, plan, request)

    def _check_resumable(self, earlier: Run) -> None:
        """One that is still under way may yet save a checkpoint."""
        if earlier.has_ended and not RunFolder(self._folder.run_dir(earlier.id)).checkpoints():
            raise InputError(
                f"resume: run {earlier.id} left no checkpoint. Training saves one after its last "
                "step, and on the way with checkpoint_every.",
                "resume",
            )

    async def _advance(self) -> None:
        """Store what has ended and start what is due. If the database refuses, try again later."""
        try:
            await self._runs.save_outcomes()
            await self._start_due_runs()
        except (DiskFullError, ProblemError):
            if self._retry is None and not self._closed:
                self._retry = asyncio.create_task(self._advance_later())

    async def _advance_later(self) -> None:
        await asyncio.sleep(_RETRY_S)
        async with self._lock:
            self._retry = None
            await self._advance()

    async def _start_due_runs(self) -> None:
        for run in [] if self._closed else await self._runs.with_status("queued"):
            try:  # Again, since the machine and its files may have changed during the wait.
                request = RunRequest.parse(run.request)
                need = await self._admit(request)
            except (InputError, ProblemError) as refusal:
                await self._runs.end(run.id, RunOutcome("failed", str(refusal)))
                continue
            taken = {device for each in self._active.values() for device in each.process.devices}
            devices = free_devices(self._machine, need, taken)
            if devices is None:
                return  # Later runs wait too, or a large one might never get its turn.
            await self._runs.start(run.id)
            process = RunProcess(self._folder, run.id, devices)
            task = asyncio.create_task(self._execute(run.id, request, process))
            self._active[run.id] = _ActiveRun(process, task)

    async def _execute(self, run_id: str, request: RunRequest, process: RunProcess) -> None:
        try:
            outcome = await process.run(await self._plans.file(request.plan_id), request)
        except (InputError, OSError) as error:
            outcome = RunOutcome("failed", str(error))
        except Exception as error:
            _log.exception("Run %s failed unexpectedly.", run_id)
            outcome = RunOutcome("failed", str(internal_problem(error)))
        async with self._lock:
            del self._active[run_id]
            try:
                await self._runs.end(run_id, outcome)
            except (DiskFullError, ProblemError) as error:
                _log.error("The end of run %s is not stored yet: %s", run_id, error)
                self._runs.unsaved[run_id] = outcome
            await self._advance()
