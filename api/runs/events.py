"""A run's progress as server-sent events.

Events are read from the database and the run's metrics file, never from memory. A client can thus
join late, or resume after either side has restarted.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator

from pipeloom.api.data_folder import DataFolder
from pipeloom.api.problems import ProblemError
from pipeloom.api.runs.record import run_records
from pipeloom.api.store.runs import Runs
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.results.run_folder import RunFolder

LAST_ID = "end"
_POLL_S = 0.1
_KEEP_ALIVE_S = 15.0


async def run_events(
    runs: Runs, run_id: str, data: DataFolder, after_step: int, closed: asyncio.Event
) -> AsyncIterator[str]:
    """Yield the steps past `after_step` and each new status, up to the final one."""
    folder = RunFolder(data.run_dir(run_id))
    new_steps, last_state, last_sent_s = _NewSteps(folder, after_step), None, time.monotonic()
    while True:
        is_last_round = closed.is_set()
        try:  # Before the steps, so that a final status follows them all.
            run = await runs.get(run_id)
        except ProblemError:  # It ended and was deleted between two rounds.
            return
        steps = await asyncio.to_thread(new_steps.events)
        if run.has_ended:
            [record] = await run_records(data, run)
            yield steps + _event("status", record, LAST_ID)
            return
        state = (run.status, run.job_id, run.reason)
        records = await run_records(data, run) if state != last_state else []
        news = "".join(_event("status", record) for record in records) + steps
        if news or time.monotonic() - last_sent_s > _KEEP_ALIVE_S:
            yield news or ": waiting\n\n"
            last_state, last_sent_s = state, time.monotonic()
        if is_last_round:
            return
        await asyncio.sleep(_POLL_S)


class _NewSteps:
    """Gives each step once, although a requeued job rewrites its metrics and may repeat steps."""

    def __init__(self, folder: RunFolder, after_step: int) -> None:
        self._folder, self._last_step, self._offset = folder, after_step, 0
        self._begun_ns: int | None = None

    def events(self) -> str:
        if (begun_ns := self._folder.begun_ns()) != self._begun_ns:
            self._begun_ns, self._offset = begun_ns, 0
        try:
            rows, self._offset = self._folder.metrics(self._offset)
        except InputError:  # The file was replaced just now, and the offset is inside a line.
            rows, self._offset = self._folder.metrics()
        rows = [row for row in rows if row["step"] > self._last_step]
        self._last_step = rows[-1]["step"] if rows else self._last_step
        return "".join(_event("step", row, row["step"]) for row in rows)


def _event(name: str, data: object, event_id: int | str | None = None) -> str:
    id_line = "" if event_id is None else f"id: {event_id}\n"
    return f"{id_line}event: {name}\ndata: {json.dumps(data)}\n\n"
