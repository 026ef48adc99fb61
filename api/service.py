"""Everything that the routes share, from the server's start to its end."""

import asyncio

from pipeloom.api.data_folder import DataFolder
from pipeloom.api.machine import Machine
from pipeloom.api.metrics import Metrics
from pipeloom.api.runs.queue import RunQueue
from pipeloom.api.settings import Settings
from pipeloom.api.store.database import Database
from pipeloom.api.store.plans import Plans
from pipeloom.api.store.runs import Runs
from pipeloom.api.workers.lane import Lane


class Service:
    def __init__(
        self, settings: Settings, folder: DataFolder, database: Database, machine: Machine
    ) -> None:
        self.settings, self.folder, self.machine = settings, folder, machine
        self.database = database
        self.plans, self.runs = Plans(database), Runs(database)
        self.run_queue = RunQueue(folder, machine, self.plans, self.runs, settings.queue_limit)
        # Two lanes, so that an edit in the dashboard never waits for someone's search.
        self.quick, self.slow = Lane(settings, folder.root), Lane(settings, folder.root)
        self.metrics = Metrics()
        self.closed = asyncio.Event()

    async def open(self) -> None:
        await self.run_queue.open()
        self._warming = asyncio.create_task(self.quick.run(int))  # Starts the first worker.

    async def close(self) -> None:
        """End all work, so that each request under way gets its answer at once."""
        self._warming.cancel()
        await asyncio.gather(self._warming, return_exceptions=True)
        await asyncio.gather(self.quick.close(), self.slow.close(), self.run_queue.close())
        self.closed.set()
