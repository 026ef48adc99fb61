"""A stage is a run of layers on one rank."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple


class _StageFields(NamedTuple):
    rank: int
    layers: range  # Empty without a model, or where the stage is only the embedding or the head.
    has_embedding: bool
    has_head: bool


class Stage(_StageFields):
    # Its place among the stages. It is no field, since `Plan.stages` are public as 4-tuples.
    number = 0


def make_stages(placement: Sequence[int], layer_split: Sequence[int]) -> tuple[Stage, ...]:
    """Put `layer_split[i]` layers on rank `placement[i]`."""
    starts = list(accumulate(layer_split, initial=0))
    last = len(placement) - 1
    stages = tuple(
        Stage(rank, range(starts[index], starts[index + 1]), index == 0, index == last)
        for index, rank in enumerate(placement)
    )
    for number, stage in enumerate(stages):
        stage.number = number
    return stages
