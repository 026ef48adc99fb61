"""A run's curves. They are sent empty, and the page fills them in as the steps arrive."""

from pipeloom.web.figures.style import Json, axis, colour, figure


def progress_figures() -> dict[str, Json]:
    """Return a figure for each key of a run's metrics that is drawn."""
    return {
        "loss": _curve("Loss", "%{y:.4f}"),
        "step_ms": _curve("Step time, ms", "%{y:,.4r} ms", rangemode="tozero"),
    }


def _curve(title: str, value: str, **y_axis: str) -> Json:
    trace = {
        "mode": "lines+markers",
        "line": {"color": colour("accent"), "width": 1.5},
        "marker": {"size": 4, "maxdisplayed": 100},
        "hovertemplate": f"step %{{x}}: {value}<extra></extra>",
    }
    return figure(
        [trace],
        height=150,
        margin={"l": 56, "r": 8, "t": 6, "b": 20},
        xaxis=axis(tickprefix="step ", showtickprefix="first", fixedrange=True),
        yaxis=axis(title, fixedrange=True, **y_axis),
    )
