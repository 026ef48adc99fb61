"""The steps of an attention core whose sequence is split between context-parallel peers."""

from collections.abc import Callable, Sequence

from torch import Tensor

from pipeloom.executor.models.blocks import Build
from pipeloom.executor.models.context import Context, State
from pipeloom.executor.models.seeds import Mask
from pipeloom.executor.models.steps import Step, with_inputs
from pipeloom.executor.models.tiled.attention import Pattern, TiledAttention
from pipeloom.executor.parallel.context import heads
from pipeloom.executor.parallel.context.ring import Ring
from pipeloom.executor.parallel.exchange import start_exchange
from pipeloom.simulator.costs.transformer.context_parallel import ring_transfers
from pipeloom.simulator.spec.models.layers import AttentionSpec, LayerSpec


def ring_steps(
    build: Build, spec: LayerSpec, dropout: Callable[[Context], Mask | None]
) -> list[Step]:
    peers = build.context_peers

    def transfers(tokens: int) -> int:
        return ring_transfers(tokens // peers.size, peers.size, spec.attended(tokens))

    def own(context: Context, *state: Tensor) -> State:
        assert context.samples is not None
        pattern = Pattern(context.samples, spec.window, Ring(peers, transfers(context.keys)))
        context.attention = TiledAttention(pattern, dropout(context), *state[1:])
        context.attention.run(1)
        return state

    def others(left: int) -> Step:
        def run(context: Context, *state: Tensor) -> State:
            assert context.attention is not None
            context.attention.run(context.attention.pattern.transfers + 1 - left)
            return state

        return Step("ring_attention", run)

    def merge(context: Context, residual: Tensor, *inputs: Tensor) -> State:
        attention, context.attention = context.attention, None
        assert attention is not None
        return residual, attention.finish(*inputs)

    planned = transfers(build.setup.seq_len)
    later = [others(left=1)] * (planned > 1) + [others(left=0)] * (planned > 0)
    return [Step("ring_own_attention", own), *later, Step("ring_merge", merge)]


def with_heads_exchanged(build: Build, spec: AttentionSpec, core: Sequence[Step]) -> list[Step]:
    """`core` gets the whole sequence of this peer's heads. `after_exchange` takes the result."""
    peers, parts = build.context_peers, build.context_peers.size * build.peers.size
    queries, keys = spec.heads // parts, spec.kv_heads // parts
    shapes = (queries, spec.head_dim), (keys, spec.head_dim), (keys, spec.value_dim)

    def exchange(context: Context, residual: Tensor, sent: Tensor) -> State:
        trade = peers.start_all_to_all
        context.in_flight = start_exchange(sent, trade, trade, context.peers)
        return residual, context.in_flight.result

    def unpack(residual: Tensor, received: Tensor) -> State:
        return residual, *heads.own_heads(received, shapes, peers)

    return [
        Step("heads_reorder", lambda _, first, *qkv: (first, heads.sort_heads(qkv, peers))),
        Step("all_to_all", exchange),
        *with_inputs(unpack, core),
        Step("heads_reorder", lambda _, first, mixed: (first, heads.sort_tokens(mixed, peers))),
        Step("all_to_all", exchange),
    ]


def after_exchange(steps: Sequence[Step]) -> list[Step]:
    """What an all-to-all brings can be put in order only by the step that waits for it."""
    return with_inputs(lambda residual, received: (residual, heads.own_outputs(received)), steps)
