"""What Megatron-LM cannot run, and the switches that it sets itself. From megatron-core 0.21."""

from collections.abc import Iterator

from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.yarn import Yarn
from pipeloom.simulator.spec.setup import Setup

# Megatron takes the factor of Llama 3's rotary scaling as a flag, and fixes the rest.
MEGATRON_ROPE_SCALING = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_context": 8192}
_FIXED_IN_YARN = ("beta_fast", "beta_slow", "truncate", "attention_factor")
_KEYS_WITHOUT_FLAG = (
    "norm_placement",
    "parallel_attention",
    "qk_norm_across_heads",
    "rope_halves",
    "extra_parameters",
)
_NOT_WITH_LATENTS = ("qkv_bias", "rope_scaling", "sliding_window", "norm_kind")


def obstacles(setup: Setup) -> Iterator[str]:
    if setup.model is None:
        yield "Megatron needs a model, and this scenario has none. Set model."
        return
    yield from _model_obstacles(setup.model)
    if setup.model.kv_latent:
        yield from _latent_obstacles(setup.model)
    if setup.model.experts:
        yield from _expert_obstacles(setup, setup.model)
    yield from _switch_obstacles(setup)
    yield from _context_obstacles(setup, setup.model)
    yield from _ep_overlap_obstacles(setup)
    yield from _interleaving_obstacles(setup)


def switches(setup: Setup) -> Iterator[tuple[str, object, str]]:
    if setup.pp > 1 and setup.virtual_stages == 1:
        yield "p2p_overlap", False, "overlaps transfers only when it interleaves"
    if setup.tp > 1 and setup.tp_overlap == "none":
        yield "tp_overlap", "weight_grad", "always reduces an input gradient under the weight's"
    if setup.tp > 1 and setup.pp > 1 and not setup.sequence_parallel:
        yield "scatter_gather", False, "sends a whole activation from every peer"
    if setup.dtype == "fp32":
        yield "flash_attention", False, "fuses attention only in 16 bits"
    if uses_fsdp(setup):
        yield "dp_overlap", True, "always overlaps FSDP's collectives"
    elif setup.zero == 2:
        yield "zero", 1, "reduces once a step under a pipeline only by its distributed optimizer"


def uses_fsdp(setup: Setup) -> bool:
    """Stage 2 under a pipeline reduces once a step, as the distributed optimizer does."""
    return setup.zero == 3 or (setup.zero == 2 and setup.pp == 1)


def _model_obstacles(model: Model) -> Iterator[str]:
    lacked = [*model.priced_only, *(key for key in _KEYS_WITHOUT_FLAG if getattr(model, key))]
    if lacked:
        yield f"the Megatron flags would leave out the model's {', '.join(lacked)}."
    if model.notes:
        yield f"the Megatron flags would leave out part of the model: {' '.join(model.notes)}"
    if model.out_bias != model.mlp_bias or (model.mlp_bias and not model.qkv_bias):
        yield "Megatron puts a bias on every linear layer, on none, or on the qkv projection alone."
    for key, fixed in MEGATRON_ROPE_SCALING.items():
        if model.rope_scaling and getattr(model.rope_scaling, key) != fixed:
            yield f"Megatron has no flag for rope_scaling.{key}; it is always {fixed:g}."
    if model.qk_norm and model.norm.kind != "rms_norm":
        yield "Megatron's qk_norm is of the layers' kind, and this model's is an RMSNorm."
    if model.mtp_layers and model.learned_positions:
        yield "Megatron runs mtp_layers only without learned positions."


def _latent_obstacles(model: Model) -> Iterator[str]:
    for key in _NOT_WITH_LATENTS:
        if getattr(model, key):
            yield f"Megatron's latent attention does not take the model's {key}."
    if yarn := model.yarn:
        for key in _FIXED_IN_YARN:
            if getattr(yarn, key) != Yarn.model_fields[key].default:
                yield f"Megatron has no flag for yarn.{key} in latent attention."
        if yarn.mscale_all_dim and not yarn.mscale:
            yield "Megatron takes yarn.mscale_all_dim only with yarn.mscale."


def _expert_obstacles(setup: Setup, model: Model) -> Iterator[str]:
    is_single = model.experts_per_token == 1
    if is_single and not model.router_unnormalized:
        yield (
            "Megatron weighs a token's only expert by its score as it is. Set the model's "
            "router_unnormalized."
        )
    if model.router_scores == "sigmoid" and model.router_unnormalized and not is_single:
        yield "Megatron always normalizes sigmoid scores, so it lacks router_unnormalized here."
    groups, chosen = model.router_groups or 1, model.router_groups_per_token or 1
    if (model.experts or 0) % groups or chosen > min(groups, model.experts_per_token or 1):
        yield (
            "Megatron needs router_groups to divide the experts, and router_groups_per_token to "
            "be at most router_groups and experts_per_token."
        )
    if setup.tp > 1 and not setup.sequence_parallel:
        yield "Megatron trains experts under tp only with sequence_parallel. Turn it on."
    if model.mlp_bias and (setup.expert_tp or setup.tp) > 1:
        yield "Megatron does not shard experts that have a bias. Use expert_tp: 1."


def _switch_obstacles(setup: Setup) -> Iterator[str]:
    if setup.lora_rank:
        yield "Megatron-LM has no flags for LoRA. Remove lora_rank, or use `pipeloom run`."
    if setup.compile:
        yield "Megatron has no flag that runs the layers under torch.compile. Remove compile."
    if setup.tp > 1 and setup.tp_overlap == "pipelined" and not setup.sequence_parallel:
        yield "Megatron runs tp_overlap: pipelined only with sequence_parallel. Turn it on."
    if setup.fp32_residual and setup.dtype == "fp32":
        yield "Megatron takes fp32_residual only with bf16 or fp16. Remove it."
    if setup.grad_dtype == "bf16" and setup.dtype != "bf16":
        yield f"Megatron keeps grad_dtype: bf16 only beside dtype: bf16, not {setup.dtype}."
    if isinstance(counts := setup.recompute_layers, tuple):
        most = max(counts)
        split = setup.layer_split if isinstance(setup.layer_split, tuple) else [most] * len(counts)
        if any(count < min(most, layers) for count, layers in zip(counts, split)):
            yield f"Megatron takes one number for all stages. Use recompute_layers: {most}."


def _context_obstacles(setup: Setup, model: Model) -> Iterator[str]:
    if setup.cp == 1:
        return
    spans = (layer.attended(setup.seq_len) for layer in model.layer_specs.distinct)
    if setup.cp_exchange == "ring" and min(spans) < setup.seq_len:
        yield "Megatron's ring does not run sliding windows. Use cp_exchange: all_to_all."
    if setup.cp_exchange == "ring" and model.attention_sinks:
        yield "Megatron's ring does not run attention_sinks. Use cp_exchange: all_to_all."
    if not setup.flash_attention or setup.dtype == "fp32":
        yield "Megatron runs cp only with flash_attention, in bf16 or fp16."


def _ep_overlap_obstacles(setup: Setup) -> Iterator[str]:
    if not setup.ep_overlap:
        return
    if setup.pp > 1 and setup.schedule == "1F1B":
        yield "Megatron runs ep_overlap under a pipeline only with schedule: Interleaved1F1B."
    if setup.dtype == "fp32":
        yield "Megatron runs ep_overlap only in bf16 or fp16."
    if setup.recompute == "full" or "experts" in setup.recompute:
        yield (
            "the Megatron export does not combine ep_overlap with recomputed experts or whole "
            "layers. Give recompute other parts, such as attention,norms."
        )


def _interleaving_obstacles(setup: Setup) -> Iterator[str]:
    if setup.schedule == "1F1B":
        return
    if min(setup.pp, setup.virtual_stages) < 2:
        yield "Megatron interleaves only with pp and virtual_stages of at least 2. Use 1F1B."
    if setup.pp == 2 and not setup.p2p_overlap:
        yield "Megatron interleaves without p2p_overlap only on more than 2 ranks. Turn it on."
    if setup.micro_batches % setup.pp:
        yield (
            f"Megatron interleaves in groups of pp micro-batches, and {setup.micro_batches} is "
            f"not a multiple of {setup.pp}."
        )
