"""A run priced on a preset takes a quick profile, so that its prediction means something."""

from dataclasses import replace

from pipeloom.executor.launch import torchrun_rank
from pipeloom.executor.profiling.measurements import QUICK_S
from pipeloom.executor.profiling.profiler import profile
from pipeloom.executor.training.run import Run
from pipeloom.simulator.base.errors import InputError, RunError
from pipeloom.simulator.spec.device import is_device_preset

_LABEL = "(quick profile)"


def needs_profile(run: Run) -> bool:
    """Only the built-in model is profiled, and not under torchrun, whose ranks share one plan."""
    setup, request = run.plan.setup, run.request
    if request.no_profile or request.rehearse or run.settings.stages or setup.costs is not None:
        return False
    if not run.steps or torchrun_rank() is not None:
        return False
    # A device file counts as a profile. An earlier run's quick one may be of another machine.
    return is_device_preset(setup.device_name or "") or setup.device.name.endswith(_LABEL)


def with_quick_profile(run: Run) -> Run:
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
