"""The events of a Chrome trace, checked and in milliseconds."""

from collections.abc import Mapping
from math import isfinite
from typing import Any, NamedTuple

from pipeloom.simulator.base.errors import InputError

HOW_TO_RECORD = (
    "To record one, use `pipeloom run --out DIR`, or run whole steps under torch.profiler and call "
    "export_chrome_trace on every rank. torch labels the jobs of ScheduleGPipe and of its "
    "multi-stage schedules. Schedule1F1B labels nothing: use ScheduleInterleaved1F1B with one "
    'stage per rank, or wrap each job in torch.profiler.record_function("PP:0F0"), giving the '
    "stage, F or B, and the micro-batch."
)


class Event(NamedTuple):
    start_ms: float
    end_ms: float
    name: str
    category: str
    thread: tuple[str, str]  # Process and thread.
    args: Mapping[str, Any]


class Trace(NamedTuple):
    source: str
    events: list[Event]  # By start.
    process_names: dict[str, str]
    thread_names: dict[tuple[str, str], str]
    rank: int | None
    world_size: int | None


def parse_trace(document: object, source: str) -> Trace:
    header: Mapping[str, Any] = document if isinstance(document, Mapping) else {}
    entries = header.get("traceEvents", document)
    if not isinstance(entries, list):
        raise InputError(f"{source}: not a trace: it has no list of events. {HOW_TO_RECORD}")
    info = header.get("distributedInfo")
    stated = [
        info.get(key) if isinstance(info, Mapping) else None for key in ("rank", "world_size")
    ]
    trace = Trace(source, [], {}, {}, *(value if type(value) is int else None for value in stated))
    for index, entry in enumerate(entries):
        try:
            _add(trace, entry)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            raise InputError(
                f"{source}: event {index} is malformed. A span needs a name, a finite 'ts' and a "
                "'dur' of 0 or more."
            ) from None
    trace.events.sort(key=lambda event: (event.start_ms, -event.end_ms))
    return trace


def _add(trace: Trace, entry: dict[str, Any]) -> None:
    phase = entry.get("ph")
    if phase not in ("X", "M"):
        return
    thread, args = (str(entry.get("pid")), str(entry.get("tid"))), dict(entry.get("args") or {})
    if phase == "X":
        start_ms, ms = float(entry["ts"]) / 1e3, float(entry["dur"]) / 1e3
        if not (isfinite(start_ms) and abs(start_ms) < 1e18 and 0 <= ms < 1e12):
            raise ValueError
        name, category = str(entry["name"]), str(entry.get("cat", ""))
        trace.events.append(Event(start_ms, start_ms + ms, name, category, thread, args))
    elif entry.get("name") == "process_name":
        trace.process_names[thread[0]] = str(args.get("name"))
    elif entry.get("name") == "thread_name":
        trace.thread_names[thread] = str(args.get("name"))
