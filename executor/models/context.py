"""What a step is given: the tensors of the step before, and what the whole pass shares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from pipeloom.executor.models.cache import Cache
from pipeloom.executor.models.experts.balance import Balance
from pipeloom.executor.models.experts.route import Route
from pipeloom.executor.models.seeds import Dropout
from pipeloom.executor.models.tiled.attention import TiledAttention
from pipeloom.executor.models.tiled.tiles import Samples
from pipeloom.executor.parallel.tensor.peers import InFlight, Peers
from pipeloom.simulator.spec.models.layers import Rotary

State = tuple[Tensor, ...]


@dataclass(slots=True)
class Context:
    """What all the steps of one micro-batch's pass share."""

    peers: Peers
    batch: int
    tokens: int  # That this context-parallel peer holds, not only those of its sequence shard.
    keys: int  # The tokens of all context-parallel peers, and the cached ones.
    positions: Tensor  # [batch or 1, tokens]
    rotations: Mapping[Rotary, tuple[Tensor, Tensor]]
    # Given a window: [batch or 1, 1, queries, keys], or None if every earlier key is.
    visible: Callable[[int | None], Tensor | None]
    samples: Samples | None  # If set, fused attention goes by tiles in place of that mask.
    cache: Cache | None
    dropout: Dropout | None
    compiles: bool
    await_weights: Callable[[nn.Module], None] | None  # See `TransformerStage`.
    balance: Balance | None = None
    unpadded: Tensor | None = None  # [batch, tokens], for `balance`. None without padding.
    routes: dict[int, Route] = field(default_factory=dict)  # By layer.
    in_flight: InFlight | None = None
    starts_block: Callable[[int, State], None] | None = None  # See `TransformerStage`.
    attention: TiledAttention | None = None  # Between the steps of a ring.

    def needs(self, *modules: nn.Module) -> None:
        """Call this before the first read of the modules' weights."""
        if self.await_weights is not None:
            for module in modules:
                self.await_weights(module)

    def wait(self) -> None:
        if self.in_flight is not None:
            self.in_flight.wait()
            self.in_flight = None
