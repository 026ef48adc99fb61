"""The keys of a Hugging Face `config.json` that describe a model's experts."""

from typing import Any

from pipeloom.executor.models.experts.names import Family, family_of
from pipeloom.simulator.spec.models.experts import ExpertMlp
from pipeloom.simulator.spec.models.model import Model

_CLASSES: dict[Family, str] = {
    "mixtral": "Mixtral",
    "qwen2_moe": "Qwen2Moe",
    "qwen3_moe": "Qwen3Moe",
    "deepseek_v2": "DeepseekV2",
    "deepseek_v3": "DeepseekV3",
}


def expert_config(model: Model) -> dict[str, Any]:
    """Return the keys to lay over those that every Llama-style config has."""
    family, mlps = family_of(model), [layer.mlp for layer in model.layer_specs]
    spec = next(mlp for mlp in mlps if isinstance(mlp, ExpertMlp))
    config: dict[str, Any] = {
        "model_type": family,
        "architectures": [f"{_CLASSES[family]}ForCausalLM"],
        "num_experts_per_tok": spec.experts_per_token,
    }
    if family == "mixtral":
        return config | {
            "num_local_experts": spec.experts,
            "intermediate_size": spec.ffn_hidden,
            "sliding_window": model.sliding_window,
        }
    config |= {"moe_intermediate_size": spec.ffn_hidden, "norm_topk_prob": spec.router.normalized}
    if family == "qwen2_moe":
        config |= {
            "qkv_bias": model.qkv_bias,
            "shared_expert_intermediate_size": spec.shared_ffn_hidden,
        }
    else:
        config["attention_bias"] = model.qkv_bias
    if family in ("qwen2_moe", "qwen3_moe"):
        dense = [index for index, mlp in enumerate(mlps) if mlp != spec]
        return config | {"num_experts": spec.experts, "mlp_only_layers": dense}
    if family == "deepseek_v2":
        config["topk_method"] = "group_limited_greedy" if spec.router.groups > 1 else "greedy"
    return config | {
        "n_routed_experts": spec.experts,
        "n_shared_experts": spec.shared_ffn_hidden // spec.ffn_hidden,
        "first_k_dense_replace": mlps.index(spec),
        "routed_scaling_factor": spec.router.scale,
        "n_group": spec.router.groups,
        "topk_group": spec.router.groups_per_token,
    }
