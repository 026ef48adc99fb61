"""Launches a run's ranks, and waits for their outcome."""

from collections.abc import Callable

from pipeloom.executor.launch import launch
from pipeloom.executor.launch.local_device import is_cpu
from pipeloom.executor.launch.task import STALL_TIMEOUT_S
from pipeloom.executor.training.loop import run_on_rank
from pipeloom.executor.training.outcome import Metrics, Started
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.executor.training.summary import Summary, summarize


def launch_run(run: RunConfig, on_event: Callable[[Started | Metrics], None]) -> Summary | None:
    """Return None on torchrun's ranks other than 0."""
    outcome = launch(
        run_on_rank,
        (run,),
        mesh=run.mesh,
        timeout_s=run.options.timeout or STALL_TIMEOUT_S,
        cpu_only=run.options.rehearse or is_cpu(run.plan.setup.device),
        saves_on_signal=run.saves,
        on_event=on_event,
        event_type=Started | Metrics,
    )
    return outcome and summarize(run, outcome)
