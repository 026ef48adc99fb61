"""The settings that decide a micro-batch's ops, so that setups which share them share the work."""

from typing import NamedTuple

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.framework import Framework, FusedOp
from pipeloom.simulator.spec.lora import Lora
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.scenario import CpExchange, DType, GradDType, Recompute, RecomputedPart
from pipeloom.simulator.spec.setup import Setup

FP32_BYTES = 4


class Workload(NamedTuple):
    model: Model
    tp: int
    batch: int
    seq_len: int  # The tokens of a sequence that one context-parallel peer holds.
    dtype: DType
    recompute: Recompute | tuple[RecomputedPart, ...]
    sequence_parallel: bool
    fp32_residual: bool
    flash_attention: bool
    cp: int
    cp_exchange: CpExchange
    ep: int
    expert_tp: int
    expert_imbalance: float
    fp8: bool
    grad_dtype: GradDType
    compile: bool
    pipelines_tp: bool  # Whether tensor-parallel collectives run under their own matmuls.
    framework: Framework
    lora: Lora | None = None

    def fuses(self, op: FusedOp) -> bool:
        return self.compile or op in self.framework.fused

    @property
    def drops(self) -> bool:
        """Whether the layers' dropout ops, if they have any, do work."""
        return self.model.dropout > 0 or self.framework.assumes_dropout

    @property
    def grad_bytes(self) -> int:
        return FP32_BYTES if self.grad_dtype == "fp32" else 2

    @property
    def whole_seq_len(self) -> int:
        return self.seq_len * self.cp

    @property
    def tokens(self) -> int:
        return self.batch * self.seq_len

    @property
    def value_bytes(self) -> int:
        return FP32_BYTES if self.dtype == "fp32" else 2

    @property
    def residual_bytes(self) -> int:
        return FP32_BYTES if self.fp32_residual else self.value_bytes

    @property
    def residual_shape(self) -> tuple[int, int, int]:
        """The residual stream as one peer holds it."""
        shards = self.tp if self.sequence_parallel else 1
        return (self.batch, self.seq_len // shards, self.model.hidden)


def workload_of(setup: Setup) -> Workload:
    if setup.model is None:
        raise InputError("ops come from a model. Give one, such as 'model: llama3-8b'.", "model")
    return Workload(
        setup.model,
        setup.tp,
        setup.micro_batch_size,
        setup.seq_len // setup.cp,
        setup.dtype,
        setup.recompute,
        setup.sequence_parallel and setup.tp > 1,
        setup.fp32_residual,
        setup.flash_attention,
        setup.cp,
        setup.cp_exchange,
        setup.ep,
        setup.expert_tp or setup.tp,
        setup.expert_imbalance,
        setup.fp8,
        setup.grad_dtype,
        setup.compile,
        setup.tp > 1 and setup.tp_overlap == "pipelined",
        setup.framework,
        setup.lora,
    )
