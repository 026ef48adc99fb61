"""Views of steps that really ran: a run against its prediction, and a trace against its replay."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeloom.simulator.analysis import Analysis
from pipeloom.simulator.base.wording import duration, percent
from pipeloom.simulator.engine.timeline import Timeline
from pipeloom.web.figures.style import Json
from pipeloom.web.figures.timeline import Window, timeline_chart
from pipeloom.web.views.inputs import WindowOptions


class _RunOptions(WindowOptions):
    rehearsal: bool = False


def run_view(predicted: Timeline, measured: Timeline, options: Mapping[str, Any]) -> Json:
    asked = _RunOptions.parse(options)
    if asked.rehearsal:  # Earlier releases recorded the memory of its sleeping processes.
        measured = replace(measured, memory=[[] for _ in measured.jobs])
    sides = {"Measured": measured, "Predicted": predicted}
    return {"charts": [_chart(title, it, it.bubble, asked.window) for title, it in sides.items()]}


def trace_view(analysis: Analysis, options: Mapping[str, Any]) -> Json:
    """The measured bubble is the summary's, which is over all steps and replicas."""
    found, window = analysis.to_dict(), WindowOptions.parse(options).window
    return {
        **{key: found[key] for key in ("summary", "notes", "scenario")},
        "charts": [
            _chart("Measured", analysis.measured, analysis.bubble, window),
            _chart("Replayed", analysis.replayed, analysis.replayed.bubble, window),
        ],
    }


def _chart(title: str, timeline: Timeline, bubble: float, window: Window) -> Json:
    caption = f"{duration(timeline.step_ms)} a step · bubble {percent(bubble)}"
    return timeline_chart(timeline, window) | {"title": title, "caption": caption}
