"""A task is what `launch` was asked to run, and on which ranks."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeloom.executor.comm.mesh import DEFAULT_TIMEOUT_S
from pipeloom.simulator.spec.mesh import Mesh

# The default of --timeout. It passes before a process group's, whose error blames no rank.
STALL_TIMEOUT_S = DEFAULT_TIMEOUT_S / 2
_SHORTEST_START_S = 120.0  # Importing torch from a cold network disk takes long.
_SHORTEST_GROUP_TIMEOUT_S = 1800.0
_HEARTBEAT_S = 0.25
_MOST_HEARTBEATS_PER_S = 500  # Over all ranks, so that many do not slow the supervisor.


@dataclass(frozen=True)
class Task:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    mesh: Mesh
    timeout_s: float
    cpu_only: bool
    event_type: Any = Any
    saves_on_signal: bool = False

    @property
    def result_type(self) -> Any:
        annotation = inspect.signature(self.function, eval_str=True).return_annotation
        return Any if annotation is inspect.Signature.empty else annotation

    @property
    def size(self) -> int:
        return self.mesh.size()

    @property
    def start_timeout_s(self) -> float:
        return max(self.timeout_s, _SHORTEST_START_S)

    @property
    def group_timeout_s(self) -> float:
        return max(2 * self.timeout_s, _SHORTEST_GROUP_TIMEOUT_S)

    @property
    def heartbeat_s(self) -> float:
        """The time between two of a rank's heartbeats."""
        return min(max(_HEARTBEAT_S, self.size / _MOST_HEARTBEATS_PER_S), self.timeout_s / 4)
