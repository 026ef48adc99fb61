"""The named schedules. Each is a pure function from a shape to a rank's jobs."""

from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.base.limits import MAX_STAGES
from pipeloom.simulator.schedules.classic import eager_1f1b, f_then_b, one_f_one_b
from pipeloom.simulator.schedules.looping import (
    interleaved_1f1b,
    interleaved_zero_bubble,
    looped_bfs,
)
from pipeloom.simulator.schedules.shape import Schedule, v_shaped
from pipeloom.simulator.schedules.v_shapes import dual_pipe_v, v_half, zb_v
from pipeloom.simulator.schedules.zero_bubble import zb_h1, zb_h2

AUTO = "Auto"
AUTO_DESCRIPTION = "The fastest order found for these costs under this memory cap."

_TWO = range(2, 3)
_TWO_OR_MORE = range(2, MAX_STAGES + 1)

SCHEDULES = {
    schedule.name: schedule
    for schedule in (
        Schedule("FThenB", f_then_b, "Every forward, then every backward (GPipe)."),
        Schedule("1F1B", one_f_one_b, "One forward, one backward: holds at most pp micro-batches."),
        Schedule("Eager1F1B", eager_1f1b, "1F1B with a deeper warm-up that hides transfers."),
        Schedule(
            "Interleaved1F1B",
            interleaved_1f1b,
            "1F1B over several stages per rank: a smaller bubble for more transfers.",
            _TWO_OR_MORE,
        ),
        Schedule(
            "LoopedBFS",
            looped_bfs,
            "FThenB over several stages per rank: holds every micro-batch.",
            _TWO_OR_MORE,
        ),
        Schedule("ZBH1", zb_h1, "Split backwards: a third of 1F1B's bubble at the same memory."),
        Schedule("ZBH2", zb_h2, "Split backwards at twice 1F1B's memory: no rank idles mid-step."),
        Schedule(
            "InterleavedZeroBubble",
            interleaved_zero_bubble,
            "Split backwards over several stages per rank, at 1F1B's memory.",
            _TWO_OR_MORE,
        ),
        Schedule("ZBV", zb_v, "Stages in a V: almost no bubble at 1F1B's memory.", _TWO, v_shaped),
        Schedule("VHalf", v_half, "Stages in a V at about half of 1F1B's memory.", _TWO, v_shaped),
        Schedule(
            "DualPipeV",
            dual_pipe_v,
            "Stages in a V, with each forward beside a whole backward that it can overlap.",
            _TWO,
            v_shaped,
        ),
    )
}
_ALIASES = {"GPipe": "FThenB"}


def canonical_name(name: str) -> str:
    """Return the registered spelling of a schedule's name, or of Auto."""
    names = {known: known for known in (*SCHEDULES, AUTO)} | _ALIASES
    for known, canonical in names.items():
        if known.lower() == name.strip().lower().replace("-", "").replace("_", ""):
            return canonical
    raise InputError(f"schedule: unknown name '{name[:80]}'. {suggest(name, names)}", "schedule")


def stages_per_rank(schedule: str) -> range:
    """Return the `virtual_stages` that a schedule takes. Auto and schedule files take any."""
    return SCHEDULES[schedule].virtual_stages if schedule in SCHEDULES else range(1, MAX_STAGES + 1)
