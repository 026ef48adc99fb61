"""What one pass of a micro-batch costs: over its prompts, or over one new token of each sequence.

The ops are training's forward ops. Decoding is memory-bound: every pass reads the cache and all the
weights, but for experts that none of its tokens reach. Training's matmul formula, fitted to large
products, does not hold for it.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from pipeloom.simulator.base.limits import GIB
from pipeloom.simulator.costs.blocks import PerBlock
from pipeloom.simulator.costs.op import Exchange, Op
from pipeloom.simulator.costs.op_times import Hardware, hardware_of, memory_us, time_op
from pipeloom.simulator.costs.ops import block_of
from pipeloom.simulator.costs.topology import pp_group
from pipeloom.simulator.costs.transfers import transfer_us
from pipeloom.simulator.costs.transformer.embedding import TOKEN_BYTES
from pipeloom.simulator.costs.workload import FP32_BYTES, Workload, workload_of
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.models.layers import LatentAttention, LayerSpec
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.modules import held_parameters
from pipeloom.simulator.spec.models.mtp import without_mtp
from pipeloom.simulator.spec.models.parameters import BlockSpec, block_modules, vocab_parameters
from pipeloom.simulator.spec.setup import Setup

_TRAINING_OPS = ("loss", "attention_dropout")


class RankMemory(NamedTuple):
    weights_gib: float
    cache_gib: float
    workspace_gib: float  # Held while a prompt passes.


def lengths(setup: Setup) -> tuple[int, int]:
    """Return the prompt's and the new tokens. A layout that is only run need not give them."""
    return setup.prompt_len or 1, setup.new_tokens or 1


def prompt_ms(setup: Setup) -> PerBlock[float]:
    """The head sees only the last token."""
    work, hardware = _workload(setup, lengths(setup)[0]), hardware_of(setup)

    def ms(block: BlockSpec) -> float:
        return sum(time_op(op, hardware).us for op in _ops(work, block)) / 1e3

    layers = work.model.layer_specs.map(ms)
    return PerBlock(ms("embedding"), layers, decoding_ms(setup, keys=1).head)


def decoding_ms(setup: Setup, keys: float) -> PerBlock[float]:
    """Price one new token that attends to `keys` tokens. The times are linear between windows."""
    hardware = hardware_of(setup)
    return _decoding_ms(setup, keys, lambda op: _memory_bound_us(op, hardware))


def launch_ms(setup: Setup) -> PerBlock[float]:
    """Return the host's time to issue a decoding pass op by op."""
    device = setup.device
    return _decoding_ms(
        setup, 1, lambda op: device.collective_launch_us if op.collective else device.launch_us
    )


def stage_total(blocks: PerBlock[float], stage: Stage) -> float:
    ends = stage.has_embedding * blocks.embedding + stage.has_head * blocks.head
    runs = blocks.layers.runs(blocks.layers.indexes(stage.layers))
    return ends + sum(count * layer for layer, count in runs)


def job_ms(setup: Setup, stages: Sequence[Stage], blocks: PerBlock[float]) -> list[float]:
    overhead_ms, slow = setup.device.job_overhead_us / 1e3, dict(setup.slow_ranks)
    return [
        (overhead_ms + stage_total(blocks, stage)) * slow.get(stage.rank, 1.0) for stage in stages
    ]


def link_ms(setup: Setup, tokens: int) -> list[float]:
    """Return the time of what each rank sends. The last returns the new tokens to the first."""
    if setup.pp == 1:
        return [0.0]
    work, last, slow = _workload(setup, tokens), setup.pp - 1, dict(setup.slow_links)
    times_us = [transfer_us(setup, work, pp_group(setup, rank, rank + 1)) for rank in range(last)]
    times_us.append(pp_group(setup, last, 0).message_us(work.batch * TOKEN_BYTES))
    return [us / 1e3 * slow.get(rank, 1.0) for rank, us in enumerate(times_us)]


def rank_memory(setup: Setup, stage: Stage) -> RankMemory:
    """For one tensor-parallel peer, with the caches of all micro-batches."""
    prompt_len, new_tokens = lengths(setup)
    work = _workload(setup, prompt_len)
    model, tp = work.model, work.tp
    held = stage_total(_per_block(model, lambda block: _weight_bytes(work, block)), stage)
    if stage.has_embedding and stage.has_head and model.tied_embeddings:
        held -= vocab_parameters(model, tp) * work.value_bytes
    layers = model.layer_specs.runs(model.layer_specs.indexes(stage.layers))
    cache = setup.micro_batches * sum(
        count * _cache_bytes(work, layer, prompt_len + new_tokens) for layer, count in layers
    )
    # The residual stream, a message in and one out, and the input and output of the widest op.
    workspace = 3 * prod(work.residual_shape) * work.residual_bytes
    workspace += 2 * max(
        (block_of(work, each, False).widest_bytes for each, _ in layers), default=0
    )
    workspace += stage.has_head * work.batch * model.vocab * FP32_BYTES
    return RankMemory(held / GIB, cache / GIB, workspace / GIB)


def _workload(setup: Setup, tokens: int) -> Workload:
    """Multi-token prediction serves training alone."""
    work = workload_of(setup)
    return work._replace(model=without_mtp(work.model), seq_len=tokens)


def _weight_bytes(work: Workload, block: BlockSpec) -> int:
    """Under `fp8`, the matrices of a layer but for its router are kept in one byte."""
    modules, sizes = block_modules(work.model, block, work.tp), (work.tp, work.ep, work.expert_tp)
    held = held_parameters(modules, *sizes).total() * work.value_bytes
    if not (work.fp8 and isinstance(block, LayerSpec)):
        return held
    matrices = [
        one._replace(bias=False) for one in modules if one.kind != "norm" and one.name != "router"
    ]
    return held - held_parameters(matrices, *sizes).total() * (work.value_bytes - 1)


def _per_block(model: Model, figure: Callable[[BlockSpec], float]) -> PerBlock[float]:
    return PerBlock(figure("embedding"), model.layer_specs.map(figure), figure("head"))


def _ops(work: Workload, block: BlockSpec) -> list[Op]:
    return [op for op in block_of(work, block, False).ops["F"] if op.name not in _TRAINING_OPS]


def _cache_bytes(work: Workload, layer: LayerSpec, tokens: float) -> int:
    """Return one layer's keys and values for one micro-batch."""
    return round(work.batch * tokens * (layer.attention.cached_values(work.tp) * work.value_bytes))


def _decoding_ms(setup: Setup, keys: float, op_us: Callable[[Op], float]) -> PerBlock[float]:
    work = _workload(setup, 1)._replace(flash_attention=True)
    return _per_block(work.model, lambda b: sum(map(op_us, _decoding_ops(work, b, keys))) / 1e3)


def _decoding_ops(work: Workload, block: BlockSpec, keys: float) -> list[Op]:
    ops = _ops(work, block)
    if isinstance(block, LayerSpec):
        return [_over_cache(op, work, block, keys) if op.name == "attention" else op for op in ops]
    if block == "head" and work.tp > 1:  # A token is chosen from the whole vocabulary.
        shape = (work.batch, work.model.vocab)
        gather = Exchange("all_gather", "tp", prod(shape) * work.value_bytes)
        ops.append(Op("all_gather", shape, collective=gather))
    return ops


def _over_cache(attention: Op, work: Workload, layer: LayerSpec, keys: float) -> Op:
    """Stretch the attention of one token over the keys that its window holds."""
    spec, flops, keys = layer.attention, attention.flops, min(keys, layer.window or keys)
    if isinstance(spec, LatentAttention):
        # The up projection is applied to the query and the output, so heads work on the latent.
        width = spec.cached_values(work.tp) + spec.kv_latent
        flops = 2 * work.batch * spec.heads // work.tp * width
    return attention._replace(flops=round(flops * keys), bytes=_cache_bytes(work, layer, keys))


def _memory_bound_us(op: Op, hardware: Hardware) -> float:
    """The time to move an op's bytes, unless the batch is so large that arithmetic takes longer."""
    device, dtype = hardware.device, hardware.dtype
    if op.collective:
        return hardware.collectives_us(op.collective)
    tflops = device.fp8_tflops if op.fp8 else device.peak_tflops(dtype)
    arithmetic_us = op.flops / (tflops * 1e6 * device.matmul_efficiency) if tflops else 0.0
    return max(memory_us(op.bytes, device, f"decoding's {op.name}"), arithmetic_us)
