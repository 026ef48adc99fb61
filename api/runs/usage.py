"""What the runs that have not ended still need, and which therefore cannot be deleted."""

import asyncio
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pipeloom.api.data_folder import DataFolder
from pipeloom.api.problems import ProblemError
from pipeloom.api.runs.request import DATA_KEYS, names_in
from pipeloom.api.store.plans import Plans
from pipeloom.api.store.runs import Run, Runs
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.storage import writing
from pipeloom.simulator.results.run_folder import RunFolder


@dataclass(frozen=True)
class Usage:
    folder: DataFolder
    plans: Plans
    runs: Runs
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held from reading a run's status to acting on it, here and by the queue."""

    async def check_file_unused(self, name: str) -> None:
        await self._check_unused(self.folder.root / name, f"'{name}'")

    async def delete_plan(self, plan_id: str) -> None:
        async with self.lock:
            await self.plans.check_posted(plan_id)
            if run_id := await self.runs.first_of_plan(plan_id):
                raise ProblemError(
                    "conflict",
                    f"run {run_id} is of plan {plan_id}. First delete its runs, which "
                    f"GET /v1/runs?plan_id={plan_id} lists.",
                )
            await self.plans.delete(plan_id)

    async def delete_run(self, run_id: str) -> None:
        async with self.lock:
            run = await self.runs.get(run_id)
            if not run.has_ended:
                raise ProblemError("conflict", f"run {run.id} is {run.status}. Cancel it first.")
            path = self.folder.run_dir(run.id)
            await self._check_unused(path, f"run {run.id}")
            # First, since on a full disk the database needs the room.
            with writing(path), suppress(FileNotFoundError):
                await asyncio.to_thread(shutil.rmtree, path)
            await self.runs.delete(run.id)

    async def _check_unused(self, path: Path, what: str) -> None:
        unended = [*await self.runs.with_status("running"), *await self.runs.with_status("queued")]
        if user := await asyncio.to_thread(self._user_of, path.resolve(), unended):
            raise ProblemError(
                "conflict",
                f"{what} is in use by run {user.id}, which is {user.status}. Wait for its end, or "
                "cancel it.",
            )

    def _user_of(self, path: Path, runs: Iterable[Run]) -> Run | None:
        for run in runs:
            inputs = [each.resolve() for each in self._inputs(run)] if not run.has_ended else []
            if any(each.is_relative_to(path) or each == path.parent for each in inputs):
                return run
        return None

    def _inputs(self, run: Run) -> Iterator[Path]:
        if run.request.get("rehearse"):
            return
        if isinstance(model := run.scenario.get("model"), str):
            yield self.folder.root / model
        earlier = {}
        if resumed := run.request.get("resume"):
            yield self.folder.run_dir(resumed)
            with suppress(InputError):  # It has not begun, so it holds its own data.
                earlier = RunFolder(self.folder.run_dir(resumed)).record().settings
        for key in DATA_KEYS:
            for name in names_in(run.request.get(key) or earlier.get(key)):
                prefix = name.removesuffix(".bin").removesuffix(".idx")  # Megatron's pair.
                yield from (self.folder.root / n for n in (name, f"{prefix}.bin", f"{prefix}.idx"))
