"""What `calibrate` found: the device, and each run's prediction before and after."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from pipeloom.simulator.base.storage import write_document
from pipeloom.simulator.base.text import StrPath
from pipeloom.simulator.base.wording import percent
from pipeloom.simulator.calibration.constants import Fitted
from pipeloom.simulator.calibration.runs import Measurement
from pipeloom.simulator.spec.device import Device, device_to_dict

_OUTLIER = 0.25


class Prediction(NamedTuple):
    step_ms: float
    peak_gib: float  # Of the kind that was measured.
    fit: str


class RunReport(NamedTuple):
    name: str
    measured: Measurement
    before: Prediction
    after: Prediction
    left_out: Prediction

    def to_dict(self) -> dict[str, Any]:
        document = {"name": self.name} | self.measured.model_dump()
        for prefix, prediction in zip(("before", "predicted", "left_out"), self[2:]):
            document |= {f"{prefix}_{key}": value for key, value in prediction._asdict().items()}
        return document


@dataclass(frozen=True)
class Calibration:
    """Errors are mean shares of the measured figure, and None where no run has that figure."""

    start: Device
    fitted: Device
    runs: tuple[RunReport, ...]
    constants: tuple[Fitted, ...]
    notes: tuple[str, ...]

    @property
    def device(self) -> dict[str, Any]:
        """The device file's content, which a scenario's `device` also takes."""
        return device_to_dict(self.fitted)

    @property
    def error_before(self) -> float | None:
        return self._mean("before", _time_error)

    @property
    def error_after(self) -> float | None:
        return self._mean("after", _time_error)

    @property
    def error_left_out(self) -> float | None:
        """With each run predicted from the others: the error to expect on new ones."""
        return self._mean("left_out", _time_error)

    @property
    def undetermined(self) -> list[str]:
        """The constants that the runs say little about."""
        return [constant.name for constant in self.constants if not constant.determined]

    @property
    def summary(self) -> list[str]:
        sentences = []
        for what, error in (("Step time", _time_error), ("Peak memory", _peak_error)):
            before, after, left_out = (self._mean(when, error) for when in _WHEN)
            if before is not None and after is not None and left_out is not None:
                sentences.append(
                    f"{what} was {percent(before)} off and is now {percent(after)} off; "
                    f"{percent(left_out)} with each run left out of the fit."
                )
        before, after, left_out = map(self._wrong_verdicts, _WHEN)
        if before or after or any(run.measured.out_of_memory for run in self.runs):
            sentences.append(
                f"Wrong verdicts on memory: {before} of {len(self.runs)} before, {after} now, and "
                f"{left_out} with each run left out. A plan is safe with "
                f"{percent(self.fitted.memory_error)} to spare."
            )
        if self.undetermined:
            sentences.append(
                f"The runs could not determine: {', '.join(self.undetermined)}. Runs that differ "
                "in tp, sequence length, micro-batch size or nodes determine more."
            )
        return sentences + self._warnings()

    def save(self, path: StrPath) -> None:
        """Write the device file, as JSON or YAML."""
        write_document(path, self.device)

    def to_dict(self) -> dict[str, Any]:
        """Return what `pipeloom calibrate --json` prints."""
        document: dict[str, Any] = {"runs": [run.to_dict() for run in self.runs]}
        for when in _WHEN:
            document[f"error_{when}"] = self._mean(when, _time_error)
            document[f"peak_error_{when}"] = self._mean(when, _peak_error)
            document[f"wrong_verdicts_{when}"] = self._wrong_verdicts(when)
        return document | {
            "constants": [self._constant(constant) for constant in self.constants],
            "undetermined": self.undetermined,
            "summary": self.summary,
            "notes": list(self.notes),
            "device": self.device,
        }

    def _constant(self, constant: Fitted) -> dict[str, Any]:
        key = constant.keys[0]
        before, after = (
            sum(op.us for op in device.ops) if key == "ops" else getattr(device, key)
            for device in (self.start, self.fitted)
        )
        values = {"before": before, "after": after, "determined": constant.determined}
        return {"name": constant.name, "key": key} | values

    def _mean(
        self, when: str, error: Callable[[Measurement, Prediction], float | None]
    ) -> float | None:
        errors = (error(run.measured, getattr(run, when)) for run in self.runs)
        known = [each for each in errors if each is not None]
        return fmean(known) if known else None

    def _wrong_verdicts(self, when: str) -> int:
        return sum(_is_wrong(run.measured, getattr(run, when)) for run in self.runs)

    def _warnings(self) -> list[str]:
        warnings = []
        if names := [constant.name for constant in self.constants if constant.at_limit]:
            warnings.append(
                f"The fit puts {', '.join(names)} at the hardware's peak. Check the device, the "
                "batch size and that times are in milliseconds."
            )
        odd = [
            run.name
            for run in self.runs
            if (_time_error(run.measured, run.after) or 0) > _OUTLIER
            or (run.measured.out_of_memory and run.after.fit == "safe")
        ]
        if odd:
            more = f", and {len(odd) - 5} more" if odd[5:] else ""
            warnings.append(
                f"No constants explain {'; '.join(odd[:5])}{more}. Check that the scenario says "
                "what really ran."
            )
        return warnings


_WHEN = ("before", "after", "left_out")


def _time_error(measured: Measurement, predicted: Prediction) -> float | None:
    return measured.measured_step_ms and abs(predicted.step_ms / measured.measured_step_ms - 1)


def _peak_error(measured: Measurement, predicted: Prediction) -> float | None:
    peak_gib = None if measured.out_of_memory else measured.measured_peak_gib
    return peak_gib and abs(predicted.peak_gib / peak_gib - 1)


def _is_wrong(measured: Measurement, predicted: Prediction) -> bool:
    return measured.out_of_memory != (predicted.fit == "no")
