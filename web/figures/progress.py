"""A run's curves. They are sent empty, and the page fills them in as the steps arrive."""

from pipeloom.web.figures.style import Json, axis, colour, figure


def progress_figures() -> dict[str, Json]:
    """Return a figure for each metric that is drawn. A trace's `meta` is the key that it shows."""
    validation = _trace("val_loss", "validation loss %{y:.4f}", "backward")
    validation["marker"] = {"size": 8, "symbol": "diamond"}
    return {
        "loss": _figure("Loss", [_trace("loss", "loss %{y:.4f}"), validation]),
        "step_ms": _figure(
            "Step time, ms", [_trace("step_ms", "%{y:,.4r} ms")], rangemode="tozero"
        ),
    }


def _trace(key: str, value: str, paint: str = "accent") -> Json:
    return {
        "meta": key,
        "name": {"loss": "training", "val_loss": "validation"}.get(key, key),
        "mode": "lines+markers",
        "line": {"color": colour(paint), "width": 1.5},
        "marker": {"size": 4, "maxdisplayed": 100},
        "hovertemplate": f"step %{{x}}: {value}<extra></extra>",
    }


def _figure(title: str, traces: list[Json], **y_axis: str) -> Json:
    return figure(
        traces,
        height=150,
        margin={"l": 56, "r": 8, "t": 6, "b": 20},
        legend={"x": 1, "xanchor": "right", "y": 1, "orientation": "h"},
        xaxis=axis(tickprefix="step ", showtickprefix="first", fixedrange=True),
        yaxis=axis(title, fixedrange=True, **y_axis),
    )
