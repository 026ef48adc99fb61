"""A run's progress as server-sent events.

Events are read from the database and the run's metrics file, never from memory. A client can thus
join late, or resume after either side has restarted.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator

from pipeloom.api.store.runs import Runs
from pipeloom.simulator.results.run_folder import RunFolder

LAST_ID = "end"
_POLL_S = 0.1
_KEEP_ALIVE_S = 15.0


async def run_events(
    runs: Runs, run_id: str, folder: RunFolder, after_step: int, closed: asyncio.Event
) -> AsyncIterator[str]:
    """Yield the steps past `after_step` and each new status, up to the final one."""
    offset, last_status, last_sent_s = 0, None, time.monotonic()
    while True:
        is_last_round = closed.is_set()
        run = await runs.get(run_id)  # Before the steps, so that a final status follows them all.
        steps, offset = await asyncio.to_thread(_step_events, folder, offset, after_step)
        if run.has_ended:
            yield steps + _event("status", run._asdict(), LAST_ID)
            return
        news = (_event("status", run._asdict()) if run.status != last_status else "") + steps
        if news or time.monotonic() - last_sent_s > _KEEP_ALIVE_S:
            yield news or ": waiting\n\n"
            last_status, last_sent_s = run.status, time.monotonic()
        if is_last_round:
            return
        await asyncio.sleep(_POLL_S)


def _step_events(folder: RunFolder, offset: int, after_step: int) -> tuple[str, int]:
    rows, offset = folder.metrics(offset)
    events = (_event("step", row, row["step"]) for row in rows if row["step"] > after_step)
    return "".join(events), offset


def _event(name: str, data: object, event_id: int | str | None = None) -> str:
    id_line = "" if event_id is None else f"id: {event_id}\n"
    return f"{id_line}event: {name}\ndata: {json.dumps(data)}\n\n"
