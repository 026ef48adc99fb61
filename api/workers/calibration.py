"""`POST /v1/calibrate`, in a worker."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeloom.api.data_folder import DataFolder
from pipeloom.api.workers.tasks import encode
from pipeloom.simulator.base.schema import input_errors
from pipeloom.simulator.spec.scenario import Scenario

_Named = str | Mapping[str, Any]


def calibration(
    folder: DataFolder, runs: Sequence[_Named], device: _Named | None, framework: _Named | None
) -> bytes:
    from pipeloom.simulator.calibration import fit_runs  # Its solver takes long to import.
    from pipeloom.simulator.calibration.runs import read_runs

    notes: list[str] = []
    found = read_runs(runs, notes)
    for run in found:
        if isinstance(run.source, Scenario):
            with input_errors(run.name):
                folder.check_scenario(run.source)
    return encode(fit_runs(found, notes, device, framework).to_dict())
