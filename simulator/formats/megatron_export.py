"""A plan as Megatron-LM flags, in a shell array to source or paste into a launch script."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from math import gcd

from pipeloom.simulator.formats.comments import comments
from pipeloom.simulator.formats.megatron_flags import VOCAB_MULTIPLE
from pipeloom.simulator.formats.megatron_layout import format_layout
from pipeloom.simulator.formats.megatron_model_flags import model_flags
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.spec.framework import Framework
from pipeloom.simulator.spec.framework_limits import MEGATRON
from pipeloom.simulator.spec.megatron_limits import uses_fsdp
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.setup import Setup

_ASSUMED_DROPOUT = 0.1  # Megatron's default. The price is the same at any rate.
_MODULES = {"attention": "core_attn", "mlp": "mlp", "experts": "moe", "norms": "layernorm"}


def megatron_flags(plan: Plan, notes: Sequence[str]) -> str:
    setup, model = plan.setup, plan.setup.model
    assert model is not None  # Refused before it gets here.
    flags = [
        *model_flags(model),
        *_sizes(setup, model),
        *_dropout(setup, model),
        *_parallelism(plan, model),
        *(_expert_parallelism(setup) if model.experts else ()),
        *_data_parallelism(setup),
        *_recomputation(setup, model),
        *_precision(setup),
        *_kernels(setup, model),
    ]
    # With one queue, a collective starts before the matmul after it. These two need several.
    queues = 32 if uses_fsdp(setup) or setup.ep_overlap else 1
    lines = [
        f"# {setup.schedule} on {setup.gpus} GPUs: tp {setup.tp} x pp {setup.pp} x dp {setup.dp}"
        + (f" x cp {setup.cp}." if setup.cp > 1 else "."),
        "# Pass the array to pretrain_gpt.py, with your data, tokenizer and optimizer flags.",
        *comments(notes),
        f"export CUDA_DEVICE_MAX_CONNECTIONS={queues}",
        f"WORLD_SIZE={setup.gpus}",
        "MEGATRON_ARGS=(",
        *(f"  {flag}" for flag in flags),
        ")",
    ]
    return "\n".join(lines) + "\n"


def megatron_notes(plan: Plan) -> list[str]:
    setup, notes = plan.setup, []
    if setup.model and _dropout_rate(setup, setup.model) != setup.model.dropout:
        notes.append(
            f"GPT-style layers are priced with dropout, so the flags set {_ASSUMED_DROPOUT}. For "
            "none, use a framework with assumes_dropout: false, such as nemo."
        )
    if _uses_deepep(setup):
        notes.append(
            "The experts' all-to-alls are priced as DeepEP's, which must be installed. For "
            "Megatron's own, use a framework with dispatch: per_expert."
        )
    return notes


def _framework(setup: Setup) -> Framework:
    """Return the file whose assumptions become flags."""
    return setup.framework if setup.framework.runtime == "megatron" else MEGATRON.framework


def _switched(switches: Mapping[str, object]) -> Iterator[str]:
    return (flag for flag, on in switches.items() if on)


def _sizes(setup: Setup, model: Model) -> Iterator[str]:
    yield f"--seq-length {setup.seq_len}"
    yield f"--max-position-embeddings {max(model.context, setup.seq_len)}"
    yield f"--vocab-size {model.vocab}"
    # Left alone, Megatron would pad each peer's share of the vocabulary beyond the plan's.
    if (multiple := gcd(-(-model.vocab // setup.tp), VOCAB_MULTIPLE)) != VOCAB_MULTIPLE:
        yield f"--make-vocab-size-divisible-by {multiple}"
    yield f"--micro-batch-size {setup.micro_batch_size}"
    yield f"--global-batch-size {setup.global_batch_size}"


def _dropout_rate(setup: Setup, model: Model) -> float:
    is_assumed = setup.framework.assumes_dropout and model.layer_specs[0].residual_dropout
    return model.dropout or _ASSUMED_DROPOUT * is_assumed


def _dropout(setup: Setup, model: Model) -> Iterator[str]:
    rate = _dropout_rate(setup, model)
    yield f"--attention-dropout {rate * model.layer_specs[0].attention.dropout}"
    yield f"--hidden-dropout {rate}"


def _parallelism(plan: Plan, model: Model) -> Iterator[str]:
    setup = plan.setup
    yield f"--tensor-model-parallel-size {setup.tp}"
    yield f"--pipeline-model-parallel-size {setup.pp}"
    if setup.cp > 1:
        yield f"--context-parallel-size {setup.cp}"
        yield f"--cp-comm-type {'p2p' if setup.cp_exchange == 'ring' else 'a2a'}"
    if setup.pp > 1:
        layers = format_layout(plan.layer_split).removesuffix("L")
        layout = f"{layers}{'m' * (model.mtp_layers or 0)}L"
        yield f"--pipeline-model-parallel-layout {shlex.quote(layout)}"
    yield from _switched(
        {
            "--sequence-parallel": setup.sequence_parallel,
            "--tp-comm-overlap": setup.tp > 1 and setup.tp_overlap == "pipelined",
            "--no-overlap-p2p-communication": not setup.p2p_overlap,
        }
    )


def _uses_deepep(setup: Setup) -> bool:
    """DeepEP sends only bf16."""
    return setup.ep > 1 and setup.dtype == "bf16" and _framework(setup).dispatch == "per_node"


def _expert_parallelism(setup: Setup) -> Iterator[str]:
    yield f"--expert-model-parallel-size {setup.ep}"
    if setup.expert_tp:
        yield f"--expert-tensor-parallel-size {setup.expert_tp}"
    if _uses_deepep(setup):
        yield "--moe-token-dispatcher-type flex"
        yield "--moe-flex-dispatcher-backend deepep"
        yield "--moe-router-dtype fp32"
    else:
        yield "--moe-token-dispatcher-type alltoall"
    yield from _switched(
        {
            "--overlap-moe-expert-parallel-comm": setup.ep_overlap,
            "--moe-grouped-gemm": setup.device.bf16_tflops,  # From the A100 on.
            "--moe-permute-fusion": "permute" in _framework(setup).fused,
        }
    )


def _data_parallelism(setup: Setup) -> Iterator[str]:
    framework, is_fsdp = _framework(setup), uses_fsdp(setup)
    if is_fsdp:
        yield "--use-megatron-fsdp"
        yield f"--data-parallel-sharding-strategy optim_grads{'_params' * (setup.zero == 3)}"
        yield "--ckpt-format fsdp_dtensor"
        yield f"--megatron-fsdp-main-grads-dtype {setup.grad_dtype}"
    overlaps = setup.dp_overlap or is_fsdp
    gathers_early = is_fsdp or (setup.zero and framework.overlaps_weight_gather)
    has_remainders = framework.master_remainders and setup.dtype == "bf16"
    yield from _switched(
        {
            "--use-distributed-optimizer": setup.zero,
            "--overlap-grad-reduce": overlaps,
            "--overlap-param-gather": overlaps and gathers_early,
            "--use-precision-aware-optimizer": setup.zero and has_remainders,
            "--fp8-param-gather": setup.zero and setup.fp8 and not framework.fp8_weight_bytes,
        }
    )


def _recomputation(setup: Setup, model: Model) -> Iterator[str]:
    recompute, counts = setup.recompute, setup.recompute_layers
    count = max(counts) if isinstance(counts, tuple) else counts
    if recompute == "none" or count == 0:
        return
    yield f"--recompute-granularity {'full' if recompute == 'full' else 'selective'}"
    if recompute == "full":
        yield f"--recompute-method {'block' if count else 'uniform'}"
        yield f"--recompute-num-layers {count or 1}"
    elif isinstance(recompute, tuple):
        modules = [_MODULES[part] for part in recompute]
        modules += ["mla_up_proj"] * ("attention" in recompute and bool(model.kv_latent))
        yield f"--recompute-modules {' '.join(modules)}"


def _precision(setup: Setup) -> Iterator[str]:
    yield from _switched(
        {
            f"--{setup.dtype}": setup.dtype != "fp32",
            "--accumulate-allreduce-grads-in-fp32": setup.dtype == "fp16",  # Under bf16, a default.
            "--grad-reduce-in-bf16": setup.grad_dtype == "bf16",
            "--fp32-residual-connection": setup.fp32_residual,
            "--fp8-format hybrid": setup.fp8,
            # The default, delayed scaling, cannot make a norm's output again.
            "--fp8-recipe tensorwise": setup.fp8 and "norms" in setup.recompute,
        }
    )


def _kernels(setup: Setup, model: Model) -> Iterator[str]:
    framework = _framework(setup)
    if not setup.flash_attention or setup.dtype == "fp32":
        yield "--attention-backend unfused"
    elif framework.attention_kernel == "portable":
        yield "--attention-backend flash"
    else:
        yield "--use-flash-attn"
    activation = "swiglu" if model.gated_mlp else "gelu"
    yield from _switched(
        {
            "--cross-entropy-loss-fusion": "loss" in framework.fused,
            f"--no-bias-{activation}-fusion": "activation" not in framework.fused,
            "--no-bias-dropout-fusion": "residual" not in framework.fused,
            "--no-rope-fusion": "rotary" not in framework.fused,
        }
    )
