"""Hands runs to the launcher in the order of their arrival, as it has room, and follows them.

The database is the queue. Each change is written there before it is acted on or acknowledged, so
a new server carries on from the database alone.
"""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from pipeloom.api.data_folder import DataFolder
from pipeloom.api.problems import ProblemError, internal_problem
from pipeloom.api.runs.admission import Need
from pipeloom.api.runs.launcher import LaunchedRun, Launcher, Submission
from pipeloom.api.runs.request import RunRequest, input_paths
from pipeloom.api.runs.usage import Usage
from pipeloom.api.settings import Settings
from pipeloom.api.store.runs import Run, RunOutcome, RunState
from pipeloom.simulator.base.errors import DiskFullError, InputError
from pipeloom.simulator.planning.verify_memory import verify_gib
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.device import load_device
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.transformers_limits import check_model_runs

_RETRY_S = 1.0

_log = logging.getLogger(__name__)


class _ActiveRun(NamedTuple):
    launched: LaunchedRun
    task: asyncio.Task[None]


class RunQueue:
    def __init__(
        self,
        settings: Settings,
        folder: DataFolder,
        launchers: Iterable[Launcher],
        usage: Usage,
    ) -> None:
        self._folder, self._limit = folder, settings.queue_limit
        # An earlier server may have chosen another, and its runs stay with that.
        self._launchers = {launcher.name: launcher for launcher in launchers}
        self._launcher = self._launchers[settings.launcher]
        self._plans, self._runs = usage.plans, usage.runs
        self._active: dict[str, _ActiveRun] = {}
        self._lock = usage.lock
        self._retry: asyncio.Task[None] | None = None
        self._closed = False

    async def open(self) -> None:
        """Take over from an earlier server, however it ended."""
        async with self._lock:
            running, queued = self._runs.with_status("running"), self._runs.with_status("queued")
            for run in [*await running, *await queued]:
                if launcher := self._launchers.get(run.launcher or ""):
                    found = await launcher.reattach(run.id, RunRequest.parse(run.request))
                    if isinstance(found, RunOutcome):
                        await self._runs.end(run.id, found)
                    else:
                        self._follow(run.id, launcher, found)
            await self._start_due_runs()

    async def close(self) -> None:
        """Interrupt the runs that cannot outlive this server. The next takes the others."""
        async with self._lock:
            self._closed = True
            if self._retry:
                self._retry.cancel()
            await self._advance()
            active = list(self._active.values())
        for launched, _ in active:
            launched.release()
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
            need = await self.admit(request)
            if (waiting := len(await self._runs.with_status("queued"))) >= self._limit:
                raise ProblemError("busy", f"{waiting} runs are waiting. Cancel one, or try later.")
            run = await self._runs.add(request.changed(), need.ranks, idempotency_key)
            await self._advance()
            return run

    async def cancel(self, run_id: str) -> Run:
        """Return the run once it has ended, and none of its processes is left."""
        async with self._lock:
            active = self._active.get(run_id)
            run = await self._runs.get(run_id)
            if run.status == "queued" and run.launcher is None:
                await self._runs.end(run_id, RunOutcome("cancelled"))
                await self._advance()
        if active is not None:
            await active.launched.cancel()
            await asyncio.shield(active.task)
        run = await self._runs.get(run_id)
        if not run.has_ended:
            raise ProblemError("busy", f"the service is stopping. Cancel run {run_id} again later.")
        if run.status != "cancelled":
            raise ProblemError("conflict", f"run {run_id} has already ended as {run.status}.")
        return run

    async def admit(self, request: RunRequest) -> Need:
        """Return what the run needs, or raise with why it cannot start."""
        request.check_options()
        if request.resume is not None:
            self._check_resumable(await self._runs.get(request.resume))
        plan = await self._plans.summary(request.own_plan_id)
        scenario, copy_gib = Scenario.parse(plan["scenario"]), 0.0
        self._folder.check_scenario(scenario)
        input_paths(self._folder, request)
        if not request.rehearse and (stored := await self._plans.model(plan["id"])):
            self._folder.check_model_to_run(scenario)
            check_model_runs(model := Model.parse(stored), scenario)
            if request.verify:
                device = load_device(await self._plans.device(plan["id"]))
                copy_gib = await asyncio.to_thread(verify_gib, scenario, model, device)
        return self._launcher.admit(plan, request, copy_gib)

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
        launcher = self._launcher
        for run in [] if self._closed else await self._runs.with_status("queued"):
            # A second queue could start a run before the one that it resumes.
            awaits_earlier = launcher.has_own_queue and await self._resumes_unended_run(run)
            if run.launcher or awaits_earlier:
                continue
            try:  # Again, since the machine and its files may have changed during the wait.
                request = RunRequest.parse(run.request)
                need = await self.admit(request)
            except (InputError, ProblemError) as refusal:
                await self._runs.end(run.id, RunOutcome("failed", str(refusal)))
                continue
            if not launcher.has_room(need):
                return  # Later runs wait too, or a large one might never get its turn.
            state = RunState("queued" if launcher.has_own_queue else "running")
            await self._runs.update(run.id, launcher.name, state)
            self._follow(run.id, launcher, launcher.submit(Submission(run.id, request, need)))

    async def _resumes_unended_run(self, run: Run) -> bool:
        with suppress(KeyError, ProblemError):
            return not (await self._runs.get(run.request["resume"])).has_ended
        return False

    def _follow(self, run_id: str, launcher: Launcher, launched: LaunchedRun) -> None:
        task = asyncio.create_task(self._store_changes(run_id, launcher, launched))
        self._active[run_id] = _ActiveRun(launched, task)

    async def _store_changes(self, run_id: str, launcher: Launcher, launched: LaunchedRun) -> None:
        try:
            while isinstance(change := await launched.poll(), RunState):
                try:
                    await self._runs.update(run_id, launcher.name, change)
                except (DiskFullError, ProblemError) as error:  # The run itself goes on.
                    _log.error("The state of run %s is not stored: %s", run_id, error)
        except (InputError, OSError) as error:
            change = RunOutcome("failed", str(error))
        except Exception as error:
            _log.exception("Run %s failed unexpectedly.", run_id)
            change = RunOutcome("failed", str(internal_problem(error)))
        async with self._lock:
            del self._active[run_id]
            if change is None:
                return
            try:
                await self._runs.end(run_id, change)
            except (DiskFullError, ProblemError) as error:
                _log.error("The end of run %s is not stored yet: %s", run_id, error)
                self._runs.unsaved[run_id] = change
            await self._advance()
