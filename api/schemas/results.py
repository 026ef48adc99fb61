"""What the planning commands print with `--json`."""

from typing import Any, Literal

from pipeloom.api.schemas import Reply
from pipeloom.simulator.costs.fit import Fit
from pipeloom.simulator.spec.scenario import Scenario


class Remedy(Reply):
    """The change that makes a plan fit at the least cost in time."""

    changes: dict[str, Any]
    step_ms: float
    gpus: int


class Prediction(Reply):
    schedule: str
    scenario: Scenario
    """Resolved, and valid as input."""
    step_ms: float
    """From the first start to the last end over all ranks."""
    rank_span_ms: float
    """The longest time from a rank's first job to its last, without the optimizer."""
    bubble: float
    """The share of the step that the mean rank is idle, from 0 to 1."""
    peak_memory_gib: list[float]
    """Per rank."""
    fits: bool
    fit: Fit
    """`tight` fits, but by less than `memory_error`, so the run may still run out of memory."""
    rank_fit: list[Fit]
    memory_error: float
    """The error to expect in `peak_memory_gib`, as a share."""
    headroom_gib: float
    """What the fullest rank has left after the reserve. Negative when it does not fit."""
    reserve_gib: float
    layer_split: list[int] | None
    breakdown_ms: dict[str, float]
    """Parts that sum to `step_ms`."""
    notes: list[str]
    parameters: int | None = None
    """With a model, as are the next six."""
    active_parameters: int | None = None
    """Those that one token uses."""
    typical_error: float | None = None
    """The error to expect in `step_ms`, as a share; null where the times were given."""
    mfu: float | None = None
    tokens_per_s: float | None = None
    resident_gib: list[dict[str, float]] | None = None
    """Per rank: what stays in memory through the step."""
    cost_sources: dict[str, str] | None = None
    """Where each op's time came from."""
    days: float | None = None
    """The whole training. With the scenario's `tokens`, as is `gpu_hours`."""
    gpu_hours: float | None = None
    cost: float | None = None
    """With `gpu_hour_price` too, and in its currency."""
    lower_bound_ms: float | None = None
    """For Auto, as are the next two."""
    bound_holds_for: str | None = None
    gap: float | None = None
    remedy: Remedy | None = None
    """For a plan that does not fit."""


class ResultReply(Prediction):
    jobs: list[list[str]] | None = None
    """Per rank, such as `0F0`."""


class InferenceReply(Reply):
    """For `mode: inference`: a batch of prompts, and then their new tokens."""

    mode: Literal["inference"]
    scenario: Scenario
    """Resolved, and valid as input."""
    time_to_first_token_ms: float
    """The mean over the prompts."""
    time_per_token_ms: float | None
    """Between two tokens of one sequence; null if it gets only one."""
    tokens_per_s: float
    step_ms: float
    """From the first prompt's start to the last token."""
    bubble: float
    cache_gib: list[float]
    """Keys and values. Per rank, as are the next two."""
    weights_gib: list[float]
    peak_memory_gib: list[float]
    fits: bool
    fit: Fit
    headroom_gib: float
    layer_split: list[int]
    parameters: int
    active_parameters: int
    best_micro_batch_size: int | None
    """The size at which the same batch is done soonest; null if none fits."""
    best_tokens_per_s: float | None
    notes: list[str]


class Skipped(Reply):
    schedule: str
    reason: str


class ComparisonReply(Reply):
    verdict: str
    results: list[ResultReply]
    """The one to pick, then the safe, the tight and the too large, each fastest first."""
    skipped: list[Skipped]
    notes: list[str] | None = None
    """On an imported file."""


class FoundPlan(Prediction):
    label: str
    slowdown: float
    """Against the best, as a share of its step."""
    tie: bool
    """Whether it is within the cost model's error of the best."""
    why_lost: str | None


class NearMiss(Reply):
    label: str
    changes: dict[str, Any]
    step_ms: float
    peak_memory_gib: float
    fits: bool
    reason: str
    fit: Fit


class SearchReply(Reply):
    verdict: str
    notes: list[str]
    gpus: int
    framework: str | None
    tie_margin: float
    results: list[FoundPlan]
    """The best first."""
    frontier: list[FoundPlan]
    """The fastest first; each needs less memory than the one before."""
    faster_tight: FoundPlan | None
    """The fastest tight plan, if it beats the safe one that is recommended."""
    near_misses: list[NearMiss]
    candidates: int
    scored: int
    proved: bool
    """Whether true bounds alone ruled out the other candidates."""


class OverlappedOp(Reply):
    name: str
    half: Literal["backward", "forward"]
    stream: Literal["compute", "communication"]
    start_us: float
    end_us: float


class OverlapReply(Reply):
    policy: Literal["none", "paddle", "best"]
    stage: int
    forward_stage: int
    forward_cuts: list[int]
    backward_cuts: list[int]
    sequential_us: float
    overlapped_us: float
    hidden_fraction: float
    """The time saved, over the time of all collectives."""
    step_ms: dict[str, float]
    """The whole step under each `tp_overlap`."""
    ep_overlap: bool
    """Whether the pair's collectives are the experts'."""
    ep_step_ms: dict[str, float]
    """The whole step with `ep_overlap` `off` and `on`. Empty at `ep` 1."""
    verdict: str
    ops: list[OverlappedOp]
    notes: list[str] | None = None
    """On an imported file."""


class Worker(Reply):
    pp_rank: int
    dp_rank: int


class Link(Worker):
    """Named after the rank of the earlier stage."""

    transfer_ms: float


class StageTimes(Reply):
    stage: int
    rank: int
    forward_ms: float | None = None
    backward_ms: float | None = None
    backward_input_ms: float | None = None
    backward_weight_ms: float | None = None


class Slow(Reply):
    """A stage that is slow in every replica, or a machine that is slow in one."""

    kind: Literal["stage", "machine"]
    stage: int | None
    pp_rank: int
    dp_rank: int | None
    ratio: float


class EvenSplit(Reply):
    """The split of the layers that evens a slow stage."""

    shares: list[float]
    layers: list[int] | None
    step_ms: float


class AnalysisReply(Reply):
    steps: int
    measured_step_ms: float
    replayed_step_ms: float
    bubble: float
    breakdown_ms: dict[str, float]
    slowest: Worker
    slowest_link: Link | None
    slow: list[Slow]
    even_split: EvenSplit | None
    stages: list[StageTimes]
    critical_path: list[str]
    balanced_step_ms: float
    """The replay with the same work spread evenly."""
    imbalance_gain: float
    scenario: Scenario
    """The measured costs, for asking what another schedule would do."""
    summary: list[str]
    notes: list[str]
