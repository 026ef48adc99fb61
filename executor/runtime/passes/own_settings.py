"""Which of a plan's settings apply to a user's own stage, and how much of it is recomputed."""

from torch import nn

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.wording import setting
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.spec.recompute import recomputed_layers
from pipeloom.simulator.spec.setup import Setup


def refuse_built_in_settings(setup: Setup) -> None:
    for key, is_refused, instead in (
        ("recompute", setup.recompute not in ("full", "none"), "full or none"),
        ("tp_overlap", setup.tp_overlap in ("paddle", "best"), "weight_grad or none"),
        ("cp", setup.cp > 1, "tp or pp to spread a sequence's work"),
        ("ep", setup.ep > 1, "zero to spread the experts' weights"),
        ("expert_tp", setup.expert_tp not in (None, setup.tp), "tp"),
    ):
        if is_refused:
            raise InputError(
                f"{setting(key, getattr(setup, key))} needs the built-in model. With your own "
                f"stages, use {instead}.",
                key,
            )


def recomputed_part(plan: Plan, index: int) -> int | None:
    """Return how many of a stage's first layers are recomputed, or None for all of the stage."""
    setup, stage = plan.setup, plan.stages[index]
    if setup.recompute != "full":
        return 0
    counts = setup.recompute_layers
    if counts is None:
        return None
    count = recomputed_layers(counts, stage)
    return None if count and count == len(stage.layers) else count


def recompute_problem(plan: Plan, index: int, module: nn.Module) -> str | None:
    count = recomputed_part(plan, index)
    if not count or hasattr(module, "recomputes") or hasattr(module, "recompute_first"):
        return None
    return (
        f"recompute_layers asks for {count} of the {len(plan.stages[index].layers)} layers of "
        f"stage {index}, but only the stage knows its layers. Give it a method "
        "recompute_first(count), or recompute all of its layers or none."
    )
