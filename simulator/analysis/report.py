"""`Analysis`: the measured bubble, the slowest rank and link, and the gain from balancing."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from statistics import fmean, median
from typing import Any, NamedTuple

from pipeloom.simulator.analysis.imbalance import EvenSplit, Imbalance, per_layer_ms
from pipeloom.simulator.analysis.measured_scenario import COST_KEYS, measured_scenario
from pipeloom.simulator.analysis.replay import Replay, Worker
from pipeloom.simulator.analysis.steps import TracedStep, ending_at
from pipeloom.simulator.base.wording import duration, percent
from pipeloom.simulator.engine.explain import Explanation
from pipeloom.simulator.engine.timeline import JobSpan, Timeline, work_ms
from pipeloom.simulator.results.breakdown import breakdown_ms
from pipeloom.simulator.schedules.jobs import Job, Kind
from pipeloom.simulator.spec.scenario import Scenario

_NOTABLY_SLOWER_LINK = 2.0


class Link(NamedTuple):
    pp_rank: int  # The rank on which the earlier stage runs.
    dp_rank: int
    transfer_ms: float


class Analysis:
    """Job times are medians over the steps. The timelines show the median step's slowest replica.

    Step times are those of that one step. A run's are medians, as in the run's own report.
    """

    def __init__(
        self,
        steps: Sequence[TracedStep],
        notes: Sequence[str] = (),
        layers: Sequence[int] | None = None,
        is_run: bool = False,
    ) -> None:
        self._steps, self._layers = steps, layers
        self._replays = [Replay(step) for step in steps]
        by_time = sorted(zip(steps, self._replays), key=lambda each: each[0].measured_ms)
        self._step, self._replay = by_time[len(steps) // 2]
        self._replica = self._step.replicas[self._replay.last_replica]
        timed = by_time if is_run else [(self._step, self._replay)]
        self.measured_step_ms = median(step.measured_ms for step, _ in timed)
        self.replayed_step_ms = median(replay.step_ms for _, replay in timed)
        self.notes = list(notes)

    @cached_property
    def measured(self) -> Timeline:
        return ending_at(self._replica.timeline, self._step.measured_ms)

    @cached_property
    def replayed(self) -> Timeline:
        return ending_at(self._replayed_from_first_job, self._replay.step_ms)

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

    @property
    def slow(self) -> list[dict[str, Any]]:
        """The stages that are slow in every replica, then the machines that are slow in one."""
        return [
            {key: getattr(slow, key) for key in ("kind", "stage", "pp_rank", "dp_rank", "ratio")}
            for slow in self._imbalance.slow_stages + self._imbalance.slow_machines
        ]

    @cached_property
    def even_split(self) -> EvenSplit | None:
        """The layer split that evens a slow stage, if one makes the replay shorter."""
        present, split = self._imbalance.even_layers(self._layers)
        if not self._imbalance.slow_stages or split == present:
            return None
        layer_ms = {
            kind: per_layer_ms({s: ms for (s, k), ms in self._job_ms.items() if k == kind}, present)
            for kind in COST_KEYS
        }

        def job_ms(span: JobSpan) -> float:
            stage, kind, _ = span.job
            return max(0.0, work_ms(span) + (split[stage] - present[stage]) * layer_ms[kind])

        step_ms = self._changed_step_ms(Replay(step, job_ms) for step in self._steps)
        shares = [count / sum(split) for count in split]
        found = EvenSplit(shares, split if self._layers else None, step_ms)
        return found if step_ms < self.replayed_step_ms else None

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
                for kind, key in COST_KEYS.items()
                if (stage, kind) in self._job_ms
            }
            for stage, rank in enumerate(self._replica.placement)
        ]

    @cached_property
    def critical_path(self) -> list[Job]:
        return Explanation(self._replayed_from_first_job).critical_path()

    @cached_property
    def balanced_step_ms(self) -> float:
        """The replay with the same work spread evenly over stages, replicas and micro-batches."""
        return self._changed_step_ms(map(_balanced_replay, self._steps))

    @property
    def imbalance_gain(self) -> float:
        """The share of the step that removing the imbalance would save."""
        return max(0.0, 1 - self.balanced_step_ms / (self.replayed_step_ms or 1.0))

    @cached_property
    def scenario(self) -> Scenario:
        """The measured costs, for `compare`. Memory is not measured, so every schedule fits."""
        return measured_scenario(
            self._replica,
            len(self._step.replicas),
            self._job_ms,
            fmean([link.transfer_ms for link in self._links] or [0.0]),
            median(replay.step_ms - replay.jobs_end_ms for replay in self._replays),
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
            " ".join(self._imbalance.sentences),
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
        if self.even_split:
            sentences.append(self._split_sentence(self.even_split))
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
            "slow": self.slow,
            "even_split": self.even_split and self.even_split._asdict(),
            "stages": self.stages,
            "critical_path": list(map(str, self.critical_path)),
            "balanced_step_ms": self.balanced_step_ms,
            "imbalance_gain": self.imbalance_gain,
            "scenario": self.scenario.to_dict(),
            "summary": self.summary,
            "notes": self.notes,
        }

    def _split_sentence(self, split: EvenSplit) -> str:
        gain = percent(1 - split.step_ms / self.replayed_step_ms)
        outcome = f"A step would take {duration(split.step_ms)}: {gain} less."
        if split.layers:
            return f"To even the stages, split the layers {split.layers}. {outcome}"
        return (
            f"To even the stages, split the layers {' / '.join(map(percent, split.shares))}, if "
            f"they are split evenly now. {outcome} Give --layers for whole layers."
        )

    def _changed_step_ms(self, replays: Iterable[Replay]) -> float:
        """Return the replayed step, changed by the same share as the median of all steps."""
        before_ms = median(replay.step_ms for replay in self._replays)
        return self.replayed_step_ms * median(each.step_ms for each in replays) / (before_ms or 1)

    @cached_property
    def _imbalance(self) -> Imbalance:
        return Imbalance(self._steps)

    @cached_property
    def _replayed_from_first_job(self) -> Timeline:
        return self._replay.timeline(self._replay.last_replica)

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
            for dp_rank, replica in self._step.replicas.items()
            for boundary, ms in replica.transfer_ms.items()
        ]


def _balanced_replay(step: TracedStep) -> Replay:
    times: defaultdict[Kind, list[float]] = defaultdict(list)
    for replica in step.replicas.values():
        for spans in replica.timeline.jobs:
            for span in spans:
                times[span.job.kind].append(work_ms(span))
    mean_ms = {kind: fmean(values) for kind, values in times.items()}
    return Replay(step, lambda span: mean_ms[span.job.kind])
