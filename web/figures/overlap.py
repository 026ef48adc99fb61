"""The ops of one backward/forward pair, on the compute stream and the communication stream."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeloom.web.figures.lanes import Bar, Lane, lanes_chart
from pipeloom.web.figures.style import Json

_LANE_PX = 20
_ROW_PX = 23
_STREAMS = {"compute": "compute", "communication": "comm."}


def overlap_chart(ops: Sequence[Mapping[str, Any]], traffic: str = "tensor_parallel") -> Json:
    """Draw the `ops` of an overlap report. `traffic` is the style of its collectives."""
    lanes = [
        Lane(
            f"{stream} stream",
            index * _ROW_PX,
            _LANE_PX,
            sorted(_bar(op, traffic) for op in ops if op["stream"] == stream),
        )
        for index, stream in enumerate(_STREAMS)
    ]
    ticks = {lane.top_px + _LANE_PX / 2: name for lane, name in zip(lanes, _STREAMS.values())}
    extent_ms = max(op["end_us"] for op in ops) / 1000
    chart = lanes_chart(lanes, len(lanes) * _ROW_PX, ticks)
    return chart | {"extent_ms": extent_ms, "window": (0, extent_ms), "detailed": True}


def _bar(op: Mapping[str, Any], traffic: str) -> Bar:
    name, half = op["name"], op["half"]
    style, pale = "weight_grad" if name.endswith("_weight_grad") else half, False
    label = name.removesuffix("_grad").removesuffix("_weight")  # The colour shows the pass.
    if op["stream"] == "communication":
        style, pale = traffic, half == "forward"
        label = "".join(word[0] for word in name.split("_")).upper()  # Collectives are narrow.
        if name == "all_to_all":
            label = "A2A"
    times_ms = op["start_us"] / 1000, op["end_us"] / 1000
    return Bar(*times_ms, style, label, f"{name}, in the {half}", pale=pale)
