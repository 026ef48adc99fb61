"""Times one context-parallel peer's attention core, without its transfers.

A miniature has only that peer's tokens, so its own attention is of no use.
"""

from dataclasses import replace

import torch

from pipeloom.executor.models.attention_core import core_steps
from pipeloom.executor.models.stage import TransformerStage
from pipeloom.executor.parallel.context.peers import ContextPeers
from pipeloom.executor.profiling.op_times import time_steps
from pipeloom.simulator.spec.setup import Setup


def timed_with(name: str) -> str:
    """Return an op's key in `time_context_ops`.

    A ring's ops share one: its backward is one piece of work, and each step merges its own result.
    """
    if name.startswith("ring_") and not name.endswith("_weight_grad"):
        name = "ring_grad" if name.endswith("_grad") else "ring"
    return f"cp {name}"


def time_context_ops(stage: TransformerStage, setup: Setup) -> dict[str, float]:
    """Return the microseconds of the first layer's core under `setup`'s `cp`, by `timed_with`."""
    layer, like = stage.stage.layers[0], next(stage.parameters())
    build = stage.build._replace(
        setup=replace(stage.setup, cp=setup.cp, seq_len=setup.seq_len),
        context_peers=ContextPeers(setup.cp, rank=setup.cp - 1),  # Under a window, the busiest.
    )
    with torch.device("meta"):  # The core has no weights.
        peer = TransformerStage(build, stage.stage, stage.seed)
    spec, batch = stage.model.layer_specs[layer].attention, setup.micro_batch_size
    tokens = setup.seq_len // setup.cp
    residual = like.new_zeros(batch, tokens, stage.model.hidden)
    inputs = (
        like.new_empty(batch, tokens, heads, width).normal_().transpose(1, 2)
        for heads, width in (
            (spec.heads, spec.head_dim),
            (spec.kv_heads, spec.head_dim),
            (spec.kv_heads, spec.value_dim),
        )
    )
    steps, context = core_steps(build, layer, peer), peer.make_context(residual)
    times_us: dict[str, float] = {}
    for name, us in time_steps(stage, steps, context, (residual, *inputs)).items():
        times_us[timed_with(name)] = times_us.get(timed_with(name), 0.0) + us
    return times_us
