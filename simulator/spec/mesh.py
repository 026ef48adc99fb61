"""The axes along which GPUs are arranged, and the collectives over them."""

from typing import Literal

Axis = Literal["pp", "dp", "tp"]
CollectiveKind = Literal["all_reduce", "reduce_scatter", "all_gather"]
Purpose = Literal["gradients", "tied_embedding", "grad_norm", "parameters"]
