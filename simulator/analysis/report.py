"""`Analysis`: the measured bubble, the slowest rank and link, and the gain from balancing."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean, median
from typing import Any, NamedTuple

from pipeloom.simulator.analysis.replay import Replay, Worker
from pipeloom.simulator.analysis.steps import Replica, TracedStep
from pipeloom.simulator.base.wording import duration, percent
from pipeloom.simulator.engine.explain import Explanation
from pipeloom.simulator.engine.timeline import Timeline, work_ms
from pipeloom.simulator.results.breakdown import breakdown_ms
from pipeloom.simulator.schedules import AUTO, SCHEDULES
from pipeloom.simulator.schedules.jobs import Job, Kind
from pipeloom.simulator.schedules.shape import Shape
from pipeloom.simulator.spec.scenario import Scenario

_COST_KEYS: dict[Kind, str] = {
    "F": "forward_ms",
    "B": "backward_ms",
    "I": "backward_input_ms",
    "W": "backward_weight_ms",
}
_NOTABLY_SLOWER = 1.05
_NOTABLY_SLOWER_LINK = 2.0


class Link(NamedTuple):
    pp_rank: int  # The rank on which the earlier stage runs.
    dp_rank: int
    transfer_ms: float


class Analysis:
    """Times are medians over the steps. The timelines show the slowest replica of a median step."""

    def __init__(self, steps: Sequence[TracedStep]) -> None:
        self._steps = steps
        self._replays = [Replay(step) for step in steps]
        self._median_index = sorted(range(len(steps)), key=lambda i: steps[i].measured_ms)[
            len(steps) // 2
        ]
        self._dp_rank = self._replays[self._median_index].last_replica
        self._replica = steps[self._median_index].replicas[self._dp_rank]
        self.measured_step_ms = median(step.measured_ms for step in steps)
        self.replayed_step_ms = median(replay.step_ms for replay in self._replays)

    @property
    def measured(self) -> Timeline:
        return self._replica.timeline

    @cached_property
    def replayed(self) -> Timeline:
        return self._replays[self._median_index].timeline(self._dp_rank)

    @cached_property
    def bubble(self) -> float:
        """The share of the step in which the mean rank did no work. Waiting is not work."""
        shares = [
            replay.mean_busy_ms / step.measured_ms if step.measured_ms else 1.0
            for step, replay in zip(self._steps, self._replays)
        ]
        return min(1.0, max(0.0, 1 - median(shares)))

    @cached_property
    def slowest(self) -> dict[str, int]:
        """The rank that computes the longest."""
        dp_rank, pp_rank = max(self._compute_ms, key=self._compute_ms.__getitem__)
        return {"pp_rank": pp_rank, "dp_rank": dp_rank}

    @cached_property
    def slowest_link(self) -> Link | None:
        return max(self._links, key=lambda link: link.transfer_ms, default=None)

    @cached_property
    def stages(self) -> list[dict[str, Any]]:
        """Each stage's time per job, over all replicas."""
        return [
            {"stage": stage, "rank": rank}
            | {
                key: self._job_ms[stage, kind]
                for kind, key in _COST_KEYS.items()
                if (stage, kind) in self._job_ms
            }
            for stage, rank in enumerate(self._replica.placement)
        ]

    @cached_property
    def critical_path(self) -> list[Job]:
        return Explanation(self.replayed).critical_path()

    @cached_property
    def balanced_step_ms(self) -> float:
        """The replay with the same work spread evenly over stages, replicas and micro-batches."""
        return median(_balanced_replay(step).step_ms for step in self._steps)

    @property
    def imbalance_gain(self) -> float:
        """The share of the step that removing the imbalance would save."""
        return max(0.0, 1 - self.balanced_step_ms / (self.replayed_step_ms or 1.0))

    @cached_property
    def scenario(self) -> Scenario:
        """The measured costs, for `compare`. Memory is not measured, so every schedule fits."""
        replica = self._replica
        pp, stages = len(replica.timeline.jobs), len(replica.placement)
        shape = Shape(pp, stages // pp, 1 + max(job.micro_batch for job in replica.jobs[0]))
        after_jobs_ms = median(replay.step_ms - replay.jobs_end_ms for replay in self._replays)
        costs = self._stage_costs() | {
            "p2p_ms": fmean([link.transfer_ms for link in self._links] or [0.0]),
            "optimizer_ms": after_jobs_ms / shape.virtual_stages,
        }
        return Scenario(
            **shape._asdict(),
            dp=len(self._steps[0].replicas),
            schedule=_closest_schedule(replica, shape),
            p2p_overlap=not replica.timeline.blocking_sends,
            costs={key: _rounded(value) for key, value in costs.items()},
        )

    @property
    def summary(self) -> list[str]:
        """The findings, as sentences."""
        error = self.replayed_step_ms / self.measured_step_ms - 1 if self.measured_step_ms else 0.0
        which = f"median of {len(self._steps)} steps" if len(self._steps) > 1 else "step"
        sentences = [
            f"The {which} takes {duration(self.measured_step_ms)}, with "
            f"a bubble of {percent(self.bubble)}. Replayed from its job times it takes "
            f"{duration(self.replayed_step_ms)} ({error:+.1%}).",
            self._slowest_rank_sentence(),
        ]
        others = sorted(link.transfer_ms for link in self._links)[:-1]
        link = self.slowest_link
        if link and others and link.transfer_ms > _NOTABLY_SLOWER_LINK * median(others):
            sentences.append(
                f"The link that leaves pp rank {link.pp_rank} of dp rank {link.dp_rank} is slow: "
                f"{duration(link.transfer_ms)} a message against {duration(median(others))}."
            )
        sentences.append(
            f"With the work spread evenly, a step would take {duration(self.balanced_step_ms)}: "
            f"{percent(self.imbalance_gain)} less."
        )
        return sentences

    def to_dict(self) -> dict[str, Any]:
        """Return what `pipeloom analyze --json` prints."""
        return {
            "steps": len(self._steps),
            "measured_step_ms": self.measured_step_ms,
            "replayed_step_ms": self.replayed_step_ms,
            "bubble": self.bubble,
            "breakdown_ms": breakdown_ms(self.measured),
            "slowest": self.slowest,
            "slowest_link": self.slowest_link and self.slowest_link._asdict(),
            "stages": self.stages,
            "critical_path": list(map(str, self.critical_path)),
            "balanced_step_ms": self.balanced_step_ms,
            "imbalance_gain": self.imbalance_gain,
            "scenario": self.scenario.to_dict(),
            "summary": self.summary,
        }

    def _slowest_rank_sentence(self) -> str:
        *others, longest = sorted(self._compute_ms.values())
        if not others or longest <= _NOTABLY_SLOWER * median(others):
            return "No rank computes notably longer than the others."
        return (
            "The slowest is pp rank {pp_rank} of dp rank {dp_rank}: ".format(**self.slowest)
            + f"it computes for {duration(longest)} a step, against {duration(median(others))}."
        )

    @cached_property
    def _compute_ms(self) -> dict[Worker, float]:
        totals: defaultdict[Worker, list[float]] = defaultdict(list)
        for step in self._steps:
            for dp_rank, replica in step.replicas.items():
                for rank, spans in enumerate(replica.timeline.jobs):
                    totals[dp_rank, rank].append(sum(map(work_ms, spans)))
        return {worker: fmean(times) for worker, times in totals.items()}

    @cached_property
    def _job_ms(self) -> dict[tuple[int, Kind], float]:
        by_step: defaultdict[tuple[int, Kind], list[float]] = defaultdict(list)
        for step in self._steps:
            times: defaultdict[tuple[int, Kind], list[float]] = defaultdict(list)
            for replica in step.replicas.values():
                for spans in replica.timeline.jobs:
                    for span in spans:
                        times[span.job.stage, span.job.kind].append(work_ms(span))
            for key, values in times.items():
                by_step[key].append(fmean(values))
        return {key: median(values) for key, values in by_step.items()}

    @cached_property
    def _links(self) -> list[Link]:
        return [
            Link(replica.placement[boundary], dp_rank, ms)
            for dp_rank, replica in self._steps[self._median_index].replicas.items()
            for boundary, ms in replica.transfer_ms.items()
        ]

    def _stage_costs(self) -> dict[str, float | list[float]]:
        """Where a stage never split its backward, the halves are taken as equal."""
        forward, input_grad, weight_grad = [], [], []
        for stage, rank in enumerate(self._replica.placement):
            overhead_ms = self._replica.overhead_ms.get(rank, 0.0)
            half_ms = self._job_ms.get((stage, "B"), 0.0) / 2
            forward.append(self._job_ms[stage, "F"] + overhead_ms)
            input_grad.append(self._job_ms.get((stage, "I"), half_ms) + overhead_ms)
            weight_grad.append(self._job_ms.get((stage, "W"), half_ms))
        return {
            _COST_KEYS["F"]: forward,
            _COST_KEYS["I"]: input_grad,
            _COST_KEYS["W"]: weight_grad,
        }


def _rounded(ms: float | list[float]) -> float | list[float]:
    return [round(each, 4) for each in ms] if isinstance(ms, list) else round(ms, 4)


def _balanced_replay(step: TracedStep) -> Replay:
    times: defaultdict[Kind, list[float]] = defaultdict(list)
    for replica in step.replicas.values():
        for spans in replica.timeline.jobs:
            for span in spans:
                times[span.job.kind].append(work_ms(span))
    mean_ms = {kind: fmean(values) for kind, values in times.items()}
    return Replay(step, lambda span: mean_ms[span.job.kind])


def _closest_schedule(replica: Replica, shape: Shape) -> str:
    """Return the named schedule that agrees with the most of the measured order."""
    measured = replica.jobs
    agreement = {
        name: sum(
            job == other
            for own, others in zip(measured, schedule.jobs(shape))
            for job, other in zip(own, others)
        )
        for name, schedule in SCHEDULES.items()
        if shape.virtual_stages in schedule.virtual_stages
        and schedule.placement(shape) == replica.placement
    }
    # 1F1B is what most frameworks run, so it wins where the orders are the same.
    return max(agreement, key=lambda name: (agreement[name], name == "1F1B"), default=AUTO)
