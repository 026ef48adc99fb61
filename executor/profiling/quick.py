"""A run priced on a preset takes a quick profile, so that its prediction means something."""

from dataclasses import replace

from pipeloom.executor.launch import torchrun_rank
from pipeloom.executor.profiling.measurements import QUICK_S
from pipeloom.executor.profiling.profiler import profile
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.simulator.base.errors import InputError, RunError
from pipeloom.simulator.spec.device import is_device_preset

_LABEL = "(quick profile)"


def needs_profile(run: RunConfig) -> bool:
    """Only the built-in model is profiled, and not under torchrun, whose ranks share one plan."""
    setup, options = run.plan.setup, run.options
    if options.no_profile or options.rehearse or run.settings.stages or setup.costs is not None:
        return False
    if run.transformers or not run.steps or torchrun_rank() is not None:
        return False
    # A device file counts as a profile. An earlier run's quick one may be of another machine.
    return is_device_preset(setup.device_name or "") or setup.device.name.endswith(_LABEL)


def with_quick_profile(run: RunConfig) -> RunConfig:
    """Return the run with the same programs, priced on fresh measurements."""
    setup = run.plan.setup
    try:
        measured = profile(setup, QUICK_S, run.ranks, _LABEL).device
    except (InputError, RunError) as error:  # The run itself may well succeed.
        note = f"The prediction is for {setup.device.name}, since profiling failed: {error}"
        return replace(run, notes=(*run.notes, note))
    setup = replace(setup, device=measured, device_name=None)
    note = "The prediction comes from a quick profile. `pipeloom profile` takes a closer one."
    return replace(run, plan=replace(run.plan, setup=setup, bound=None), notes=(*run.notes, note))
