"""Stored files, plans and runs."""

from datetime import datetime
from typing import Any, Literal

from pipeloom.api.runs.request import RunRequest
from pipeloom.api.schemas import Reply
from pipeloom.api.schemas.results import Prediction
from pipeloom.api.store.runs import Status
from pipeloom.simulator.costs.fit import Fit
from pipeloom.simulator.spec.run_options import LauncherName
from pipeloom.simulator.spec.scenario import Scenario


class FileReply(Reply):
    name: str
    """By which scenarios and runs refer to it."""
    bytes: int
    sha256: str
    created_at: datetime


class StoredPlan(Prediction):
    """A plan's id, with what `pipeloom simulate` says of it."""

    id: str
    created_at: datetime
    fit: Fit | None = None  # type: ignore[assignment]
    """A plan that an earlier release stored lacks this and the next two."""
    rank_fit: list[Fit] | None = None  # type: ignore[assignment]
    memory_error: float | None = None  # type: ignore[assignment]


class PlanWithFile(StoredPlan):
    plan: dict[str, Any]
    """What `pipeloom plan` writes, with its `format_version`."""


class RunResult(Reply):
    """What `pipeloom run --json` prints."""

    ok: bool
    kind: Literal["training", "evaluation", "rehearsal"]
    trained: bool
    schedule: str
    scenario: Scenario
    backend: str
    ranks: int
    first_step: int
    steps: int
    losses: list[float | None] | None = None
    """One a step; null where not finite. Lists of runs leave this and the next two out."""
    grad_norms: list[float | None] | None = None
    step_ms: list[float] | None = None
    val_losses: list[tuple[int, float | None]] | None = None
    """Pairs of a step and the validation loss after it."""
    trainable_parameters: int | None = None
    tokens_per_s: float | None = None
    mfu: float | None = None
    data: dict[str, float | None] | None = None
    """How many sequences the data gave, and how many samples were used, cut or dropped."""
    val_data: dict[str, float | None] | None = None
    skipped_steps: list[int]
    """Those whose gradient was not finite."""
    measured_step_ms: float | None
    """The median after warm-up."""
    predicted_step_ms: float
    measured_bubble: float | None
    predicted_bubble: float
    peak_memory_gib: list[float] | None
    predicted_peak_memory_gib: list[float] | None
    differences: list[str]
    """Where the measured step differs most from the predicted one."""
    notes: list[str]
    out: str | None
    job_id: str | None = None
    """Under Slurm."""
    balance_losses: list[float | None] | None = None
    """With experts, as are the next two. One a step, and left out of lists of runs."""
    expert_imbalance: float | None = None
    expert_load: list[list[float]] | None = None
    """Each expert's share of its layer's tokens in the last step."""
    max_grad_error: float | None = None
    """With `verify`."""
    grad_tolerance: float | None = None
    loss: float | None = None
    """With `eval`."""
    perplexity: float | None = None
    count: float | None = None
    error: str | None = None


class RunCheck(Reply):
    ranks: int
    steps: int | None
    """The step to reach. Null while the data or the resumed run decides it."""
    expected_s: float | None
    """How long a rehearsal's steps will take. Starting the ranks adds to it."""


class RunReply(RunCheck):
    id: str
    name: str | None
    plan_id: str
    schedule: str
    """The plan's, as are the next four."""
    scenario: Scenario
    """Resolved, with the request's LoRA keys, and valid as input."""
    model: str | None
    """Its name, or `inline`. Null for job times that were given directly."""
    layout: dict[str, int]
    """`pp`, `dp`, `cp`, `tp` and `ep`."""
    global_batch_size: int
    status: Status
    request: RunRequest
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    error: str | None
    """Why it failed or was interrupted."""
    result: RunResult | None
    launcher: LauncherName | None
    """Null until the run has been handed to one."""
    job_id: str | None
    """Slurm's, once it has taken the job."""
    reason: str | None
    """Why it waits, in Slurm's words, or that the controller does not answer."""
    has_checkpoint: bool
    """Whether another run can resume it."""
    has_model: bool
    """Whether /v1/runs/{id}/model has one."""


class _Page(Reply):
    next_cursor: int | None
    """The `cursor` of the next page; null on the last."""


class FilePage(_Page):
    items: list[FileReply]


class PlanPage(_Page):
    items: list[StoredPlan]


class RunPage(_Page):
    items: list[RunReply]
