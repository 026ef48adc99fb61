"""One figure of the best plans, such as their days, against the number of GPUs."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeloom.simulator.base.wording import amount
from pipeloom.simulator.costs.fit import Fit
from pipeloom.web.figures.style import Json, axis, colour, figure, literal

_SYMBOLS = {"safe": "circle", "tight": "diamond", "no": "circle-open"}
_FIT_WORDS = {"safe": "", "tight": ", tight", "no": ", does not fit"}


class Point(NamedTuple):
    gpus: int
    value: float
    fit: Fit
    label: str


def sizes_figure(title: str, points: Sequence[Point], deadline: float | None = None) -> Json:
    """A click reports the point's index. The line joins only the plans that fit."""
    counts, fitting = [point.gpus for point in points], [p for p in points if p.fit != "no"]
    line = {
        "mode": "lines",
        "x": [point.gpus for point in fitting],
        "y": [point.value for point in fitting],
        "line": {"color": colour("accent"), "width": 1.5},
        "hoverinfo": "skip",
    }
    markers = {
        "mode": "markers",
        "x": counts,
        "y": [point.value for point in points],
        "marker": {"size": 11, "color": colour("accent")}
        | {"symbol": [_SYMBOLS[point.fit] for point in points]},
        "hovertext": [
            f"<b>{title}: {amount(value)}</b>{_FIT_WORDS[fit]}<br>{literal(label)}"
            for _, value, fit, label in points
        ],
        "hoverinfo": "text",
        "cliponaxis": False,
    }
    top = 1.1 * max([deadline or 0.0, *(point.value for point in points)])
    ticks = {"tickvals": counts, "ticktext": [f"{count:,}" for count in counts]}
    return figure(
        [line, markers],
        height=260,
        margin={"l": 60, "r": 16, "t": 10, "b": 44},
        xaxis=axis("GPUs", type="log", fixedrange=True, **ticks),
        yaxis=axis(title, range=[0, top], fixedrange=True, ticksuffix=" "),
        **({} if deadline is None else _deadline(deadline)),
    )


def _deadline(days: float) -> Json:
    dashed = {"color": colour("bad"), "width": 1, "dash": "3px,3px"}
    across = {"xref": "paper", "x0": 0, "x1": 1, "y0": days, "y1": days}
    above = {"xref": "paper", "x": 1, "y": days, "xanchor": "right", "yanchor": "bottom"}
    return {
        "shapes": [{"type": "line", "line": dashed, **across}],
        "annotations": [{"text": "deadline", "showarrow": False, **above}],
    }
