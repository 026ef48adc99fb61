"""What `size`, `diff` and `calibrate` print with `--json`."""

from typing import Any, Literal

from pipeloom.api.schemas import Reply
from pipeloom.api.schemas.results import Prediction
from pipeloom.simulator.costs.fit import Fit


class Size(Prediction):
    gpus: int
    global_batch_size: int
    label: str
    meets_deadline: bool | None = None
    """With `days`."""


class SkippedCount(Reply):
    gpus: int
    reason: str


class SizeReply(Reply):
    verdict: str
    fewest_gpus: int | None
    """The first of `sizes` that fits, and that meets the deadline if there is one."""
    fewest_to_fit: int | None
    """Of all counts, as is `fewest_safe`."""
    fewest_safe: int | None
    deadline_days: float | None
    notes: list[str]
    sizes: list[Size]
    """The best plan for each count, fewest first."""
    skipped: list[SkippedCount]


class Change(Reply):
    a: Any
    b: Any


class DiffReply(Reply):
    verdict: str
    a: Prediction
    b: Prediction
    changes: dict[str, Change]
    """The given keys that differ."""
    implied: dict[str, Change]
    """The keys that differ because of those."""
    step_ms: float
    """B − A, as are the next three."""
    parts_ms: dict[str, float]
    peak_gib: float
    parts_gib: dict[str, float]
    memory_gib: dict[str, dict[str, float]]
    """The parts of the fullest rank's peak, under `a` and `b`."""
    notes: list[str]


class CalibratedRun(Reply):
    name: str
    measured_step_ms: float | None
    measured_peak_gib: float | None
    memory_kind: Literal["allocated", "reserved"]
    out_of_memory: bool
    before_step_ms: float
    before_peak_gib: float
    before_fit: Fit
    predicted_step_ms: float
    predicted_peak_gib: float
    predicted_fit: Fit
    left_out_step_ms: float
    """Predicted from the other runs, as are the next two."""
    left_out_peak_gib: float
    left_out_fit: Fit


class FittedConstant(Reply):
    name: str
    key: str
    before: float
    after: float
    determined: bool


class CalibrationReply(Reply):
    device: dict[str, Any]
    """The device file's content. A scenario's `device` takes it, inline or uploaded."""
    runs: list[CalibratedRun]
    error_before: float | None
    """Errors are mean shares of the measured figure, and null where no run has that figure."""
    error_after: float | None
    error_left_out: float | None
    peak_error_before: float | None
    peak_error_after: float | None
    peak_error_left_out: float | None
    wrong_verdicts_before: int
    wrong_verdicts_after: int
    wrong_verdicts_left_out: int
    constants: list[FittedConstant]
    undetermined: list[str]
    summary: list[str]
    notes: list[str]
