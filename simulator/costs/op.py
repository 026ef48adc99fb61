"""An op is the smallest thing that has a cost: a kernel, a few fused ones, or a collective."""

from typing import Literal, NamedTuple

from pipeloom.simulator.spec.mesh import Axes, CollectiveKind

Shape = tuple[int, ...]
Stream = Literal["compute", "communication"]


class Routing(NamedTuple):
    experts: int
    experts_per_token: int


class Exchange(NamedTuple):
    """A collective over axes of the mesh. `bytes` is the whole, unsharded tensor's size."""

    kind: CollectiveKind | Literal["send_recv"]  # In that step of a ring, each GPU sends `bytes`.
    axes: Axes
    bytes: int
    routing: Routing | None = None  # Set if an all-to-all sends a token to each node only once.


class Op(NamedTuple):
    """One tensor-parallel peer's share of an op. A gradient op has its forward's shape."""

    name: str
    shape: Shape
    flops: int = 0  # Counted for matrix products only.
    bytes: int = 0  # Read and written in device memory.
    saved_bytes: int = 0  # Kept for the backward.
    outputs: int = 0  # Elements of a matmul's result, which are what it spreads over the cores.
    collective: Exchange | None = None  # Set if the op is one.
    inner: tuple[Exchange, ...] = ()  # Collectives that a compute op runs for itself.
    recomputed: bool = False  # A forward op that a backward runs again.
    under_collective: bool = False  # Does not wait for the collective just before it.
    keys: int = 0  # Flash attention: how many a query meets in one kernel, on average.
    fp8: bool = False  # A matmul whose operands are FP8, or the gather of such an operand.
    side_bytes: int = 0  # Moved by the element-wise kernels around a matmul, such as casts.
    scratch_bytes: int = 0  # Held only while it runs.
    kernels: int = 1  # The host launches each.
    host_us: float = 0.0  # The host's time for it, beyond its launches.

    @property
    def stream(self) -> Stream:
        return "communication" if self.collective else "compute"
