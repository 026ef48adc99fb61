"""A step's throughput, and the files that its metrics go to."""

from collections.abc import Callable

from pipeloom.executor.training.outcome import Metrics
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.executor.training.tensorboard import EventFile
from pipeloom.simulator.costs.throughput import mfu, tokens_per_s


def throughput(run: RunConfig, step_ms: float) -> Metrics:
    """Count as the simulator does, with padding. Only Pipeloom's own models have known FLOPs."""
    setup = run.plan.setup
    if run.tokens is None:
        return {}
    share = mfu(setup, setup.model, step_ms) if setup.model and not run.settings.stages else None
    figures = {"tokens_per_s": tokens_per_s(setup, step_ms), "mfu": share}
    return {key: value for key, value in figures.items() if value is not None}


def metrics_writer(run: RunConfig) -> Callable[[Metrics], None]:
    """A run that is resumed in its folder keeps up the TensorBoard events that it finds there."""
    folder = run.folder
    assert folder is not None
    if not (run.options.tensorboard or folder.event_files()):
        return folder.append_metrics
    events = EventFile(folder.tensorboard, run.steps.start)

    def write(row: Metrics) -> None:
        folder.append_metrics(row)
        events.add(row)

    return write
