"""A search's plans by step time and memory, with the frontier that no plan beats on both."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeloom.simulator.base.wording import duration, memory
from pipeloom.web.figures.style import Json, axis, colour, figure, literal


class Point(NamedTuple):
    row: int  # In the table beside the figure. A click reports it.
    label: str
    step_ms: float
    peak_gib: float


def frontier_figure(frontier: Sequence[Point], others: Sequence[Point], usable_gib: float) -> Json:
    def trace(points: Sequence[Point], **look: object) -> Json:
        return {
            "x": [point.peak_gib for point in points],
            "y": [point.step_ms for point in points],
            "customdata": [point.row for point in points],
            "text": [str(point.row + 1) for point in points],
            "hovertext": [
                f"<b>{literal(label)}</b><br>{duration(step_ms)}, {memory(peak_gib)}"
                for _, label, step_ms, peak_gib in points
            ],
            "hoverinfo": "text",
            "cliponaxis": False,
            **look,
        }

    accent, muted = colour("accent"), colour("muted")
    dashed = {"color": colour("bad"), "width": 1, "dash": "3px,3px"}
    limit = {"x0": usable_gib, "x1": usable_gib, "yref": "paper", "y0": 0, "y1": 1}
    beside_limit = {"x": usable_gib, "yref": "paper", "y": 1, "xanchor": "right", "yanchor": "top"}
    return figure(
        [
            trace(
                others,
                mode="markers+text",
                textposition="top right",
                marker={"size": 8, "color": muted, "opacity": 0.55},
            ),
            trace(
                frontier,
                mode="lines+markers+text",
                textposition="bottom left",
                marker={"size": 10, "color": accent},
                line={"shape": "vh", "color": accent, "width": 1.5},
            ),
        ],
        height=280,
        margin={"l": 72, "r": 20, "t": 10, "b": 44},
        xaxis=axis("Peak memory of the fullest rank", ticksuffix=" GiB"),
        yaxis=axis("Step time", ticksuffix=" ms", tickformat=",~r"),
        shapes=[{"type": "line", "line": dashed, **limit}],
        annotations=[{"text": f"{memory(usable_gib)} usable ", "showarrow": False, **beside_limit}],
    )
