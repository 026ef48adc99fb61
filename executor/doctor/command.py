"""Starts the doctor's ranks, and builds the report from their events, even after a fault."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.context import ForkProcess, SpawnProcess
from multiprocessing.process import BaseProcess

import torch

from pipeloom.executor.doctor.checks import Remaining, run_checks
from pipeloom.executor.doctor.cluster import usable_cores, versions
from pipeloom.executor.doctor.environment import describe_versions
from pipeloom.executor.doctor.report import Check, Options, Report, failed, not_judged
from pipeloom.executor.launch import World, launch, torchrun_rank
from pipeloom.simulator.base.errors import InputError, RunError

Event = Remaining | Check | InputError | RunError

_START_S = 120.0
_EXIT_S = 1.0
_FAULT_ADVICE = (
    "Look at the log and the device of the rank that is named, and run the doctor on its node "
    "alone. On several nodes, check that they reach each other on any port, and set "
    "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that joins them. NCCL_DEBUG=INFO "
    "says more."
)


def diagnose(options: Options, ranks: int | None, on_check: Callable[[Check], None]) -> Report:
    """Return the report. Under torchrun, every other rank than 0 exits here with the status."""
    rank = torchrun_rank()
    size = (ranks or _default_ranks(options)) if rank is None else int(os.environ["WORLD_SIZE"])
    if ranks not in (None, size):
        raise InputError(f"--ranks is {ranks}, but torchrun started {size}. Remove it.", "ranks")
    builder = _ReportBuilder(Report(size), on_check)
    if rank is None:
        _launch(options, size, builder.add)
    elif rank == 0:
        _launch_in_child(options, size, builder.add)
    else:
        sys.exit(0 if _join(options, size) else 1)
    return builder.report


class _ReportBuilder:
    def __init__(self, report: Report, on_check: Callable[[Check], None]) -> None:
        self.report, self._on_check = report, on_check
        self._remaining = ["backend"]

    def add(self, event: Event) -> None:
        if isinstance(event, Remaining):
            self.report.backend, self._remaining = event
        elif isinstance(event, Check):
            self.report.checks.append(event)
            self._on_check(event)
        elif isinstance(event, InputError) and not self.report.checks:
            raise event
        else:
            if not self.report.checks:
                own = describe_versions(versions())
                self.add(not_judged("versions", f"{own}, on this machine. The ranks did not meet."))
            name, *self.report.not_run = self._remaining
            self.add(failed(name, f"It did not finish: {str(event).rstrip('.')}.", _FAULT_ADVICE))


def _default_ranks(options: Options) -> int:
    """Every GPU, and at least the two ranks that make a link."""
    if options.cpu_only or not torch.cuda.is_available():
        return 4 if usable_cores() >= 8 else 2
    return max(2, torch.cuda.device_count())


def _launch(
    options: Options,
    size: int,
    on_event: Callable[[Event], None],
    function: Callable[[World, Options], bool] = run_checks,
) -> None:
    try:
        launch(
            function,
            (options,),
            mesh=[("pp", size)],
            timeout_s=options.timeout_s,
            cpu_only=options.cpu_only,
            event_type=Remaining | Check,
            on_event=on_event,
            on_fault=on_event,
        )
    except (InputError, RunError) as error:
        on_event(error)


def _join(options: Options, size: int) -> bool:
    """`launch` returns nothing to these ranks, but runs the function in their own process."""
    results = []

    def keep_result(world: World) -> None:
        results.append(run_checks(world, options))

    launch(keep_result, mesh=[("pp", size)], timeout_s=options.timeout_s, cpu_only=options.cpu_only)
    return all(results)


def _launch_in_child(options: Options, size: int, on_event: Callable[[Event], None]) -> None:
    """A fault ends torchrun's ranks at once, so rank 0 is a child, and its parent reports."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    arguments = (options, size, reader, writer)
    # A fork saves importing torch again, but CUDA fails in it if any import has touched the driver.
    may_fork = sys.platform == "linux" and not torch.backends.cuda.is_built()
    child = (ForkProcess if may_fork else SpawnProcess)(target=_run_rank_0, args=arguments)
    child.start()
    writer.close()
    # torchrun signals the node's other ranks as soon as one has failed.
    handler = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    try:
        _relay(reader, child, options.seconds + options.timeout_s + _START_S, on_event)
    finally:
        child.join(options.timeout_s)  # It still has to tell the other ranks how it ended.
        child.kill()
        signal.signal(signal.SIGTERM, handler)


def _relay(
    reader: Connection, child: BaseProcess, timeout_s: float, on_event: Callable[[Event], None]
) -> None:
    """Pass on the child's events up to its last, or else say why that never came."""
    with suppress(EOFError):
        while reader.poll(timeout_s):
            event = reader.recv()
            if event is not None:
                on_event(event)
            if event is None or isinstance(event, Exception):
                return
    child.join(_EXIT_S)
    on_event(RunError(f"rank 0 {_describe_exit(child.exitcode)}"))


def _run_rank_0(options: Options, size: int, reader: Connection, writer: Connection) -> None:
    def run_and_report(world: World, options: Options) -> bool:
        world.report = writer.send  # Events queued for the supervisor would die with this rank.
        return run_checks(world, options)

    reader.close()
    _launch(options, size, writer.send, run_and_report)
    writer.send(None)


def _describe_exit(exit_code: int | None) -> str:
    if exit_code is None:
        return "stopped answering"
    if exit_code < 0:
        return f"was killed by {signal.Signals(-exit_code).name}"
    return f"exited with status {exit_code}"
