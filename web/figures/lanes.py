"""A Gantt chart: bars in lanes along a time axis. Timelines of jobs and of ops both use it.

All bars of one style are a single filled outline, so a figure has a dozen traces however many bars
it shows. The page adds what depends on the zoom (labels, seams, hover) from the same lanes.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import floor, log10
from typing import NamedTuple

from pipeloom.simulator.base.wording import duration
from pipeloom.web.figures.style import STYLES, Json, axis, colour, figure, legend

# Fixed, so that stacked figures line up and the page can turn pixels into times.
MARGIN = {"l": 64, "r": 14, "t": 0, "b": 22, "pad": 2, "autoexpand": False}


class Bar(NamedTuple):
    start_ms: float
    end_ms: float
    style: str
    label: str = ""  # Written on the bar when it fits.
    detail: str = ""  # Shown on hover.
    micro_batches: tuple[int, ...] = ()  # A click follows the first.
    pale: bool = False  # Tells a rank's neighbouring stages apart.


class Lane(NamedTuple):
    name: str
    top_px: float
    height_px: float
    bars: Sequence[Bar]


def lanes_chart(lanes: Sequence[Lane], height_px: float, ticks: dict[float, str]) -> Json:
    """Return a figure whose y axis counts pixels from the top, with its lanes and their legend."""
    times = [bar.end_ms for lane in lanes for bar in lane.bars[-1:]]
    # Nine digits of the longest time are enough for any zoom, and halve the size of the JSON.
    scale = 10.0 ** (8 - floor(log10(max(times, default=0) or 1)))
    rows = [
        [(round(bar[0] * scale) / scale, round(bar[1] * scale) / scale, *bar[2:]) for bar in bars]
        for *_, bars in lanes
    ]
    outlines: defaultdict[tuple[str, bool], _Outline] = defaultdict(_Outline)
    for lane, bars in zip(lanes, rows):
        top, bottom = lane.top_px, lane.top_px + lane.height_px
        for start_ms, end_ms, style, _, _, _, pale in bars:
            outlines[style, pale].add(start_ms, end_ms, top, bottom)
    y_axis = axis(range=[height_px, 0], fixedrange=True, showgrid=False)
    return {
        "figure": figure(
            [outline.trace(*key) for key, outline in outlines.items()],
            height=height_px + MARGIN["b"],
            margin=MARGIN,
            xaxis=axis(ticksuffix=" ms", exponentformat="none", separatethousands=True),
            yaxis=y_axis | {"tickvals": list(ticks), "ticktext": list(ticks.values())},
        ),
        "lanes": [lane._replace(bars=bars)._asdict() for lane, bars in zip(lanes, rows)],  # type: ignore[arg-type]
        "legend": legend({style for style, _ in outlines}),
    }


def merged(bars: Sequence[Bar], narrowest_ms: float) -> Iterator[Bar]:
    """Replace each run of narrow bars with one bar per style, as long as that style's total."""
    run: list[Bar] = []
    for bar in bars:
        wide = bar.end_ms - bar.start_ms >= narrowest_ms
        if run and (wide or bar.end_ms - run[0].start_ms > narrowest_ms):
            yield from _totals(run)
            run = []
        if wide:
            yield bar
        else:
            run.append(bar)
    yield from _totals(run)


def _totals(run: Sequence[Bar]) -> Iterator[Bar]:
    if len(run) < 2:
        yield from run
        return
    total_ms: defaultdict[str, float] = defaultdict(float)
    for bar in run:
        total_ms[bar.style] += bar.end_ms - bar.start_ms
    clock = run[0].start_ms
    detail = f"Total over {duration(run[-1].end_ms - clock)}. Zoom in for single jobs."
    for style, ms in total_ms.items():
        yield Bar(clock, clock + ms, style, detail=detail)
        clock += ms


class _Outline:
    """A square wave along each lane's bottom edge. What joins its bars has no area."""

    def __init__(self) -> None:
        self._x: list[float] = []
        self._y: list[float] = []

    def add(self, start_ms: float, end_ms: float, top: float, bottom: float) -> None:
        if not self._y or self._y[-1] != bottom:
            self._x.append(0.0)
            self._y.append(bottom)
        self._x += start_ms, end_ms
        self._y += top, bottom

    def trace(self, style: str, pale: bool) -> Json:
        name, paint, _, hatch = STYLES[style]
        trace = {
            "type": "scatter",
            "name": name,
            "mode": "none",
            "x": [*self._x, 0.0],
            "y": [*self._y, self._y[-1]],
            "line": {"shape": "hv"},
            "fill": "toself",
            "fillcolor": colour(f"{paint}-pale" if pale else paint),
            "hoverinfo": "skip",
        }
        if hatch:
            colours = {"fgcolor": colour(paint), "bgcolor": colour("idle"), "fgopacity": 1}
            trace["fillpattern"] = {"shape": hatch, "size": 5, "solidity": 0.2, **colours}
        return trace
