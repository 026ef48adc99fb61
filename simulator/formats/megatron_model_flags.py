"""A model's architecture as Megatron-LM flags."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby

from pipeloom.simulator.spec.models.experts import ExpertMlp
from pipeloom.simulator.spec.models.layers import LatentAttention
from pipeloom.simulator.spec.models.model import Model

_YARN_CONTEXT = 4096  # Megatron's default.


def model_flags(model: Model) -> Iterator[str]:
    yield f"--num-layers {model.layers}"
    yield f"--hidden-size {model.hidden}"
    yield f"--ffn-hidden-size {model.ffn_hidden}"
    yield f"--num-attention-heads {model.heads}"
    attention = model.layer_specs[0].attention
    if isinstance(attention, LatentAttention):
        yield from _latent_attention(model, attention)
    else:
        yield from _attention(model)
    yield from _positions(model)
    yield from _layer_style(model)
    yield from _experts(model)


def _attention(model: Model) -> Iterator[str]:
    if model.kv_heads != model.heads:
        yield "--group-query-attention"
        yield f"--num-query-groups {model.kv_heads}"
    if model.head_dim * model.heads != model.hidden:
        yield f"--kv-channels {model.head_dim}"
    if model.qk_norm:
        yield "--qk-layernorm"
    if model.attention_sinks:
        yield "--softmax-type learnable"
    if model.sliding_window:
        yield f"--window-size {model.sliding_window - 1},0"  # Tokens before and after the query.
    if model.full_attention_layers:
        has_window = (layer.window is not None for layer in model.list_layers())
        yield f"--window-attn-skip-freq {_pattern(has_window)}"


def _latent_attention(model: Model, attention: LatentAttention) -> Iterator[str]:
    yield "--multi-latent-attention"
    if attention.q_latent:
        yield f"--q-lora-rank {attention.q_latent}"
    yield f"--kv-lora-rank {attention.kv_latent}"
    yield f"--qk-head-dim {attention.head_dim - attention.rotary.dim}"
    yield f"--qk-pos-emb-head-dim {attention.rotary.dim}"
    yield f"--v-head-dim {attention.v_head_dim}"
    if model.hidden % model.heads:
        yield f"--kv-channels {attention.v_head_dim}"  # Unread here, but validated.
    yield "--qk-layernorm"  # The latents' norms.
    if attention.latent_norm.eps != model.norm_eps:
        yield f"--attention-latent-norm-epsilon {attention.latent_norm.eps}"
    if yarn := model.yarn:  # Otherwise Megatron's YaRN has the factor 1, and changes nothing.
        yield "--rope-type yarn"
        yield f"--rotary-scaling-factor {yarn.factor}"
        if yarn.original_context != _YARN_CONTEXT:
            yield f"--original-max-position-embeddings {yarn.original_context}"
        if yarn.mscale_all_dim:
            yield f"--mscale {yarn.mscale}"
            yield f"--mscale-all-dim {yarn.mscale_all_dim}"


def _positions(model: Model) -> Iterator[str]:
    if model.positions == "none":
        yield "--position-embedding-type none"
    elif not model.learned_positions:
        yield "--position-embedding-type rope"
        yield f"--rotary-base {model.rope_theta:.0f}"
    if model.rotary_dim:
        share = model.rotary_dim / model.head_dim
        is_short = int(model.head_dim * share) < model.rotary_dim  # Megatron rounds down.
        yield f"--rotary-percent {math.nextafter(share, 1) if is_short else share}"
    if model.rope_scaling:
        yield "--use-rope-scaling"
        yield f"--rope-scaling-factor {model.rope_scaling.factor}"


def _layer_style(model: Model) -> Iterator[str]:
    if model.gated_mlp:
        yield "--swiglu"
    if model.norm.kind == "rms_norm":
        yield "--normalization RMSNorm"
    yield f"--norm-epsilon {model.norm_eps}"
    if not model.mlp_bias:
        yield "--disable-bias-linear"
    if model.qkv_bias and not model.mlp_bias:
        yield "--add-qkv-bias"
    if not model.tied_embeddings:
        yield "--untie-embeddings-and-output-weights"
    if model.mtp_layers:
        yield f"--mtp-num-layers {model.mtp_layers}"


def _experts(model: Model) -> Iterator[str]:
    mlps = [layer.mlp for layer in model.list_layers()]
    experts = next((mlp for mlp in mlps if isinstance(mlp, ExpertMlp)), None)
    if experts is None:
        return
    yield f"--num-experts {experts.experts}"
    yield f"--moe-router-topk {experts.experts_per_token}"
    yield f"--moe-ffn-hidden-size {experts.ffn_hidden}"
    if len(set(mlps)) > 1:
        yield f"--moe-layer-freq {_pattern(mlp == experts for mlp in mlps)}"
    if experts.shared_ffn_hidden:
        yield f"--moe-shared-expert-intermediate-size {experts.shared_ffn_hidden}"
    if experts.shared_gate:
        yield "--moe-shared-expert-gate"
    router = experts.router
    if router.scores == "sigmoid":
        yield "--moe-router-score-function sigmoid"
        yield "--moe-router-enable-expert-bias"
    elif not router.normalized:
        yield "--moe-router-pre-softmax"
    if router.scale != 1:
        yield f"--moe-router-topk-scaling-factor {router.scale}"
    if router.groups > 1:
        yield f"--moe-router-num-groups {router.groups}"
        yield f"--moe-router-group-topk {router.groups_per_token}"


def _pattern(by_layer: Iterable[bool]) -> str:
    """Return Megatron's list of a 0 or 1 for each layer, quoted: '([0]*3+[1]*58)'."""
    runs = (f"[{int(value)}]*{len(list(run))}" for value, run in groupby(by_layer))
    return f"'({'+'.join(runs)})'"
