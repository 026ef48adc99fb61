"""The Slurm launcher. Its runs are jobs, which outlive the server."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from pipeloom.api.data_folder import DataFolder
from pipeloom.api.problems import ProblemError
from pipeloom.api.runs.admission import Need, need_of
from pipeloom.api.runs.launcher import Submission
from pipeloom.api.runs.request import RunRequest, run_flags
from pipeloom.api.store.plans import Plans, PlanSummary
from pipeloom.api.store.runs import RunOutcome, RunState
from pipeloom.api.subprocesses import child_environment
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.slurm import commands
from pipeloom.simulator.slurm.commands import NoAnswerError
from pipeloom.simulator.slurm.job import JobStatus, SlurmJob
from pipeloom.simulator.slurm.job_folder import JobFolder
from pipeloom.simulator.slurm.options import Resources

T = TypeVar("T")

_POLL_S = 0.25
_RETRY_S = 2.0


class SlurmLauncher:
    name = "slurm"
    has_own_queue = True

    def __init__(self, folder: DataFolder, plans: Plans, sbatch_options: Sequence[str]) -> None:
        self.folder, self.plans, self.sbatch_options = folder, plans, sbatch_options

    def admit(self, plan: PlanSummary, request: RunRequest, verify_gib: float = 0.0) -> Need:
        return need_of(plan, request, has_gpus=True)  # sbatch refuses what is too large.

    def has_room(self, need: Need) -> bool:
        return True

    def submit(self, submission: Submission) -> "SlurmRun":
        return SlurmRun(self, submission.run_id, submission.request)

    async def reattach(self, run_id: str, request: RunRequest) -> "SlurmRun":
        return SlurmRun(self, run_id, request)


class SlurmRun:
    def __init__(self, launcher: SlurmLauncher, run_id: str, request: RunRequest) -> None:
        self._launcher, self._request = launcher, request
        self._out = launcher.folder.run_dir(run_id)
        self._job = SlurmJob(JobFolder.of_run(self._out, run_id))
        self._reported: JobStatus | None = None
        self._released = asyncio.Event()

    async def poll(self) -> RunState | RunOutcome | None:
        while not self._released.is_set():
            status = await self._status()
            if status != self._reported:
                if status.has_ended and (self._reported and self._reported.job_id) != status.job_id:
                    status = JobStatus("running", status.job_id)  # So that its id is stored.
                self._reported = status
                if status.has_ended:
                    result = await asyncio.to_thread(self._job.result)
                    return RunOutcome(status.state, status.reason, result)
                return RunState(status.state, status.job_id, status.reason)
            with suppress(TimeoutError):
                wait_s = _POLL_S if status.job_id else _RETRY_S
                await asyncio.wait_for(self._released.wait(), wait_s)
        return None

    async def cancel(self) -> None:
        await asyncio.to_thread(self._job.cancel)
        if not (job_id := self._job.folder.job_id() or "").isdecimal():
            return
        try:
            await _in_own_thread(lambda: commands.queue_entry(job_id, self._job.folder.script))
        except NoAnswerError as error:
            detail = f"{error} Job {job_id} will be cancelled once it does."
            raise ProblemError("launcher-unavailable", detail) from None

    def release(self) -> None:
        self._released.set()

    async def _status(self) -> JobStatus:
        was_submitted = self._reported and self._reported.job_id
        if not was_submitted and await asyncio.to_thread(self._job.folder.job_id) is None:
            try:
                await self._submit()
            except NoAnswerError as error:
                return JobStatus("queued", None, str(error))
        try:
            return await _in_own_thread(self._job.poll)
        except (InputError, OSError) as error:  # The job goes on, so a failed read does not end it.
            last = self._reported or JobStatus("queued", None)
            return last._replace(reason=f"The job's files cannot be read: {error}")

    async def _submit(self) -> None:
        launcher, request = self._launcher, self._request
        plan_file = await launcher.plans.file(request.own_plan_id)
        device = await launcher.plans.device(request.own_plan_id)
        plan = await launcher.plans.summary(request.own_plan_id)
        node_size = plan["scenario"].get("gpus_per_node", device["gpus_per_node"])
        need = launcher.admit(plan, request)

        def submit() -> None:
            if self._job.find():
                return
            on_gpus = need.on_gpus and device["default_dtype"] != "fp32" and commands.has_gpus()
            resources = Resources.of(need.ranks, node_size, on_gpus)
            flags = run_flags(launcher.folder, self._out, request)
            saves = request.kind == "training" and not request.no_save
            self._job.write_files(plan_file, flags, resources, saves)
            options, root = launcher.sbatch_options, launcher.folder.root
            self._job.submit(resources, options, root, child_environment())

        await _in_own_thread(submit)


async def _in_own_thread(function: Callable[[], T]) -> T:
    """A silent controller would otherwise hold every thread that the routes share."""
    thread = ThreadPoolExecutor(1, "slurm")
    try:
        return await asyncio.wrap_future(thread.submit(function))
    finally:
        thread.shutdown(wait=False)
