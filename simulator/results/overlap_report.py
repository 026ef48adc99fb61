"""What overlap does to one backward/forward pair, and to the whole step."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Any, Literal, get_args

from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.base.wording import percent
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.overlap.best import best_cuts
from pipeloom.simulator.planning.overlap.lists import EXPERT_TRAFFIC, OTHER_TRAFFIC, stage_lists
from pipeloom.simulator.planning.overlap.paddle import WINDOW_US, paddle_cuts
from pipeloom.simulator.planning.overlap.streams import NO_CUTS, OpLists, PairTiming, time_pair
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.schedules import AUTO
from pipeloom.simulator.schedules.jobs import Cuts, Job
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario, TpOverlap

Policy = Literal["none", "paddle", "best"]
POLICIES: tuple[Policy, ...] = get_args(Policy)


@dataclass(frozen=True)
class OverlapReport:
    policy: Policy
    lists: OpLists
    cuts: Cuts
    timing: PairTiming
    stage: int | None = None
    step_ms: dict[TpOverlap, float] = field(default_factory=dict)  # Under each `tp_overlap`.
    forward_stage: int | None = None
    ep_overlap: bool = False  # If so, the pair's collectives are those of the experts.
    ep_step_ms: dict[str, float] = field(default_factory=dict)  # With `ep_overlap` off and on.

    @property
    def hidden_fraction(self) -> float:
        """The time saved, as a share of the time that the collectives take."""
        saved_us = round(self.lists.sequential_us - self.timing.end_us, 6)
        return saved_us / self.lists.collective_us if self.lists.collective_us else 0.0

    @property
    def verdict(self) -> str:
        if self.ep_overlap:
            hides = f"These cuts hide {percent(self.hidden_fraction)} of the pair's all-to-all time"
            return f"{hides}. {self._ep_verdict}"
        return f"{self._tp_verdict} {self._ep_verdict}".strip()

    @property
    def _ep_verdict(self) -> str:
        if not self.ep_step_ms:
            return ""
        gain = 1 - self.ep_step_ms["on"] / self.ep_step_ms["off"]
        if gain < 1e-9:
            return "No pair of ep_overlap shortens this schedule's step and fits."
        return f"With ep_overlap, the step is {percent(gain)} shorter than without."

    @property
    def _tp_verdict(self) -> str:
        if not self.lists.collective_us:
            return "There are no tensor-parallel collectives to hide."
        hides = f"These cuts hide {percent(self.hidden_fraction)} of the pair's collective time"
        if not self.step_ms:
            return f"{hides}."
        change = self.step_ms[self.policy] / self.step_ms["weight_grad"] - 1
        if abs(change) < 1e-9:
            return f"{hides}, but no pair shortens this schedule's step, so the plan keeps none."
        if change < 0:
            return f"{hides}, and the step is {percent(-change)} shorter than with weight_grad."
        longer = f"the step is {percent(change)} longer than with weight_grad"
        return f"{hides}, but overlap loses: {longer}."

    def to_dict(self) -> dict[str, Any]:
        """Return what `pipeloom overlap --json` prints."""
        return {
            "policy": self.policy,
            "stage": self.stage,
            "forward_stage": self.forward_stage,
            "ep_overlap": self.ep_overlap,
            "forward_cuts": list(self.cuts.forward),
            "backward_cuts": list(self.cuts.backward),
            "sequential_us": self.lists.sequential_us,
            "overlapped_us": self.timing.end_us,
            "hidden_fraction": self.hidden_fraction,
            "step_ms": self.step_ms,
            "ep_step_ms": self.ep_step_ms,
            "verdict": self.verdict,
            "ops": [
                {
                    "name": op.name,
                    "half": half,
                    "stream": "communication" if op.collective else "compute",
                    "start_us": start_us,
                    "end_us": end_us,
                }
                for op, half, start_us, end_us in self.timing.spans
            ],
        }


def overlap_report(
    scenario: Scenario, policy: str = "best", window_us: float = WINDOW_US
) -> OverlapReport:
    """Cut the pair that takes the most of the scenario's step."""
    chosen = policy_named(policy)
    return overlap_reports(scenario, window_us)[chosen]


def overlap_reports(
    scenario: Scenario, window_us: float = WINDOW_US
) -> dict[Policy, OverlapReport]:
    setup = resolve(scenario)
    if setup.costs is not None:
        raise InputError("overlap needs op lists: give a model, without costs.", "model")
    modes = get_args(TpOverlap)
    if setup.schedule == AUTO:  # The plans that are made below share the budget.
        setup = replace(setup, auto_budget_s=setup.auto_budget_s / (len(modes) + (setup.ep > 1)))

    @cache
    def drafted(mode: TpOverlap, ep_overlap: bool) -> Draft:
        if setup.tp == 1 and mode != "none":
            return drafted("none", ep_overlap)
        return make_draft(replace(setup, tp_overlap=mode, ep_overlap=ep_overlap))

    step_ms = {mode: score(drafted(mode, setup.ep_overlap)) for mode in modes}
    switches = {"off": False, "on": True} if setup.ep > 1 else {}
    ep_step_ms = {name: score(drafted(setup.tp_overlap, on)) for name, on in switches.items()}
    draft = drafted(setup.tp_overlap, True) if setup.ep_overlap else drafted("none", False)
    backward, forward = _heaviest_pair(draft)
    lists = stage_lists(
        draft.setup,
        draft.stages[backward.stage],
        backward.kind,
        draft.stages[forward.stage],
        EXPERT_TRAFFIC if setup.ep_overlap else OTHER_TRAFFIC,
    )
    return {
        policy: replace(
            cut_lists(lists, policy, window_us),
            stage=backward.stage,
            step_ms=step_ms,
            forward_stage=forward.stage,
            ep_overlap=setup.ep_overlap,
            ep_step_ms=ep_step_ms,
        )
        for policy in POLICIES
    }


def cut_lists(lists: OpLists, policy: Policy, window_us: float) -> OverlapReport:
    cuts = NO_CUTS
    if policy != "none":
        cuts = paddle_cuts(lists, window_us) if policy == "paddle" else best_cuts(lists)
    return OverlapReport(policy, lists, cuts, time_pair(lists, cuts))


def policy_named(name: str) -> Policy:
    for policy in POLICIES:
        if policy == name.strip().lower():
            return policy
    raise InputError(f"unknown policy '{name[:80]}'. {suggest(name, POLICIES)}", "policy")


def _heaviest_pair(draft: Draft) -> tuple[Job, Job]:
    """Where no backward is followed by a forward, as under FThenB, take the slowest stage's."""
    total_ms: Counter[tuple[Job, Job]] = Counter()
    for jobs in draft.jobs:
        for backward, forward in pairwise(jobs):
            could_pair = backward.kind in "BI" and forward.kind == "F"
            if backward in draft.pairs if draft.pairs else could_pair:
                key = (backward._replace(micro_batch=0), forward._replace(micro_batch=0))
                total_ms[key] += round(1e3 * sum(map(draft.costs.job_ms, key)))
    if total_ms:
        return total_ms.most_common(1)[0][0]
    slowest = max(
        (Job(stage, "B", 0) for stage in range(len(draft.stages))), key=draft.costs.job_ms
    )
    return slowest, slowest._replace(kind="F")
