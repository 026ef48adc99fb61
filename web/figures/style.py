"""The label and colour of each kind of bar, and the layout that all figures share."""

from html import escape
from typing import Any, NamedTuple

from pipeloom.simulator.engine.explain import CAUSES

Json = dict[str, Any]


class Style(NamedTuple):
    name: str
    colour: str  # A variable in theme.css.
    meaning: str = ""
    hatch: str = ""  # A Plotly pattern, so that causes of idle time differ in more than colour.


# In the order of legends and of the breakdown bar.
STYLES = {
    "forward": Style("Forward", "forward"),
    "backward": Style("Backward", "backward"),
    "input_grad": Style("Input gradient", "input-grad"),
    "weight_grad": Style("Weight gradient", "weight-grad"),
    "pair": Style("Backward + forward", "pair", "the next forward runs under its collectives"),
    "recompute": Style("Recompute", "input-grad"),
    "tensor_parallel": Style("Tensor-parallel", "tensor-parallel", "collectives"),
    "expert_parallel": Style("Expert-parallel", "expert-parallel", "all-to-alls"),
    "context_parallel": Style("Context-parallel", "context-parallel", "exchanges in attention"),
    "fsdp": Style("FSDP", "communication", "waiting for weights or gradients", "."),
    "communication": Style("Communication", "communication"),
    "optimizer": Style("Optimizer", "optimizer"),
    "idle_warm_up": Style("Warm-up", "idle", CAUSES["warm_up"]),
    "idle_waiting": Style("Waiting", "waiting", CAUSES["waiting"], "/"),
    "idle_transfer": Style("In transit", "communication", CAUSES["transfer"], "x"),
    "idle_sending": Style("Sending", "communication", CAUSES["sending"], "\\"),
    "idle_overhead": Style("Overhead", "muted", CAUSES["overhead"], "."),
    "idle_drain": Style("Drain", "drain", CAUSES["drain"]),
}


def colour(name: str) -> str:
    return f"var(--{name})"


def legend(used: set[str]) -> dict[str, Json]:
    """Describe the styles that a picture uses, for the page to draw its key and its tooltips."""
    return {
        key: {**style._asdict(), "order": order}
        for order, (key, style) in enumerate(STYLES.items())
        if key in used
    }


def literal(text: str) -> str:
    """Return text that Plotly shows as it is. Plotly reads its labels as a subset of HTML."""
    return escape(text, quote=False)


def axis(title: str = "", **settings: Any) -> Json:
    return {
        "title": {"text": title, "font": {"size": 11}, "standoff": 8},
        "gridcolor": colour("grid"),
        "linecolor": colour("line"),
        "zeroline": False,
        "tickfont": {"size": 10, "color": colour("muted")},
        **settings,
    }


def figure(traces: list[Json], **layout: Any) -> Json:
    common = {
        "paper_bgcolor": colour("surface"),
        "plot_bgcolor": colour("surface"),
        "font": {"family": "inherit", "size": 11, "color": colour("muted")},
        "hoverlabel": {
            "bgcolor": colour("raised"),
            "bordercolor": colour("line"),
            "font": {"size": 12, "color": colour("ink")},
            "align": "left",
        },
        "hovermode": "closest",
        "showlegend": False,
    }
    return {"data": traces, "layout": common | layout}
