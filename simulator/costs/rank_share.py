"""A pipeline rank's share of the model, on which its memory and the end of its step depend."""

from collections import Counter
from typing import NamedTuple

from pipeloom.simulator.costs.blocks import BlockCost
from pipeloom.simulator.costs.topology import Group
from pipeloom.simulator.spec.models.layers import LayerSpec
from pipeloom.simulator.spec.models.modules import Sharding


class RankShare(NamedTuple):
    blocks: list[tuple[BlockCost, int]]  # Runs of equal blocks, in the forward's order.
    layer_specs: list[LayerSpec]  # The distinct ones.
    parameters: Counter[Sharding]  # On one tensor-parallel peer. A tied embedding counts once.
    tied_parameters: int  # Those of which the rank at the model's other end has a copy.
    sides: int  # On how many sides messages come and go.
    replicas: Group
