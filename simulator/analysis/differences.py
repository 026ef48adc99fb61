"""Where a measured step differs from its prediction."""

from collections import defaultdict
from typing import NamedTuple

from pipeloom.simulator.base.wording import duration
from pipeloom.simulator.engine.explain import Explanation
from pipeloom.simulator.engine.timeline import Timeline, work_ms

_JOB_NAMES = {
    "F": "forwards",
    "B": "backwards",
    "I": "input gradients",
    "W": "weight gradients",
}
_IDLE_NAMES = {
    "transfer": "waits for transfers",
    "sending": "blocking sends",
    "overhead": "gaps between jobs",
}
_NOTABLE_SHARE = 0.02  # Of the measured step.
_MOST_SENTENCES = 3


class _Part(NamedTuple):
    rank: int
    name: str


def differences(predicted: Timeline, measured: Timeline) -> list[str]:
    """Name the largest differences. Waits for a neighbour follow from these, and are left out."""
    expected, seen = _parts_ms(predicted), _parts_ms(measured)
    gaps = {part: abs(seen[part] - expected[part]) for part in expected | seen}
    largest = sorted(gaps, key=gaps.__getitem__, reverse=True)[:_MOST_SENTENCES]
    sentences = [
        f"Rank {part.rank}'s {part.name} took {duration(seen[part])} a step, against "
        f"{duration(expected[part])} predicted."
        for part in largest
        if gaps[part] > _NOTABLE_SHARE * measured.step_ms
    ]
    return sentences or [f"No part differs by more than {_NOTABLE_SHARE:.0%} of the step."]


def _parts_ms(timeline: Timeline) -> defaultdict[_Part, float]:
    parts: defaultdict[_Part, float] = defaultdict(float)
    explanation = Explanation(timeline)
    for rank, spans in enumerate(timeline.jobs):
        for span in spans:
            parts[_Part(rank, _JOB_NAMES[span.job.kind])] += work_ms(span)
        for name, start_ms, end_ms in timeline.closing[rank]:
            name = name.removeprefix("expert_")  # A prediction counts these with the dense ones.
            label = name if name == "optimizer" else f"{name.replace('_', ' ')} collective"
            parts[_Part(rank, label)] += end_ms - start_ms
        for cause, start_ms, end_ms, _ in explanation.idle(rank):
            if cause in _IDLE_NAMES:
                parts[_Part(rank, _IDLE_NAMES[cause])] += end_ms - start_ms
    return parts
