"""The scenario keys that Megatron's flags set for precision, memory, overlap and kernels."""

from collections.abc import Mapping
from typing import Any

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.formats.megatron_flags import Flags
from pipeloom.simulator.spec.framework import DEFAULT_FRAMEWORK, load_framework

_SHARDING = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_PARTS = {"core_attn": "attention", "mlp": "mlp", "moe": "experts", "layernorm": "norms"}


def read_switches(flags: Flags, tp: int, pp: int, cp: int, ep: int) -> dict[str, Any]:
    """None leaves a key unset, and so open to a search."""
    precision, zero = _precision(flags), _zero(flags)
    sequence_parallel = flags.has("--sequence-parallel") and tp > 1
    # Megatron-Core sends whole activations, whatever its old flag says.
    scatters = flags.has("--scatter-gather-tensors-in-pipeline")
    whole = flags.has("--no-scatter-gather-tensors-in-pipeline") or (
        min(tp, pp) > 1 and not sequence_parallel and not scatters
    )
    synchronous = flags.has("--no-async-tensor-model-parallel-allreduce")
    pipelined = flags.has("--tp-comm-overlap") and sequence_parallel
    if flags.has("--tp-comm-overlap") and tp > 1 and not pipelined:
        flags.cannot_price("this overlap without --sequence-parallel", "--tp-comm-overlap")
    return {
        **precision,
        **_attention(flags, precision["dtype"], cp),
        "sequence_parallel": sequence_parallel or None,
        "fp32_residual": flags.has("--fp32-residual-connection") or None,
        "zero": zero or None,
        "dp_overlap": flags.has("--overlap-grad-reduce") or zero > 1,
        "scatter_gather": False if whole else None,
        "tp_overlap": "pipelined" if pipelined else "none" if synchronous else None,
        "ep_overlap": (flags.has("--overlap-moe-expert-parallel-comm") and ep > 1) or None,
    }


def _precision(flags: Flags) -> dict[str, Any]:
    bf16, fp16 = flags.has("--bf16"), flags.has("--fp16")
    if bf16 and fp16:
        raise InputError("give --bf16 or --fp16, not both.", "dtype")
    if not flags.has("--accumulate-allreduce-grads-in-fp32") and fp16:
        flags.notes.append("Gradients are priced in fp32; this run keeps them in fp16 as well.")
    kept = [flags.text(f"--{owner}main-grads-dtype") for owner in ("", "megatron-fsdp-")]
    narrow = flags.has("--grad-reduce-in-bf16") or "bf16" in kept
    fp8 = bool(flags.text("--fp8-format")) | flags.has("--fp8-hybrid", "--fp8-e4m3")
    if fp8 and not bf16:
        flags.cannot_price("FP8 matmuls without --bf16", "--fp8-format")
    return {
        "dtype": "bf16" if bf16 else "fp16" if fp16 else "fp32",
        "grad_dtype": "bf16" if narrow and bf16 else None,
        "fp8": (fp8 and bf16) or None,
    }


def _zero(flags: Flags) -> int:
    distributed = flags.has("--use-distributed-optimizer")
    if flags.has("--use-torch-fsdp2"):
        return 2 if flags.has("--torch-fsdp2-no-reshard-after-forward") else 3
    if flags.has("--use-megatron-fsdp", "--use-custom-fsdp"):
        strategy = flags.choice("--data-parallel-sharding-strategy", *_SHARDING)
        return _SHARDING[strategy or "optim_grads_params"]
    return int(flags.choice("--zero-stage", *"0123") or 0) or int(distributed)


def _attention(flags: Flags, dtype: str, cp: int) -> dict[str, Any]:
    backend = flags.choice("--attention-backend", "flash", "fused", "auto", "unfused", "local")
    plain_layers = flags.has("--use-legacy-models") | (flags.text("--transformer-impl") == "local")
    asked_for = flags.has("--use-flash-attn") or backend in ("flash", "fused")
    flags.has("--use-mcore-models")
    # Transformer Engine picks a fused kernel by itself, but has none for fp32.
    fused = backend not in ("unfused", "local") and (
        asked_for or not (plain_layers or dtype == "fp32")
    )
    if dtype == "fp32" and not fused and backend in (None, "auto"):
        flags.notes.append("Attention is priced unfused: the fused kernels need --bf16 or --fp16.")
    exchanges = set(flags.texts("--cp-comm-type")) or {"p2p"}
    flags.asked.add("--hierarchical-context-parallel-sizes")
    if cp == 1:
        return {"flash_attention": fused}
    if exchanges not in ({"p2p"}, {"a2a"}):
        used = " ".join(sorted(exchanges))[:80]
        flags.cannot_price("exchanges but a ring or all-to-all", f"--cp-comm-type {used}")
    if exchanges != {"a2a"} and not fused:
        flags.cannot_price("a ring of unfused attention", "--context-parallel-size")
    if exchanges == {"a2a"}:
        return {"flash_attention": fused, "cp_exchange": "all_to_all"}
    return {"flash_attention": True}


def read_recompute(flags: Flags, model: Mapping[str, Any], most_layers: int) -> dict[str, Any]:
    granularity = flags.choice("--recompute-granularity", "selective", "full")
    # The flags had other names before 2022.
    method = flags.choice("--recompute-method", "uniform", "block") or flags.choice(
        "--activations-checkpoint-method", "uniform", "block"
    )
    names = ("--recompute", "--activations-checkpoint", "--checkpoint")
    counts = [flags.count(f"{name}-num-layers", least=0) for name in names]
    count = next((count for count in counts if count is not None), 1)
    if flags.has("--checkpoint-activations") or flags.peek("--activations-checkpoint-method"):
        granularity = "full"
    if flags.has("--recompute-activations"):
        granularity = "selective"
    modules = flags.texts("--recompute-modules") or ["core_attn"]
    modules = modules * (granularity == "selective") + ["moe"] * flags.has("--moe-layer-recompute")
    if granularity != "full":
        return {"recompute": _parts(flags, modules, model)}
    if method == "block":
        return {"recompute": "full", "recompute_layers": count if count < most_layers else None}
    if count > 1:
        flags.cannot_price(
            "layers that are recomputed in groups", f"--recompute-num-layers {count}"
        )
    return {"recompute": "full"}


def _parts(flags: Flags, modules: list[str], model: Mapping[str, Any]) -> object:
    routed = bool(model.get("experts"))
    dense = not routed or bool(model.get("dense_layers") or model.get("expert_layers"))
    idle = {"mlp": not dense, "moe": not routed}
    idle["mla_up_proj"] = "core_attn" in modules or not model.get("kv_latent")
    idle |= dict.fromkeys(("moe_act", "shared_experts"), "moe" in modules or not routed)
    used = [module for module in dict.fromkeys(modules) if not idle.get(module)]
    if others := " ".join(module for module in used if module not in _PARTS):
        flags.cannot_price("recomputation of smaller parts", f"--recompute-modules {others[:80]}")
    parts = [_PARTS[module] for module in used if module in _PARTS]
    return "selective" if parts == ["attention"] and len(modules) == 1 else parts or None


def read_framework(
    flags: Flags, model: Mapping[str, Any], keys: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Return how the run's software differs from the framework `megatron`, if it does."""
    usual, gated = load_framework(DEFAULT_FRAMEWORK), model["gated_mlp"]
    positions = model["positions"] or ("rotary" if gated else "learned")
    routed = bool(model.get("experts"))
    plain_gelu, plain_swiglu = map(flags.has, ("--no-bias-gelu-fusion", "--no-bias-swiglu-fusion"))
    unfused = {
        "loss": not flags.has("--cross-entropy-loss-fusion"),
        "activation": plain_swiglu if gated else plain_gelu and model["mlp_bias"],
        "residual": flags.has("--no-bias-dropout-fusion"),
        "rotary": flags.has("--no-rope-fusion") and positions == "rotary",
        "permute": not flags.has("--moe-permute-fusion") and routed,
    }
    flexible = flags.text("--moe-token-dispatcher-type") == "flex"
    flags.asked |= {"--moe-flex-dispatcher-backend", "--moe-enable-deepep"}
    flags.has("--moe-grouped-gemm")  # The default since 0.21.
    if flags.has("--no-moe-grouped-gemm") and routed:
        flags.notes.append("The experts are priced with grouped matmuls, which this run lacks.")
    gathers_ahead = flags.has("--overlap-param-gather") and (keys["zero"] or 0) < 2
    own: dict[str, Any] = {
        "fused": tuple(op for op in usual.fused if not unfused.get(op)),
        "assumes_dropout": positions != "learned" or model["dropout"] > 0,
        "attention_kernel": "portable" if flags.peek("--attention-backend") == "flash" else "tuned",
        "dispatch": "per_node" if flexible or not routed else "per_expert",
        "overlaps_weight_gather": gathers_ahead,
        "overlaps_across_stages": gathers_ahead,
        "master_remainders": flags.has("--use-precision-aware-optimizer"),
        "fp8_weight_bytes": 0 if flags.has("--fp8-param-gather") else usual.fp8_weight_bytes,
    }
    changed = {key: value for key, value in own.items() if value != getattr(usual, key)}
    if "fused" in changed:
        changed["fused"] = list(changed["fused"])
    return {"base": DEFAULT_FRAMEWORK, **changed} if changed else None
