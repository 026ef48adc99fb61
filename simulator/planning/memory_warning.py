"""What a plan that is tight or does not fit says of itself, wherever it is saved or exported."""

from collections.abc import Sequence

from pipeloom.simulator.base.wording import memory, percent
from pipeloom.simulator.costs.fit import memory_limits
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.typical_error import memory_error


def memory_warnings(setup: Setup, peaks_gib: Sequence[float]) -> list[str]:
    """Return one warning, or none for a safe plan. It holds no text of the user's."""
    limits, peak_gib = memory_limits(setup), max(peaks_gib)
    needs = (
        f"rank {peaks_gib.index(peak_gib)} needs {memory(peak_gib)} of the "
        f"{memory(limits.usable_gib)} usable"
    )
    return {
        "safe": [],
        "tight": [
            f"This plan is tight: {needs}, and that figure may be {percent(memory_error(setup))} "
            "off, so the run may run out of memory."
        ],
        "no": [f"This plan does not fit in memory: {needs}."],
    }[limits.fit(peak_gib)]


def draft_warnings(draft: Draft) -> list[str]:
    return memory_warnings(draft.setup, peak_memory_gib(draft))
