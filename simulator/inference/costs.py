"""What one pass of a micro-batch costs: over its prompts, or over one new token of each sequence.

The ops are training's forward ops. Decoding is memory-bound: every pass reads all the weights and
the whole cache. Training's matmul formula, fitted to large products, does not hold for it.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from pipeloom.simulator.base.limits import GIB
from pipeloom.simulator.costs.modelled import transfer_us
from pipeloom.simulator.costs.op import Exchange, Op
from pipeloom.simulator.costs.op_times import Hardware, hardware_of, memory_us, time_op
from pipeloom.simulator.costs.ops import BlockName, block_of
from pipeloom.simulator.costs.topology import pp_group
from pipeloom.simulator.costs.workload import FP32_BYTES, Workload, workload_of
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.models import parameters
from pipeloom.simulator.spec.setup import Setup

_TOKEN_BYTES = 8
_TRAINING_OPS = ("loss", "attention_dropout")


class Blocks(NamedTuple):
    """One figure for each kind of block."""

    embedding: float
    layer: float
    head: float

    def over(self, stage: Stage) -> float:
        ends = stage.has_embedding * self.embedding + stage.has_head * self.head
        return ends + len(stage.layers) * self.layer


class RankMemory(NamedTuple):
    weights_gib: float
    cache_gib: float
    workspace_gib: float  # Held while a prompt passes.


def lengths(setup: Setup) -> tuple[int, int]:
    """Return the prompt's and the new tokens. A layout that is only run need not give them."""
    return setup.prompt_len or 1, setup.new_tokens or 1


def prompt_ms(setup: Setup) -> Blocks:
    """The head sees only the last token."""
    work, hardware = _workload(setup, lengths(setup)[0]), hardware_of(setup)
    embedding, layer = (
        sum(time_op(op, hardware).us for op in _ops(work, name)) / 1e3
        for name in ("embedding", "layer")
    )
    return Blocks(embedding, layer, decoding_ms(setup, keys=1).head)


def decoding_ms(setup: Setup, keys: float) -> Blocks:
    """Price one new token that attends to `keys` tokens. The times are linear in `keys`."""
    hardware = hardware_of(setup)
    blocks = _decoding_ops(setup, keys)
    return Blocks(*(sum(_memory_bound_us(op, hardware) for op in ops) / 1e3 for ops in blocks))


def launch_ms(setup: Setup) -> Blocks:
    """Return the host's time to issue a decoding pass op by op."""
    device = setup.device
    return Blocks(
        *(
            sum(device.collective_launch_us if op.collective else device.launch_us for op in ops)
            / 1e3
            for ops in _decoding_ops(setup, keys=1)
        )
    )


def job_ms(setup: Setup, stages: Sequence[Stage], blocks: Blocks) -> list[float]:
    overhead_ms, slow = setup.device.job_overhead_us / 1e3, dict(setup.slow_ranks)
    return [(overhead_ms + blocks.over(stage)) * slow.get(stage.rank, 1.0) for stage in stages]


def link_ms(setup: Setup, tokens: int) -> list[float]:
    """Return the time of what each rank sends. The last returns the new tokens to the first."""
    if setup.pp == 1:
        return [0.0]
    work, last, slow = _workload(setup, tokens), setup.pp - 1, dict(setup.slow_links)
    times_us = [transfer_us(setup, work, pp_group(setup, rank, rank + 1)) for rank in range(last)]
    times_us.append(pp_group(setup, last, 0).message_us(work.batch * _TOKEN_BYTES))
    return [us / 1e3 * slow.get(rank, 1.0) for rank, us in enumerate(times_us)]


def rank_memory(setup: Setup, stage: Stage) -> RankMemory:
    """For one tensor-parallel peer, with the caches of all micro-batches."""
    prompt_len, new_tokens = lengths(setup)
    work = _workload(setup, prompt_len)
    model, tp = work.model, work.tp
    held = Blocks(
        parameters.embedding_parameters(model, tp),
        parameters.layer_parameters(model, tp),
        parameters.head_parameters(model, tp),
    ).over(stage)
    if stage.has_embedding and stage.has_head and model.tied_embeddings:
        held -= parameters.vocab_parameters(model, tp)
    cache = len(stage.layers) * setup.micro_batches * _cache_bytes(work, prompt_len + new_tokens)
    # The residual stream, a message in and one out, and the input and output of the widest op.
    workspace = 3 * prod(work.residual_shape) * work.residual_bytes
    workspace += 2 * block_of(work, "layer", False).widest_bytes if stage.layers else 0
    workspace += stage.has_head * work.batch * model.vocab * FP32_BYTES
    return RankMemory(held * work.value_bytes / GIB, cache / GIB, workspace / GIB)


def _workload(setup: Setup, tokens: int) -> Workload:
    return workload_of(setup)._replace(seq_len=tokens)


def _ops(work: Workload, name: BlockName) -> list[Op]:
    return [op for op in block_of(work, name, False).ops["F"] if op.name not in _TRAINING_OPS]


def _cache_bytes(work: Workload, tokens: float) -> int:
    """Return one layer's keys and values for one micro-batch."""
    per_token = 2 * work.model.kv_heads // work.tp * work.model.head_dim * work.value_bytes
    return round(work.batch * tokens * per_token)


def _decoding_ops(setup: Setup, keys: float) -> tuple[list[Op], list[Op], list[Op]]:
    work = _workload(setup, 1)._replace(flash_attention=True)
    layer = [
        op._replace(flops=round(op.flops * keys), bytes=_cache_bytes(work, keys))
        if op.name == "attention"
        else op
        for op in _ops(work, "layer")
    ]
    head = _ops(work, "head")
    if work.tp > 1:  # A token is chosen from the whole vocabulary.
        shape = (work.batch, work.model.vocab)
        gather = Exchange("all_gather", "tp", prod(shape) * work.value_bytes)
        head.append(Op("all_gather", shape, collective=gather))
    return _ops(work, "embedding"), layer, head


def _memory_bound_us(op: Op, hardware: Hardware) -> float:
    """The time to move an op's bytes, unless the batch is so large that arithmetic takes longer."""
    device, dtype, peers = hardware
    if op.collective:
        return peers.collective_us(op.collective.kind, op.collective.bytes)
    tflops = device.peak_tflops(dtype)
    arithmetic_us = op.flops / (tflops * 1e6 * device.matmul_efficiency) if tflops else 0.0
    return max(memory_us(op.bytes, device, f"decoding's {op.name}"), arithmetic_us)
