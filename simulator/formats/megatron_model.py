"""The architecture that Megatron's flags describe."""

import re
from typing import Any

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.formats.megatron_flags import Flags
from pipeloom.simulator.formats.megatron_layout import layers_in_pattern
from pipeloom.simulator.formats.megatron_unread import refuse_misspelt
from pipeloom.simulator.spec.framework_limits import MEGATRON_ROPE_SCALING

_DEFAULT_DROPOUT = 0.1
_POSITIONS = {"learned_absolute": "learned", "none": "none"}
_POSITIONS |= dict.fromkeys(("rope", "yarn", "mrope"), "rotary")


def read_model(flags: Flags) -> dict[str, Any]:
    """Return the keys of an inline model, but for its vocabulary."""
    layers = _hybrid_layers(flags) or required_count(flags, "--num-layers", "--encoder-num-layers")
    hidden, swiglu = required_count(flags, "--hidden-size"), flags.has("--swiglu")
    heads = required_count(flags, "--num-attention-heads")
    gated = flags.has("--quick-geglu", "--geglu") or swiglu
    biased = not flags.has("--disable-bias-linear")
    flags.has("--squared-relu", "--openai-gelu")  # They cost what GELU does.
    usual_ffn = hidden // 24 * 64 if swiglu else 4 * hidden if gated else None
    rms = flags.choice("--normalization", "LayerNorm", "RMSNorm") == "RMSNorm"
    latent = flags.has("--multi-latent-attention")
    positions = _positions(flags, latent)
    attention = _latent(flags) if latent else _grouped(flags, hidden // heads, biased, positions)
    return {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "ffn_hidden": flags.count("--ffn-hidden-size") or usual_ffn,
        "gated_mlp": gated,
        "tied_embeddings": not flags.has("--untie-embeddings-and-output-weights"),
        "context": flags.count("--max-position-embeddings"),
        "qkv_bias": biased,
        "out_bias": biased,
        "mlp_bias": biased,
        "norm_eps": flags.amount("--norm-epsilon", flags.amount("--layernorm-epsilon", 1e-5)),
        # A gated MLP implies RMSNorm and rotary positions, and a plain one their older forms.
        "norm_kind": None if rms == gated else "rms_norm" if rms else "layer_norm",
        "positions": None if positions == ("rotary" if gated else "learned") else positions,
        "rope_theta": flags.amount("--rotary-base", 10_000.0),
        "dropout": _dropout(flags, positions),
        "mtp_layers": flags.count("--mtp-num-layers", least=0) or None,
        **attention,
        **_window(flags, layers),
        **_experts(flags, layers),
    }


def required_count(flags: Flags, *names: str) -> int:
    for name in names:
        if count := flags.count(name):
            return count
    refuse_misspelt(flags)
    raise InputError(" ".join([f"{names[0]} is missing from the Megatron flags.", *flags.notes]))


def _hybrid_layers(flags: Flags) -> int:
    """A hybrid model's pattern stands in for --num-layers."""
    pattern = "" if "--num-layers" in flags.values else flags.peek("--hybrid-layer-pattern")
    return len(pattern.partition("/")[0].replace("|", ""))


def _positions(flags: Flags, latent: bool) -> str:
    kind = flags.choice("--position-embedding-type", *_POSITIONS)
    rotary, without = map(
        flags.has, ("--use-rotary-position-embeddings", "--no-position-embedding")
    )
    if rotary or latent:
        return "rotary"
    if kind is None and flags.peek("--position-embedding-type"):
        return "none"
    positions = _POSITIONS[kind or "learned_absolute"]
    return "none" if without and positions == "learned" else positions


def _grouped(flags: Flags, usual_head_dim: int, biased: bool, positions: str) -> dict[str, Any]:
    head_dim, groups = flags.count("--kv-channels"), flags.count("--num-query-groups")
    share = flags.amount("--rotary-percent", 1.0)
    is_partial = positions == "rotary" and 0 < share < 1
    softmax = flags.choice("--softmax-type", "vanilla", "off-by-one", "learnable")
    keys: dict[str, Any] = {
        # Without the switch, Megatron does not read the number of groups.
        "kv_heads": (groups or 1) if flags.has("--group-query-attention") else None,
        "head_dim": head_dim,
        "qkv_bias": flags.has("--add-qkv-bias") or biased,
        "qk_norm": flags.has("--qk-layernorm"),
        "rotary_dim": int((head_dim or usual_head_dim) * share) if is_partial else None,
        "attention_sinks": softmax == "learnable" or None,
    }
    if groups and groups > 1 and not keys["kv_heads"] and "--world-size" not in flags.values:
        flags.notes.append("Without --group-query-attention, Megatron ignores --num-query-groups.")
    if flags.has("--use-rope-scaling"):
        factor = flags.amount("--rope-scaling-factor", 8.0)
        keys["rope_scaling"] = {"factor": factor, **MEGATRON_ROPE_SCALING}
    return keys


def _latent(flags: Flags) -> dict[str, Any]:
    flags.has("--qk-layernorm")  # The latents' norms, which are always priced.
    flags.asked.add("--attention-latent-norm-epsilon")
    keys: dict[str, Any] = {
        "q_latent": flags.count("--q-lora-rank"),
        "kv_latent": flags.count("--kv-lora-rank") or 32,
        "qk_nope_dim": flags.count("--qk-head-dim") or 128,
        "qk_rope_dim": flags.count("--qk-pos-emb-head-dim") or 64,
        "v_head_dim": flags.count("--v-head-dim") or 128,
    }
    factor = flags.amount("--rotary-scaling-factor", 1.0)
    if flags.choice("--rope-type", "rope", "yarn") != "rope" and factor > 1:
        keys["yarn"] = {
            "factor": factor,
            "original_context": flags.count("--original-max-position-embeddings") or 4096,
            "mscale": flags.amount("--mscale", 1.0) or None,
            "mscale_all_dim": flags.amount("--mscale-all-dim", 0.0) or None,
        }
    return keys


def _experts(flags: Flags, layers: int) -> dict[str, Any]:
    experts = flags.count("--num-experts", least=0) or 0
    if experts <= 1:
        return {}
    frequency = flags.text("--moe-layer-freq") or "1"
    routed = layers_in_pattern("--moe-layer-freq", frequency, layers, lambda at, n: at % n == 0)
    if not routed:
        return {}
    are_last = len(routed) == layers - routed[0]
    shared = flags.count("--moe-shared-expert-intermediate-size", least=0) or None
    sigmoid = flags.text("--moe-router-score-function") not in (None, "softmax")
    groups, best = map(flags.count, ("--moe-router-num-groups", "--moe-router-group-topk"))
    flags.has("--moe-router-enable-expert-bias")
    return {
        "experts": experts,
        "experts_per_token": flags.count("--moe-router-topk") or 2,
        "expert_ffn_hidden": flags.count("--moe-ffn-hidden-size"),
        "dense_layers": routed[0] or None if are_last else None,
        "expert_layers": None if are_last else routed,
        "shared_ffn_hidden": shared,
        "shared_expert_gate": (flags.has("--moe-shared-expert-gate") and bool(shared)) or None,
        "router_scores": "sigmoid" if sigmoid else None,
        "router_unnormalized": (flags.has("--moe-router-pre-softmax") and not sigmoid) or None,
        "router_scale": flags.amount("--moe-router-topk-scaling-factor", 0.0) or None,
        **({"router_groups": groups, "router_groups_per_token": best} if groups and best else {}),
    }


def _window(flags: Flags, layers: int) -> dict[str, Any]:
    window = flags.text("--window-size")
    if window is None:
        return {}
    if not (causal := re.fullmatch(r"[(\[]?([0-9]{1,9}),_?0[)\]]?", window)):
        flags.cannot_price("windows unlike 4095,0", f"--window-size {window[:40]}")
        return {}
    keys: dict[str, Any] = {"sliding_window": int(causal[1]) + 1}
    if pattern := flags.text(name := "--window-attn-skip-freq"):
        windowed = set(layers_in_pattern(name, pattern, layers, lambda at, n: (at + 1) % n != 0))
        keys["full_attention_layers"] = [at for at in range(layers) if at not in windowed] or None
    return keys


def _dropout(flags: Flags, positions: str) -> float:
    attention, hidden = (
        flags.amount(f"--{at}-dropout", _DEFAULT_DROPOUT) for at in ("attention", "hidden")
    )
    if positions != "learned":
        if attention:
            flags.notes.append("Attention's dropout is priced only beside learned positions.")
        return hidden
    if attention != hidden:
        flags.notes.append(
            f"Attention and hidden dropout are both priced at {max(attention, hidden):g}."
        )
    return max(attention, hidden)
