"""Which layers of a stage are recomputed."""

from pipeloom.simulator.schedules.stages import Stage

LayerCounts = int | tuple[int, ...]


def recomputed_layers(counts: LayerCounts | None, stage: Stage) -> int:
    """Return to how many of the stage's layers `recompute` applies. They are its first ones."""
    if counts is None:
        return len(stage.layers)
    return min(len(stage.layers), counts[stage.number] if isinstance(counts, tuple) else counts)
