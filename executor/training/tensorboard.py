"""Writes each step's metrics as TensorBoard events."""

import math
import time
import weakref
from pathlib import Path
from typing import Any

from pipeloom.executor.training.outcome import Metrics
from pipeloom.simulator.base.storage import writing


class EventFile:
    """It writes at once and not from a thread, so a full disk is an error and a kill loses none."""

    def __init__(self, folder: Path, first_step: int) -> None:
        # Importing tensorboardX is slow, and sets an environment variable.
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        self._event_type = Event
        self._path = folder.absolute() / f"events.out.tfevents.{time.time_ns()}.pipeloom"
        with writing(self._path):
            folder.mkdir(exist_ok=True)
            self._records = RecordWriter(str(self._path))
        weakref.finalize(self, self._records.close)
        self._write(file_version="brain.Event:2")
        # This hides the steps that an earlier run took after its last checkpoint.
        self._write(step=first_step, session_log={"status": "START"})

    def add(self, row: Metrics) -> None:
        values = [
            {"tag": key, "simple_value": math.nan if value is None else value}
            for key, value in row.items()
            if key != "step"
        ]
        self._write(step=row["step"], summary={"value": values})

    def _write(self, **fields: Any) -> None:
        event = self._event_type(wall_time=time.time(), **fields)
        with writing(self._path):
            self._records.write(event.SerializeToString())
            self._records.flush()
