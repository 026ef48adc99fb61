"""The events of a Chrome trace, checked and in milliseconds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any, NamedTuple

from pipeloom.simulator.base.errors import InputError

HOW_TO_RECORD = (
    'To record one, call pipeloom.executor.label_jobs("megatron") or label_jobs("torchtitan") '
    "before training starts, and turn on the framework's torch profiler on every rank. In a loop "
    'of your own, wrap each job in torch.profiler.record_function("PP:0F0"), giving the stage, F '
    "or B, and the micro-batch. Or use `pipeloom run --out DIR`."
)
_MOST_MENDED_MS = 100  # A clock that is set back during a span gives it a negative duration.
_FEW_EVENTS, _FEW_SHARE = 20, 0.05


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
    groups: dict[str, list[int]]  # The ranks of this rank's process groups, by their description.
    odd: Counter[str]  # How many events were "mended" and "skipped".


def parse_trace(document: object, source: str) -> Trace:
    header: Mapping[str, Any] = document if isinstance(document, Mapping) else {}
    entries = header.get("traceEvents", document)
    if not isinstance(entries, list):
        raise InputError(f"{source}: not a trace: it has no list of events. {HOW_TO_RECORD}")
    info = header.get("distributedInfo")
    info = info if isinstance(info, Mapping) else {}
    stated = (info.get("rank"), info.get("world_size"))
    rank, world_size = (value if type(value) is int else None for value in stated)
    trace = Trace(source, [], {}, {}, rank, world_size, _groups(info.get("pg_config")), Counter())
    for entry in entries:
        try:
            _add(trace, entry)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            trace.odd["skipped"] += 1
    odd = trace.odd.total()
    if not are_few(odd, len(entries)):
        raise InputError(
            f"{source}: {odd:,} of {len(entries):,} events are malformed, which is too many to "
            "leave out. A span needs a name, a finite 'ts' and a 'dur' of 0 or more."
        )
    trace.events.sort(key=lambda event: (event.start_ms, -event.end_ms))
    return trace


def are_few(odd: int, events: int) -> bool:
    return odd <= min(events / 2, max(_FEW_EVENTS, _FEW_SHARE * events))


def odd_event_notes(traces: Sequence[Trace]) -> list[str]:
    odd = sum((trace.odd for trace in traces), Counter[str]())
    sentences = {
        "mended": "Events with a slightly negative duration, taken as 0",
        "skipped": "Malformed events, skipped",
    }
    return [f"{sentence}: {odd[key]:,}." for key, sentence in sentences.items() if odd[key]]


def _groups(configs: object) -> dict[str, list[int]]:
    return {
        str(config.get("pg_desc")): ranks
        for config in (configs if isinstance(configs, list) else ())
        if isinstance(config, Mapping) and isinstance(ranks := config.get("ranks"), list)
    }


def _add(trace: Trace, entry: dict[str, Any]) -> None:
    phase = entry.get("ph")
    if phase not in ("X", "M"):
        return
    thread, args = (str(entry.get("pid")), str(entry.get("tid"))), dict(entry.get("args") or {})
    if phase == "X":
        start_ms, ms = float(entry["ts"]) / 1e3, float(entry["dur"]) / 1e3
        if not (isfinite(start_ms) and abs(start_ms) < 1e18 and -_MOST_MENDED_MS < ms < 1e12):
            raise ValueError
        name, category = str(entry["name"]), str(entry.get("cat", ""))
        if ms < 0:
            trace.odd["mended"] += 1
        trace.events.append(Event(start_ms, start_ms + max(ms, 0.0), name, category, thread, args))
    elif entry.get("name") == "process_name":
        trace.process_names[thread[0]] = str(args.get("name"))
    elif entry.get("name") == "thread_name":
        trace.thread_names[thread] = str(args.get("name"))
