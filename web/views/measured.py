"""Views of steps that really ran: a run against its prediction, and a trace against its replay."""

from collections.abc import Mapping
from typing import Any

from pipeloom.simulator.analysis import Analysis
from pipeloom.simulator.base.wording import duration, percent
from pipeloom.simulator.engine.timeline import Timeline
from pipeloom.web.figures.style import Json
from pipeloom.web.figures.timeline import timeline_chart
from pipeloom.web.views.inputs import WindowOptions


def run_view(predicted: Timeline, measured: Timeline, options: Mapping[str, Any]) -> Json:
    return {"charts": _charts({"Measured": measured, "Predicted": predicted}, options)}


def trace_view(analysis: Analysis, options: Mapping[str, Any]) -> Json:
    found = analysis.to_dict()
    return {
        "summary": found["summary"],
        "scenario": found["scenario"],
        "charts": _charts({"Measured": analysis.measured, "Replayed": analysis.replayed}, options),
    }


def _charts(timelines: Mapping[str, Timeline], options: Mapping[str, Any]) -> list[Json]:
    window = WindowOptions.parse(options).window
    return [
        timeline_chart(timeline, window)
        | {
            "title": title,
            "caption": f"{duration(timeline.step_ms)} from the first job · "
            f"bubble {percent(timeline.bubble)}",
        }
        for title, timeline in timelines.items()
    ]
