"""A search's plans by step time and memory, with the frontier that no plan beats on both."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeloom.simulator.base.wording import duration, memory
from pipeloom.web.figures.style import Json, axis, colour, figure, literal

_LABEL_WIDTH, _LABEL_HEIGHT = 0.035, 0.08  # As shares of the axes.


class Point(NamedTuple):
    row: int  # In the table beside the figure. A click reports it.
    mark: str  # Its number or letter there.
    label: str
    step_ms: float
    peak_gib: float


def frontier_figure(frontier: Sequence[Point], others: Sequence[Point], usable_gib: float) -> Json:
    marked = _apart([*frontier, *others], usable_gib)

    def trace(points: Sequence[Point], **look: object) -> Json:
        return {
            "x": [point.peak_gib for point in points],
            "y": [point.step_ms for point in points],
            "customdata": [point.row for point in points],
            "text": [point.mark if point in marked else "" for point in points],
            "hovertext": [
                f"<b>{mark}: {literal(label)}</b><br>{duration(step_ms)}, {memory(peak_gib)}"
                for _, mark, label, step_ms, peak_gib in points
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
                textposition="top right",
                marker={"size": 10, "color": accent},
                line={"shape": "vh", "color": accent, "width": 1.5},
            ),
        ],
        height=280,
        margin={"l": 72, "r": 20, "t": 20, "b": 44},
        xaxis=axis("Peak memory of the fullest rank", ticksuffix=" GiB"),
        yaxis=axis("Step time", ticksuffix=" ms", tickformat=",~r"),
        shapes=[{"type": "line", "line": dashed, **limit}],
        annotations=[{"text": f"{memory(usable_gib)} usable ", "showarrow": False, **beside_limit}],
    )


def _apart(points: Sequence[Point], usable_gib: float) -> list[Point]:
    """Return the points that have room for a mark, the earlier first. Hovering names the others."""
    gibs, times = [usable_gib, *(p.peak_gib for p in points)], [p.step_ms for p in points]
    width = _LABEL_WIDTH * (max(gibs) - min(gibs))
    height = _LABEL_HEIGHT * (max(times) - min(times))
    kept: list[Point] = []
    for point in points:
        if all(
            abs(point.peak_gib - other.peak_gib) > width
            or abs(point.step_ms - other.step_ms) > height
            for other in kept
        ):
            kept.append(point)
    return kept
