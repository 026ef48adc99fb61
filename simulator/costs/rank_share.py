"""A pipeline rank's share of the model, on which its memory and the end of its step depend."""

from collections import Counter
from typing import NamedTuple

from pipeloom.simulator.costs.blocks import BlockCost
from pipeloom.simulator.costs.replicas import Replicas
from pipeloom.simulator.spec.models.layers import LayerSpec
from pipeloom.simulator.spec.models.modules import Sharding

Runs = list[tuple[BlockCost, int]]  # Runs of equal blocks, in the forward's order.


class RankShare(NamedTuple):
    blocks: Runs
    looped_stages: list[Runs]  # The same by stage, if the rank has several in a looping placement.
    layer_specs: list[LayerSpec]  # The distinct ones.
    parameters: Counter[Sharding]  # On one GPU, before ZeRO. A tied embedding counts once.
    tied_parameters: int  # Those of which the rank at the model's other end has a copy.
    sides: int  # On how many sides messages come and go.
    replicas: Replicas
