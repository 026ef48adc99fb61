"""A Gantt chart: bars in lanes along a time axis. Timelines of jobs and of ops both use it.

The figure holds only the axes, and is transparent. The page paints the bars beneath it from the
lanes, and adds what depends on the zoom: labels, seams and hover.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipeloom.simulator.base.wording import duration
from pipeloom.web.figures.style import Json, axis, colour, figure, legend

# Fixed, so that stacked figures line up and the page can turn pixels into times.
MARGIN = {"l": 64, "r": 14, "t": 0, "b": 22, "pad": 2, "autoexpand": False}
_CLEAR = "rgba(0, 0, 0, 0)"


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
    x_axis = axis(ticksuffix=" ms", exponentformat="none", separatethousands=True, showgrid=False)
    y_axis = axis(range=[height_px, 0], fixedrange=True, showgrid=False)
    return {
        "figure": figure(
            [{"name": "axes", "x": [], "y": []}],  # Plotly draws only axes that a trace uses.
            paper_bgcolor=_CLEAR,
            plot_bgcolor=_CLEAR,
            height=height_px + MARGIN["b"],
            margin=MARGIN,
            xaxis=x_axis | {"ticks": "outside", "ticklen": 3, "tickcolor": colour("muted")},
            yaxis=y_axis | {"tickvals": list(ticks), "ticktext": list(ticks.values())},
        ),
        "lanes": [lane._asdict() for lane in lanes],
        "legend": legend({bar.style for lane in lanes for bar in lane.bars}),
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
