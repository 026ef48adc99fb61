"""Launches a run's ranks, and waits for their outcome."""

from collections.abc import Callable
from contextlib import suppress

from pipeloom.executor.launch import launch, torchrun_rank
from pipeloom.executor.launch.local_device import is_cpu
from pipeloom.executor.launch.task import STALL_TIMEOUT_S
from pipeloom.executor.training.loop import run_on_rank
from pipeloom.executor.training.outcome import Metrics, Started
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.executor.training.summary import Summary, summarize
from pipeloom.simulator.base.errors import InputError, RunError, StoppedError


def launch_run(run: RunConfig, on_event: Callable[[Started | Metrics], None]) -> Summary | None:
    """Return None on torchrun's ranks other than 0."""
    folder = run.folder
    earlier_ns = folder and folder.begun_ns()

    def record(fault: InputError | RunError) -> None:
        if isinstance(fault, StoppedError):
            return
        # Until this run has begun, the folder is an earlier one's.
        if folder and not torchrun_rank() and folder.begun_ns() != earlier_ns:
            with suppress(InputError):  # The fault may be a full disk.
                folder.record_failure(str(fault))

    try:
        outcome = launch(
            run_on_rank,
            (run,),
            mesh=run.mesh,
            timeout_s=run.options.timeout or STALL_TIMEOUT_S,
            cpu_only=run.options.rehearse or is_cpu(run.plan.setup.device),
            saves_on_signal=run.saves,
            on_event=on_event,
            on_fault=record,
            event_type=Started | Metrics,
        )
    except RunError as fault:
        record(fault)
        raise
    return outcome and summarize(run, outcome)
