"""Each schedule's gain over a baseline as one setting changes, and the best one at each value."""

from collections.abc import Mapping, Sequence
from itertools import cycle, groupby
from typing import NamedTuple

from pipeloom.simulator.base.wording import duration
from pipeloom.web.figures.style import Json, axis, colour, figure, literal

# Colour and marker change together, so either tells the winners apart.
_LOOKS = (
    ("accent", "circle"),
    ("backward", "square"),
    ("weight-grad", "diamond"),
    ("optimizer", "triangle-up"),
    ("forward", "cross"),
)


class Outcome(NamedTuple):
    step_ms: float
    gain: float  # The share of the baseline's step time that is saved.
    fits: bool


def sweep_figure(
    title: str,
    values: Sequence[float],
    outcomes: Mapping[str, Mapping[int, Outcome]],
    winners: Sequence[str | None],
    baseline: str,
) -> Json:
    """`outcomes` are by schedule and then by index in `values`, which are evenly spaced."""
    looks = dict(zip(dict.fromkeys(filter(None, winners)), cycle(_LOOKS)))
    losers_first = sorted(outcomes, key=lambda name: name in looks)
    bands, names = [], []
    for name, run in groupby(range(len(values)), key=winners.__getitem__):
        first, *_, last = [*run] * 2
        paint = colour(looks[name][0] if name else "muted")
        above = {"yref": "paper", "y0": 1.02, "y1": 1.035, "x0": first - 0.48, "x1": last + 0.48}
        bands.append({"type": "rect", "fillcolor": paint, "line": {"width": 0}, **above})
        place = {"x": (first + last) / 2, "yref": "paper", "y": 1.035, "yanchor": "bottom"}
        text = {"text": literal(name or "none fits"), "font": {"color": colour("ink")}}
        names.append({"showarrow": False, **text, **place})
    return figure(
        [_trace(name, outcomes[name], looks.get(name)) for name in losers_first],
        height=380,
        margin={"l": 64, "r": 20, "t": 36, "b": 44},
        xaxis=axis(
            title,
            range=[-0.5, len(values) - 0.5],
            tickvals=list(range(len(values))),
            ticktext=[f"{value:g}" for value in values],
        ),
        yaxis=axis(f"Time saved over {literal(baseline)}", tickformat=".0%", ticksuffix=" "),
        shapes=bands,
        annotations=names,
    )


def _trace(name: str, outcomes: Mapping[int, Outcome], look: tuple[str, str] | None) -> Json:
    paint, symbol = look or ("memory-faint", "circle")
    return {
        "name": literal(name),
        "mode": "lines+markers",
        "x": list(outcomes),
        "y": [outcome.gain for outcome in outcomes.values()],
        "line": {"color": colour(paint), "width": 2 if look else 1},
        "marker": {
            "size": 8 if look else 5,
            "symbol": [symbol if one.fits else f"{symbol}-open" for one in outcomes.values()],
        },
        "hovertext": [
            f"<b>{literal(name)}</b><br>{duration(step_ms)}{'' if fits else ', does not fit'}"
            for step_ms, _, fits in outcomes.values()
        ],
        "hoverinfo": "text",
    }
