"""Runs a function on every rank of a layout, and turns any fault into one message.

Each rank's watchdog thread sends heartbeats with the rank's status to a supervisor. A closed
connection is a dead rank, missing heartbeats are a stopped rank, and statuses that all stay the
same are a stall. The supervisor is the launching process, or a thread of torchrun's rank 0.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from pipeloom.executor.launch.local_ranks import run_local_ranks
from pipeloom.executor.launch.task import STALL_TIMEOUT_S, Task
from pipeloom.executor.launch.torchrun import join_torchrun, torchrun_rank
from pipeloom.executor.launch.world import World
from pipeloom.simulator.base.errors import InputError, RunError
from pipeloom.simulator.spec.mesh import Mesh

__all__ = ["World", "launch", "torchrun_rank"]

T = TypeVar("T")


def launch(
    function: Callable[..., T],
    args: tuple[Any, ...] = (),
    *,
    mesh: Iterable[tuple[str, int]],
    timeout_s: float = STALL_TIMEOUT_S,
    cpu_only: bool = False,
    saves_on_signal: bool = False,
    event_type: Any = Any,
    on_event: Callable[[Any], None] = lambda event: None,
    on_fault: Callable[[InputError | RunError], None] = lambda error: None,
) -> T | None:
    """Call `function(world, *args)` on each rank of `mesh`, inside the default process group.

    Return rank 0's result; torchrun's other ranks get None. `on_event` receives what the ranks pass
    to `world.report`. Both travel as JSON: pydantic rebuilds the result as `function`'s return
    annotation, and events as `event_type`.

    A fault raises `InputError` or `RunError`, and leaves no rank behind. Under torchrun it ends
    this process with that error's message and exit status instead, since a rank that waits inside
    a collective cannot be interrupted. Rank 0 calls `on_fault` before that.

    With `saves_on_signal`, `function` asks `world.stop` between steps, and a first SIGTERM or
    SIGUSR1 waits for it. Otherwise these end the ranks at once.
    """
    task = Task(function, args, Mesh(mesh), timeout_s, cpu_only, event_type, saves_on_signal)
    if torchrun_rank() is None:
        return cast(T, run_local_ranks(task, on_event))
    return cast(T | None, join_torchrun(task, on_event, on_fault))
