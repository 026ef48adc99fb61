"""Writes each step's metrics as TensorBoard events."""

import time
import weakref
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from pipeloom.executor.training.outcome import Metrics
from pipeloom.simulator.base.storage import writing


class EventFile:
    """It writes at once and not from a thread, so a full disk is an error and a kill loses none."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder.absolute() / f"events.out.tfevents.{time.time_ns()}.pipeloom"
        with writing(self._path):
            folder.mkdir(exist_ok=True)
            self._records = RecordWriter(str(self._path))
        weakref.finalize(self, self._records.close)
        self._write(Event(file_version="brain.Event:2"))
        # This hides the steps that an earlier run took after its last checkpoint.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add(self, row: Metrics) -> None:
        values = [
            Summary.Value(tag=key, simple_value=float("nan") if value is None else value)
            for key, value in row.items()
            if key != "step"
        ]
        self._write(Event(step=row["step"], summary=Summary(value=values)))

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        with writing(self._path):
            self._records.write(event.SerializeToString())
            self._records.flush()
