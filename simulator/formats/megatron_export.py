"""A plan as Megatron-LM flags, in a shell array to source or paste into a launch script."""

import shlex
from collections.abc import Iterator, Sequence
from math import gcd

from pipeloom.simulator.formats.megatron_flags import VOCAB_MULTIPLE
from pipeloom.simulator.formats.megatron_layout import format_layout
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.spec.models.layers import DenseMlp
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.setup import Setup


def megatron_flags(plan: Plan, notes: Sequence[str]) -> str:
    setup, model = plan.setup, plan.setup.model
    assert model is not None  # Refused before it gets here.
    flags = [
        *_shape(setup, model),
        *_layer_style(model),
        *_parallelism(plan),
        *_memory_and_precision(setup),
    ]
    lines = [
        f"# {setup.schedule} on {setup.gpus} GPUs: tp {setup.tp} x pp {setup.pp} x dp {setup.dp}"
        + (f" x cp {setup.cp}." if setup.cp > 1 else "."),
        "# Pass the array to pretrain_gpt.py, with your data, tokenizer and optimizer flags.",
        *(f"# {note}" for note in notes),
        "export CUDA_DEVICE_MAX_CONNECTIONS=1",
        f"WORLD_SIZE={setup.gpus}",
        "MEGATRON_ARGS=(",
        *(f"  {flag}" for flag in flags),
        ")",
    ]
    return "\n".join(lines) + "\n"


def _shape(setup: Setup, model: Model) -> Iterator[str]:
    yield f"--num-layers {model.layers}"
    yield f"--hidden-size {model.hidden}"
    yield f"--ffn-hidden-size {model.ffn_hidden}"
    yield f"--num-attention-heads {model.heads}"
    if model.kv_heads != model.heads:
        yield "--group-query-attention"
        yield f"--num-query-groups {model.kv_heads}"
    if model.head_dim * model.heads != model.hidden:
        yield f"--kv-channels {model.head_dim}"
    yield f"--seq-length {setup.seq_len}"
    yield f"--max-position-embeddings {max(model.context, setup.seq_len)}"
    yield f"--vocab-size {model.vocab}"
    # Left alone, Megatron would pad each peer's share of the vocabulary beyond the plan's.
    if (multiple := gcd(-(-model.vocab // setup.tp), VOCAB_MULTIPLE)) != VOCAB_MULTIPLE:
        yield f"--make-vocab-size-divisible-by {multiple}"
    if not model.tied_embeddings:
        yield "--untie-embeddings-and-output-weights"


def _layer_style(model: Model) -> Iterator[str]:
    if isinstance(mlp := model.layer_specs[0].mlp, DenseMlp) and mlp.gated:
        yield "--swiglu"
    if model.norm.kind == "rms_norm":
        yield "--normalization RMSNorm"
    if not model.learned_positions:
        yield "--position-embedding-type rope"
        yield f"--rotary-base {model.rope_theta:.0f}"
    if model.rope_scaling:
        yield "--use-rope-scaling"
        yield f"--rope-scaling-factor {model.rope_scaling.factor}"
    if not model.mlp_bias:
        yield "--disable-bias-linear"
    if model.qkv_bias and not model.mlp_bias:
        yield "--add-qkv-bias"
    if model.qk_norm:
        yield "--qk-layernorm"
    if model.sliding_window:
        yield f"--window-size {model.sliding_window - 1},0"  # Tokens before and after the query.
    yield f"--norm-epsilon {model.norm_eps}"
    yield f"--attention-dropout {model.dropout}"
    yield f"--hidden-dropout {model.dropout}"


def _parallelism(plan: Plan) -> Iterator[str]:
    setup = plan.setup
    yield f"--tensor-model-parallel-size {setup.tp}"
    yield f"--pipeline-model-parallel-size {setup.pp}"
    if setup.cp > 1:
        yield f"--context-parallel-size {setup.cp}"
        yield f"--cp-comm-type {'p2p' if setup.cp_exchange == 'ring' else 'a2a'}"
    if setup.pp > 1:
        yield f"--pipeline-model-parallel-layout {shlex.quote(format_layout(plan.layer_split))}"
    yield f"--micro-batch-size {setup.micro_batch_size}"
    yield f"--global-batch-size {setup.global_batch_size}"
    switches = {
        "--sequence-parallel": setup.sequence_parallel,
        "--use-distributed-optimizer": setup.zero,
        "--overlap-grad-reduce": setup.dp_overlap,
        "--no-overlap-p2p-communication": not setup.p2p_overlap,
        "--no-scatter-gather-tensors-in-pipeline": not setup.scatter_gather,
        "--no-async-tensor-model-parallel-allreduce": setup.tp_overlap == "none",
    }
    yield from (flag for flag, on in switches.items() if on)


def _memory_and_precision(setup: Setup) -> Iterator[str]:
    if setup.recompute != "none":
        yield f"--recompute-granularity {setup.recompute}"
    if setup.recompute == "full":
        yield "--recompute-method uniform"
        yield "--recompute-num-layers 1"
    yield "--use-flash-attn" if setup.flash_attention else "--attention-backend unfused"
    if setup.dtype != "fp32":
        yield f"--{setup.dtype}"
    if setup.dtype == "fp16":
        yield "--accumulate-allreduce-grads-in-fp32"  # Megatron's default under bf16 only.
    if setup.fp32_residual:
        yield "--fp32-residual-connection"
