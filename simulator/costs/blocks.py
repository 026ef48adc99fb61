"""The time and memory of the embedding, each distinct layer and the head. A stage is their sum."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Generic, NamedTuple, TypeVar, get_args

from pipeloom.simulator.base.limits import GIB
from pipeloom.simulator.costs.op_times import (
    CostSource,
    Hardware,
    TimedOp,
    exposed_us,
    hardware_of,
    overlapped_us,
    timed_block,
)
from pipeloom.simulator.costs.ops import Traffic, block_of, traffic_of
from pipeloom.simulator.costs.step import JobCost, StageCost
from pipeloom.simulator.costs.workload import FP32_BYTES, Workload, workload_of
from pipeloom.simulator.schedules.jobs import KINDS, Kind
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.lora import adapter_parameters
from pipeloom.simulator.spec.models.layers import LayerSpec
from pipeloom.simulator.spec.models.modules import ADAPTERS, Sharding
from pipeloom.simulator.spec.models.parameters import (
    BlockSpec,
    block_parameters,
    vocab_parameters,
    vocab_shard,
)
from pipeloom.simulator.spec.models.per_layer import PerLayer
from pipeloom.simulator.spec.recompute import LayerCounts, recomputed_layers
from pipeloom.simulator.spec.setup import Setup

T = TypeVar("T")


@dataclass(frozen=True, eq=False)  # Hashed by identity, as the key of caches.
class PerBlock(Generic[T]):
    embedding: T
    layers: PerLayer[T]
    head: T

    def held(self, layers: Iterable[int], embedding: bool, head: bool) -> list[tuple[T, int]]:
        """Return runs of equal blocks in the forward's order. `layers` are `PerLayer.indexes`."""
        first, last = [(self.embedding, 1)] * embedding, [(self.head, 1)] * head
        return first + self.layers.runs(layers) + last


class BlockCost(NamedTuple):
    """For one micro-batch on one tensor-parallel peer. Fields mean what a `StageCost`'s do."""

    jobs: Mapping[Kind, JobCost]
    activation_gib: float
    weight_grad_gib: float
    parameters: Counter[Sharding]

    @property
    def ms(self) -> float:
        """A forward and a whole backward."""
        return self.jobs["F"].ms + self.jobs["B"].ms


@dataclass(frozen=True, eq=False)
class Blocks(PerBlock[BlockCost]):
    job_overhead_ms: float  # Once per F, B and I of a stage.
    sources: Mapping[str, CostSource]
    recompute_layers: LayerCounts | None
    plain_layers: PerLayer[BlockCost]  # As `layers`, for those that `recompute_layers` leaves out.

    def indexes(self, stage: Stage) -> tuple[int, ...]:
        """Return `PerLayer.indexes`. Those of plain layers count from the end, and are negative."""
        own, count = self.layers.indexes(stage.layers), len(self.layers.distinct)
        if self.recompute_layers is None:
            return own
        recomputed = recomputed_layers(self.recompute_layers, stage)
        return own[:recomputed] + tuple(index - count for index in own[recomputed:])

    def held(
        self, layers: Iterable[int], embedding: bool, head: bool
    ) -> list[tuple[BlockCost, int]]:
        if self.recompute_layers is None:
            return super().held(layers, embedding, head)
        both = PerLayer(self.layers.distinct + self.plain_layers.distinct, ())
        return PerBlock(self.embedding, both, self.head).held(layers, embedding, head)


def block_costs(setup: Setup) -> Blocks:
    """Price the blocks for jobs that are in no overlapped pair."""
    hides = setup.tp > 1 and setup.tp_overlap in ("weight_grad", "best")
    return _block_costs(workload_of(setup), hardware_of(setup), hides, setup.recompute_layers)


def stage_cost(blocks: Blocks, stage: Stage) -> StageCost:
    return _stage_cost(blocks, blocks.indexes(stage), stage.has_embedding, stage.has_head)


@lru_cache(maxsize=1024)
def _stage_cost(blocks: Blocks, layers: tuple[int, ...], embedding: bool, head: bool) -> StageCost:
    parts = blocks.held(layers, embedding, head)[::-1]
    return StageCost(
        jobs={kind: _stage_job(parts, kind, blocks.job_overhead_ms) for kind in KINDS},
        activation_gib=sum(block.activation_gib * count for block, count in parts),
        weight_grad_gib=sum(block.weight_grad_gib * count for block, count in parts),
    )


def _stage_job(parts: Sequence[tuple[BlockCost, int]], kind: Kind, overhead_ms: float) -> JobCost:
    """`parts` are in the backward's order, each with how many of it there are."""
    ms = 0.0 if kind == "W" else overhead_ms
    collective_ms = recompute_ms = expert_ms = context_ms = workspace_gib = 0.0
    # A stage's saved tensors count as held all through a job, though it makes or frees them block
    # by block. This is the correction so far, which offsets the later blocks' workspaces.
    change_gib = 0.0
    for block, count in parts:
        job = block.jobs[kind]
        ms += count * job.ms
        collective_ms += count * job.collective_ms
        recompute_ms += count * job.recompute_ms
        expert_ms += count * job.expert_ms
        context_ms += count * job.context_ms
        each_gib = {
            "F": -block.activation_gib,  # Not yet saved when the blocks before it run.
            "B": -block.activation_gib,
            "I": block.weight_grad_gib - block.activation_gib,
            "W": -block.weight_grad_gib,
        }[kind]
        highest_gib = change_gib + max(0.0, (count - 1) * each_gib)
        workspace_gib = max(workspace_gib, highest_gib + job.workspace_gib)
        change_gib += count * each_gib
    return JobCost(ms, collective_ms, recompute_ms, workspace_gib, expert_ms, context_ms)


@lru_cache(maxsize=256)
def _block_costs(
    work: Workload,
    hardware: Hardware,
    hides_collectives: bool,
    recompute_layers: LayerCounts | None,
) -> Blocks:
    device, sources = hardware.device, dict[str, CostSource]()

    def priced(spec: BlockSpec, work: Workload = work) -> BlockCost:
        block = block_of(work, spec, hides_collectives)
        timed = timed_block(work, hardware, spec, hides_collectives)
        sources.update((op.name, source) for op, _, source in timed["F"] + timed["B"])
        # A tensor or its gradient is in flight beside what is saved, or is made again.
        forward = block.widest_bytes + min(block.widest_bytes, block.recomputed_bytes)
        input_grad = block.widest_bytes + block.recomputed_bytes
        weight_grad = 0
        if spec in ("embedding", "head"):
            # The logits' gradient overwrites them, so only hidden states are in flight. The
            # matrix's gradient is made whole before it is accumulated.
            forward = 2 * work.tokens * work.model.hidden * work.value_bytes
            if spec == "head":
                logits = work.tokens * vocab_shard(work.model, work.tp)
                forward += round(device.logit_copies * logits * FP32_BYTES)
            input_grad = forward + block.recomputed_bytes  # Of a multi-token prediction layer.
            if work.framework.gradient_scratch and not work.lora:
                weight_grad = vocab_parameters(work.model, work.tp) * work.value_bytes
        forward += max(op.scratch_bytes for op in block.ops["F"])
        input_grad += max((op.scratch_bytes for op in block.ops["I"]), default=0)
        workspace = {"F": forward, "B": input_grad + weight_grad, "I": input_grad, "W": weight_grad}
        saved = sum(op.saved_bytes for op in block.ops["F"])
        parameters = block_parameters(work.model, spec, work.tp, work.ep, work.expert_tp)
        if work.lora and isinstance(spec, LayerSpec):
            parameters[ADAPTERS] = adapter_parameters(work.model, spec, work.lora)
        return BlockCost(
            {kind: _job(timed[kind], hardware, workspace[kind] / GIB) for kind in KINDS},
            activation_gib=device.activation_factor * saved / GIB,
            weight_grad_gib=device.activation_factor * block.kept_bytes / GIB,
            parameters=parameters,
        )

    overhead_ms = device.job_overhead_us / 1e3
    embedding, layers = priced("embedding"), work.model.layer_specs.map(priced)
    plain = layers
    if recompute_layers is not None:
        plain = work.model.layer_specs.map(partial(priced, work=work._replace(recompute="none")))
    return Blocks(embedding, layers, priced("head"), overhead_ms, sources, recompute_layers, plain)


def _job(timed: Sequence[TimedOp], hardware: Hardware, workspace_gib: float) -> JobCost:
    device = hardware.device
    compute_us = recompute_us = previous_us = 0.0
    waiting_us: dict[Traffic, float] = dict.fromkeys(get_args(Traffic), 0.0)
    traffic: Traffic = "tensor"  # Of the last collective.
    for op, us, _ in timed:
        if op.collective:
            traffic = traffic_of(op.collective)
            waiting_us[traffic] += us
        else:
            in_ring = op.inner and traffic_of(op.inner[0]) == "context"
            ring_us = exposed_us(op, hardware) if in_ring else 0.0
            waiting_us["context"] += ring_us
            compute_us += us - ring_us
            recompute_us += (us - ring_us) * op.recomputed
        if op.under_collective:
            waiting_us[traffic] -= us + previous_us - overlapped_us(us, previous_us, device)
        previous_us = us
    collective_us = sum(waiting_us.values())
    return JobCost(
        ms=(compute_us + collective_us) / 1e3,
        collective_ms=collective_us / 1e3,
        recompute_ms=recompute_us / 1e3,
        workspace_gib=workspace_gib,
        expert_ms=waiting_us["expert"] / 1e3,
        context_ms=waiting_us["context"] / 1e3,
    )
