"""Each rank's memory over the step, in a strip beneath a timeline."""

from collections.abc import Sequence
from itertools import groupby

from pipeloom.simulator.base.wording import memory
from pipeloom.simulator.engine.timeline import MemorySample
from pipeloom.web.figures.style import Json, axis, colour

MEMORY_PX = 58
_GAP_PX = 6
# A capacity further above the peak than this would flatten the curves, so it is only named.
_CAPACITY_REACH = 4


def add_memory(
    figure: Json,
    curves: Sequence[Sequence[MemorySample]],
    start_ms: float,
    end_ms: float,
    narrowest_ms: float,
    capacity_gib: float | None,
) -> str:
    """Give the last `MEMORY_PX` of a figure of lanes to the curves, and return their caption."""
    layout = figure["layout"]
    height_px = layout["yaxis"]["range"][0]
    layout["yaxis"] |= {"range": [height_px - MEMORY_PX, 0], "domain": [MEMORY_PX / height_px, 1]}
    layout["xaxis"]["anchor"] = "y2"

    peaks = [max((sample.gib for sample in curve), default=0.0) for curve in curves]
    peak = max(peaks)
    fullest = peaks.index(peak)
    shown = {rank: _cut(curve, start_ms, end_ms, narrowest_ms) for rank, curve in enumerate(curves)}
    bold = _trace({fullest: shown.pop(fullest)}, "memory", width=1.5)
    figure["data"] += [_trace(shown, "memory-faint", width=1), bold]

    top = peak
    note = f"rank {fullest} peaks at {memory(peak)}"
    if capacity_gib is not None:
        note += f" of {memory(capacity_gib)} usable"
        if capacity_gib <= _CAPACITY_REACH * peak:
            top = max(peak, capacity_gib)
            dashed = {"color": colour("bad"), "width": 1, "dash": "3px,3px"}
            across = {"xref": "paper", "x0": 0, "x1": 1, "y0": capacity_gib, "y1": capacity_gib}
            layout["shapes"] = [{"type": "line", "yref": "y2", "line": dashed, **across}]
    layout["yaxis2"] = axis(
        domain=[0, (MEMORY_PX - _GAP_PX) / height_px],
        range=[0, 1.06 * top],
        tickvals=[0, top],
        ticktext=["0", memory(top)],
        fixedrange=True,
    )
    return note


def _cut(
    curve: Sequence[MemorySample], start_ms: float, end_ms: float, narrowest_ms: float
) -> list[MemorySample]:
    """Return the curve between two times, downsampled to the peak of each interval."""
    inside = [sample for sample in curve if start_ms < sample.time_ms <= end_ms]
    last = inside[-1:]
    if narrowest_ms:
        stretches = groupby(inside, key=lambda sample: sample.time_ms // narrowest_ms)
        inside = [max(samples, key=lambda sample: sample.gib) for _, samples in stretches] + last
    kept = [sample for sample in curve if sample.time_ms <= start_ms][-1:] + inside
    return kept + [MemorySample(end_ms, sample.gib) for sample in kept[-1:]]


def _trace(curves: dict[int, list[MemorySample]], paint: str, width: float) -> Json:
    x: list[float | None] = []
    y: list[float | None] = []
    ranks: list[int] = []
    for rank, curve in curves.items():  # A null breaks the line between two ranks.
        times_ms, sizes_gib = zip(*curve) if curve else ((), ())
        x += *times_ms, None
        y += *sizes_gib, None
        ranks += [rank] * (len(curve) + 1)
    return {
        "name": "memory",
        "mode": "lines",
        "yaxis": "y2",
        "x": x,
        "y": y,
        "customdata": ranks,
        "line": {"shape": "hv", "color": colour(paint), "width": width},
        "hovertemplate": "rank %{customdata}: %{y:.3r} GiB<extra></extra>",
    }
