"""The messages between the ranks and the supervisor. All are JSON, so none can carry code."""

import os
import secrets
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, TypeAdapter

from pipeloom.executor.launch.world import RankStatus
from pipeloom.simulator.base.errors import (
    DiskFullError,
    InputError,
    LimitError,
    PlanError,
    RunError,
    StoppedError,
)

_ERRORS = {
    kind.__name__: kind
    for kind in (DiskFullError, LimitError, PlanError, InputError, StoppedError, RunError)
}


def _dump_error(error: InputError | RunError) -> tuple[str, str | None, int | None, list[str]]:
    name = next(name for name, kind in _ERRORS.items() if isinstance(error, kind))
    # A file's name need not be UTF-8, as JSON must be.
    texts = [str(error), *getattr(error, "__notes__", ())]
    escaped = [text.encode(errors="backslashreplace").decode() for text in texts]
    return name, getattr(error, "key", None), getattr(error, "signal_number", None), escaped


def _load_error(value: Any) -> Exception:
    if isinstance(value, Exception):
        return value
    name, key, signal_number, (message, *notes) = value
    error = _ERRORS[name](message)
    error.__notes__ = notes
    if isinstance(error, InputError):
        error.key = key
    if isinstance(error, StoppedError):
        error.signal_number = signal_number
    return error


_Error = Annotated[InputError | RunError, PlainValidator(_load_error), PlainSerializer(_dump_error)]


class ProcessId(NamedTuple):
    machine: str  # Equal for two processes only if they share a pid namespace.
    pid: int

    @classmethod
    def current(cls) -> Self:
        try:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            machine = f"{boot} {Path('/proc/self/ns/pid').readlink()}"
        except OSError:
            machine = secrets.token_hex()
        return cls(machine, os.getpid())


class Registration(NamedTuple):
    rank: int
    node: int
    process: ProcessId


class _Message(BaseModel, extra="forbid"):
    """Its fields tell its class."""


class Heartbeat(_Message):
    status: RankStatus


class Event(_Message):
    event_json: bytes


class Done(_Message):
    result_json: bytes | None  # Only rank 0 sends its result.


class Failed(_Message):
    error: _Error
    status: RankStatus
    expected: bool  # Whether the error's message already says all that a user needs.


class Signalled(_Message):
    number: int
    is_second: bool


class StopProposal(_Message):
    earliest_step: int


RankMessage = Heartbeat | Event | Done | Failed | Signalled | StopProposal


class StopQuestion(_Message):
    """Asks for a `StopProposal`."""


class StopDecision(_Message):
    last_step: int
    number: int


class Shutdown(_Message):
    """The supervisor's last message. Without an error, every rank is done."""

    error: _Error | None
    prints_error: bool  # One rank of each node does.


SupervisorMessage = StopQuestion | StopDecision | Shutdown


def to_json(annotation: Any, value: Any) -> bytes:
    return _adapter(annotation).dump_json((value,))


def from_json(annotation: Any, data: bytes) -> Any:
    return _adapter(annotation).validate_json(data)[0]


@cache
def _adapter(annotation: Any) -> TypeAdapter[tuple[Any]]:
    """pydantic takes no config for a bare dataclass or model, so the value goes in a tuple."""
    return TypeAdapter(tuple[annotation], config=ConfigDict(ser_json_inf_nan="constants"))
