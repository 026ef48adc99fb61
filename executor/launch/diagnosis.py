"""The one message for a fault: which rank is to blame, where it was, and who waited for it."""

import signal
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from pipeloom.executor.comm.faults import backend_text, is_backend_error
from pipeloom.executor.launch.messages import Failed
from pipeloom.executor.launch.task import Task
from pipeloom.executor.launch.world import RankStatus
from pipeloom.simulator.base.errors import InputError, RunError, StoppedError
from pipeloom.simulator.base.storage import disk_full_error

Statuses = Mapping[int, RankStatus]

_MOST_RANKS_NAMED = 3
_LONGEST_CAUSE = 400
_RAISE_TIMEOUT = "If that work is just slow, raise --timeout."


def failure(error: BaseException, status: RankStatus) -> Failed:
    """Return the message with which a rank reports an exception."""
    if isinstance(error, InputError | RunError):
        return Failed(error=error, status=status, expected=True)
    if disk_full := disk_full_error(error):
        return Failed(error=disk_full, status=status, expected=True)
    longest = None if is_backend_error(error) else _LONGEST_CAUSE
    cause = f"{type(error).__name__}: {backend_text(error)}"[:longest]
    frames = traceback.extract_tb(error.__traceback__)
    torch_folder = Path(torch.__file__).parent
    *_, place = (frame for frame in frames if torch_folder not in Path(frame.filename).parents)
    described = RunError(f"{cause} ({place.filename}, line {place.lineno})")
    described.add_note("".join(traceback.format_exception(error)))
    return Failed(error=described, status=status, expected=False)


def failed(task: Task, rank: int, report: Failed) -> InputError | RunError:
    if report.expected:
        return report.error
    error = RunError(
        f"{task.mesh.rank_name(rank)} failed, {_describe(report.status)}: {report.error}"
    )
    error.__notes__ = report.error.__notes__
    return error


def died(task: Task, rank: int, exit_code: int | None, statuses: Statuses) -> RunError:
    if exit_code is None:
        how = "died"
    elif exit_code < 0:
        how = f"was killed by {signal.Signals(-exit_code).name}"
    else:
        how = f"exited with status {exit_code}"
    hint = " The system does that when memory runs out." if exit_code == -signal.SIGKILL else ""
    return RunError(
        f"{task.mesh.rank_name(rank)} {how}{_last_seen(rank, statuses)}.{hint}"
        f"{_others(task, {rank}, statuses)}"
    )


def unresponsive(task: Task, rank: int, statuses: Statuses) -> RunError:
    return RunError(
        f"{task.mesh.rank_name(rank)} has not answered within the timeout of {task.timeout_s:g} s"
        f"{_last_seen(rank, statuses)}. It is stopped, or its machine is cut off."
        f"{_others(task, {rank}, statuses)}"
    )


def never_started(task: Task, ranks: Collection[int]) -> RunError:
    first = task.mesh.rank_name(min(ranks))
    who = first if len(ranks) == 1 else f"{first} and {len(ranks) - 1} more"
    return RunError(f"{who} did not start within {task.start_timeout_s:g} s.")


def signalled_early(number: int) -> StoppedError:
    return StoppedError(f"stopped by {signal.Signals(number).name} before any step.", number)


def signalled_again(number: int) -> StoppedError:
    name = signal.Signals(number).name
    return StoppedError(f"stopped at once by a second signal, {name}.", number)


def stalled(task: Task, statuses: Statuses) -> RunError:
    """Blame the ranks that wait for nobody, and first those that others wait for."""
    working = [rank for rank in sorted(statuses) if not statuses[rank].waiting]
    awaited = {peer for status in statuses.values() for peer in status.waits_for}
    blamed = ([rank for rank in working if rank in awaited] or working)[:_MOST_RANKS_NAMED]
    stalls = [
        f"{task.mesh.rank_name(rank)} stalled, {_describe(statuses[rank])}" for rank in blamed
    ]
    return RunError(
        f"{'; '.join(stalls) or 'every rank waits for another'}, and no rank moved within the "
        f"timeout of {task.timeout_s:g} s.{_others(task, blamed, statuses)} {_RAISE_TIMEOUT}"
    )


def _describe(status: RankStatus) -> str:
    return f"{status.activity} while {status.phase}" if status.activity else status.phase


def _last_seen(rank: int, statuses: Statuses) -> str:
    return f"; it was last seen {_describe(statuses[rank])}" if rank in statuses else ""


def _others(task: Task, blamed: Collection[int], statuses: Statuses) -> str:
    """Say where a few other ranks were, starting with those that waited for a blamed one."""
    others = sorted(
        (rank for rank in statuses if rank not in blamed),
        key=lambda rank: (set(statuses[rank].waits_for).isdisjoint(blamed), rank),
    )
    return "".join(
        f" {task.mesh.rank_name(rank).capitalize()} was {_describe(statuses[rank])}."
        for rank in others[:_MOST_RANKS_NAMED]
    )
