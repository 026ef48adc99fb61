"""The application state that the routes share, and its startup and shutdown."""

import asyncio

from pipeloom.api.data_folder import DataFolder
from pipeloom.api.machine import Machine
from pipeloom.api.metrics import Metrics
from pipeloom.api.runs.launcher import Launcher
from pipeloom.api.runs.local import LocalLauncher
from pipeloom.api.runs.queue import RunQueue
from pipeloom.api.runs.slurm import SlurmLauncher
from pipeloom.api.runs.usage import Usage
from pipeloom.api.settings import Settings
from pipeloom.api.store.database import Database
from pipeloom.api.store.files import Files
from pipeloom.api.store.plans import Plans
from pipeloom.api.store.runs import Runs
from pipeloom.api.uploads import Uploads
from pipeloom.api.workers.pool import WorkerPool


class Service:
    def __init__(
        self, settings: Settings, folder: DataFolder, database: Database, machine: Machine
    ) -> None:
        self.settings, self.folder, self.machine = settings, folder, machine
        self.database = database
        self.files, self.plans, self.runs = Files(database), Plans(database), Runs(database)
        self.usage = Usage(folder, self.plans, self.runs)
        self.uploads = Uploads(folder, self.files, self.usage)
        launchers: list[Launcher] = [
            LocalLauncher(folder, self.plans, machine),
            SlurmLauncher(folder, self.plans, settings.sbatch_options),
        ]
        self.run_queue = RunQueue(settings, folder, launchers, self.usage)
        # Two pools, so that an edit in the dashboard never waits for someone's search.
        self.quick_pool = WorkerPool(settings, folder.root)
        self.slow_pool = WorkerPool(settings, folder.root)
        self.metrics = Metrics()
        self.closed = asyncio.Event()

    async def open(self) -> None:
        await self.uploads.open()
        await self.run_queue.open()
        self._warm_up = asyncio.create_task(self.quick_pool.run(int))  # Starts the first worker.

    async def close(self) -> None:
        """End all work, so that each request under way gets its answer at once."""
        self._warm_up.cancel()
        await asyncio.gather(self._warm_up, return_exceptions=True)
        await asyncio.gather(
            self.quick_pool.close(), self.slow_pool.close(), self.run_queue.close()
        )
        self.closed.set()
