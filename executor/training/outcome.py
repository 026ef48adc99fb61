"""What the ranks of a run report: events while it runs, and its outcome at the end."""

from typing import NamedTuple

from pipeloom.simulator.engine.timeline import Timeline

# A line of the run folder's metrics. None stands for a value that is not finite.
Metrics = dict[str, int | float | None]


def diverged(since_step: float | None) -> str:
    return (
        f"training has diverged: no gradient since step {since_step} has been finite. "
        "None of them reached the weights. Lower --lr."
    )


class Started(NamedTuple):
    """The first event of a run. Each later one is a step's `Metrics`."""

    backend: str
    reason: str = ""  # Why that backend.


class Verification(NamedTuple):
    max_grad_error: float  # Infinite if either gradient is not finite.
    parameter: str  # Where the largest difference is.
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.max_grad_error <= self.tolerance


class Outcome(NamedTuple):
    backend: str
    metrics: list[Metrics]
    timelines: dict[int, list[Timeline]]  # By step, then by data-parallel replica.
    verification: Verification | None = None
    trainable_parameters: int | None = None
    # Each expert's share of its layer's rows in the last step, by layer with experts.
    expert_load: list[list[float]] | None = None
    failure: str | None = None  # Why training ended before its last step.
