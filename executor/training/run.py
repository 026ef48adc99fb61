"""A run is a checked request with every default filled in: all that a rank needs to know."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from pipeloom.executor.launch.task import Mesh
from pipeloom.executor.training.batches import Dataset
from pipeloom.executor.training.checkpoint import Checkpoint
from pipeloom.executor.training.request import Request
from pipeloom.executor.training.settings import Progress, Settings
from pipeloom.simulator.engine.timeline import Timeline
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.results.run_folder import RunFolder

Metrics = dict[str, float | None]  # A line of the run folder's metrics. None is not finite.


@dataclass(frozen=True)
class Run:
    plan: Plan
    request: Request
    settings: Settings
    start: Progress
    last_step: int
    tokens: Dataset | None = None  # None where a user's stages bring their own data.
    checkpoint: Checkpoint | None = None
    notes: tuple[str, ...] = ()

    @property
    def mesh(self) -> Mesh:
        """A rehearsal needs one pipeline, since its peers would only sleep alike."""
        setup = self.plan.setup
        return (("pp", setup.pp),) if self.request.rehearse else setup.mesh

    @property
    def ranks(self) -> int:
        return prod(size for _, size in self.mesh)

    @property
    def steps(self) -> range:
        return range(self.start.step + 1, self.last_step + 1)

    @property
    def timed_steps(self) -> range:
        """The first step finds the shapes and warms the links, and the second still allocates."""
        count = len(self.steps)
        return self.steps[2 if count > 5 else 1 if count > 1 else 0 :]

    @property
    def folder(self) -> RunFolder | None:
        return RunFolder(self.request.folder) if self.request.folder else None

    @property
    def continues_in_place(self) -> bool:
        folder, resume = self.request.folder, self.request.resume
        return bool(folder and resume and folder.resolve() == resume.expanduser().resolve())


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
