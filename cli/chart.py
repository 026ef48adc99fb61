"""A timeline in the terminal: a row per rank, and a character per slice of time."""

from bisect import bisect_right
from collections.abc import Sequence
from statistics import median

from rich.text import Text

from pipeloom.simulator.base.wording import duration
from pipeloom.simulator.engine.timeline import ClosingSpan, JobSpan, Timeline

# Okabe and Ito's colour-blind-safe palette, with a second shade for every other micro-batch.
_COLOURS = {
    "F": ("#56b4e9", "#9ad2f2"),
    "B": ("#e69f00", "#f0c566"),
    "I": ("#e69f00", "#f0c566"),
    "W": ("#33b18f", "#80ceb9"),
}
_MAX_ROWS = 8
_LABEL_WIDTH = 10
_COLUMNS_TO_NUMBER = 2  # Where jobs are narrower, the few numbers that fit are clutter.
LEGEND = (
    "F forward  B backward  I input gradient  W weight gradient  O optimizer, reductions  · idle"
)


def timeline_chart(timeline: Timeline, width: int, axis_ms: float | None = None) -> Text:
    """Draw to `width` characters. Charts that share `axis_ms` share their scale."""
    columns = max(20, width - _LABEL_WIDTH)
    column_ms = (axis_ms or timeline.step_ms) / columns
    ranks = len(timeline.jobs)
    shown = sorted({round(row * (ranks - 1) / (_MAX_ROWS - 1)) for row in range(_MAX_ROWS)})
    drawn = round(timeline.step_ms / column_ms) if column_ms else 0
    typical_ms = median(span.end_ms - span.start_ms for span in timeline.jobs[0])
    numbered = typical_ms >= _COLUMNS_TO_NUMBER * column_ms
    times_ms = [(column + 0.5) * column_ms for column in range(drawn)]
    chart = Text(no_wrap=True)
    for rank in shown:
        chart.append(f"rank {rank}".ljust(_LABEL_WIDTH - 1) + " ", "dim")
        spans: list[JobSpan | ClosingSpan] = [*timeline.jobs[rank], *timeline.closing[rank]]
        chart.append(_row(spans, times_ms, numbered))
        chart.append("\n")
    end = duration(timeline.step_ms)
    chart.append(" " * _LABEL_WIDTH + "0" + end.rjust(max(drawn - 1, len(end) + 1)), "dim")
    return chart


def _row(spans: Sequence[JobSpan | ClosingSpan], times_ms: list[float], numbered: bool) -> Text:
    starts = [span.start_ms for span in spans]
    row, previous, label = Text(), None, ""
    for time_ms in times_ms:
        index = bisect_right(starts, time_ms) - 1
        span = spans[index] if index >= 0 and time_ms < spans[index].end_ms else None
        if span is None:
            row.append("·", "dim")
        elif isinstance(span, ClosingSpan):
            row.append("O", "black on #cc79a7")
        else:
            _, kind, micro_batch = span.job
            if span is not previous:
                room = sum(time_ms <= later < span.end_ms for later in times_ms)
                label = f"{kind}{micro_batch}".ljust(room, "-")
                label = label if numbered and len(label) == room else kind * room
            row.append(label[0], f"black on {_COLOURS[kind][micro_batch % 2]}")
            label = label[1:]
        previous = span
    return row
