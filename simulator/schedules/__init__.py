"""The named schedules. Each is a pure function from a shape to a rank's jobs."""

from pipeloom.simulator.errors import InputError, suggest
from pipeloom.simulator.limits import MAX_STAGES
from pipeloom.simulator.schedules.classic import eager_1f1b, f_then_b, one_f_one_b
from pipeloom.simulator.schedules.shape import Schedule

AUTO = "Auto"

SCHEDULES = {
    schedule.name: schedule
    for schedule in (
        Schedule("FThenB", f_then_b),
        Schedule("1F1B", one_f_one_b),
        Schedule("Eager1F1B", eager_1f1b),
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
