"""A setup's layout and a result's headline figures, in the words of the terminal and the page."""

from pipeloom.simulator.base.wording import amount, percent
from pipeloom.simulator.results.result import Result
from pipeloom.simulator.spec.setup import Setup

BUDGET_TITLES = {"days": "Days", "gpu_hours": "GPU hours", "cost": "Cost"}


def expert_axes(setup: Setup) -> list[str]:
    """Return such as "ep 8". These axes add no GPUs, so they stand apart from the mesh's."""
    return [f"{key} {getattr(setup, key)}" for key in setup.changed(("ep", "expert_tp"))]


def switch_words(setup: Setup) -> dict[str, str]:
    """Return a few words on each of these keys, for a table's cell."""
    parts = setup.recompute if isinstance(setup.recompute, str) else "+".join(setup.recompute)
    return {
        "recompute": f"{parts if setup.recompute_layers is None else 'partial'} recompute",
        "zero": "ZeRO" if setup.zero == 1 else f"ZeRO {setup.zero}",
        "fp8": "FP8",
        "ep_overlap": "ep overlap",
    }


def budget_figures(result: Result) -> dict[str, str]:
    """Return those of `BUDGET_TITLES` that the result has."""
    figures = {key: getattr(result, key) for key in BUDGET_TITLES}
    return {key: amount(value) for key, value in figures.items() if value is not None}


def outlook(result: Result) -> list[str]:
    """Return sentences on the error to expect, and on the whole training."""
    sentences = []
    if result.typical_error:
        sentences.append(f"Expect an error of about {percent(result.typical_error)} in the time.")
    if figures := budget_figures(result):
        cost = f", at a cost of {figures['cost']}" if "cost" in figures else ""
        sentences.append(
            f"{result.setup.tokens:,} tokens take {figures['days']} days and "
            f"{figures['gpu_hours']} GPU hours{cost}."
        )
    return sentences


def part_label(name: str) -> str:
    """Return a key of `breakdown_ms` or `resident_gib` in words."""
    return name.replace("idle_", "idle: ").replace("_", " ")
