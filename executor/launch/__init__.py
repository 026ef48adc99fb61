"""Runs a function on every rank of a layout, and turns any fault into one message.

Each rank keeps a line open to a supervisor, and a thread of the rank says on it what the rank is
doing. A line that closes is a dead rank, a silent line is a stopped rank, and lines that all repeat
themselves are a stall. The supervisor is the launching process, or a thread of torchrun's rank 0.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from pipeloom.executor.launch.own_ranks import start_ranks
from pipeloom.executor.launch.task import STALL_TIMEOUT_S, Mesh, Task
from pipeloom.executor.launch.torchrun import join_torchrun, torchrun_rank
from pipeloom.executor.launch.world import World
from pipeloom.simulator.base.errors import InputError, RunError

__all__ = ["World", "launch", "torchrun_rank"]

T = TypeVar("T")


def launch(
    function: Callable[..., T],
    args: tuple[Any, ...] = (),
    *,
    mesh: Mesh,
    timeout_s: float = STALL_TIMEOUT_S,
    cpu_only: bool = False,
    event_type: Any = Any,
    on_event: Callable[[Any], None] = lambda event: None,
    on_fault: Callable[[InputError | RunError], None] = lambda error: None,
) -> T | None:
    """Call `function(world, *args)` on each rank of `mesh`, inside the default process group.

    Return rank 0's value; torchrun's other ranks get None. `on_event` receives what the ranks pass
    to `world.report`. A fault raises `InputError` or `RunError`, and leaves no rank behind. Under
    torchrun it ends this process with that error's message and exit status instead, since a rank
    that waits inside a collective cannot be interrupted. Rank 0 calls `on_fault` before that.
    """
    task = Task(function, args, mesh, timeout_s, cpu_only, event_type)
    if torchrun_rank() is None:
        return cast(T, start_ranks(task, on_event))
    return cast(T | None, join_torchrun(task, on_event, on_fault))
