"""The keys of a Hugging Face config that describe latent attention."""

from typing import Any

from pipeloom.simulator.spec.models.model import Model


def latent_config(model: Model) -> dict[str, Any]:
    """Return the keys that DeepSeek's families add to Llama's, or replace."""
    config: dict[str, Any] = {
        "q_lora_rank": model.q_latent,
        "kv_lora_rank": model.kv_latent,
        "qk_nope_head_dim": model.qk_nope_dim,
        "qk_rope_head_dim": model.qk_rope_dim,
        "v_head_dim": model.v_head_dim,
        "head_dim": model.qk_rope_dim,  # `transformers` sizes its rotary table by this.
        "attention_bias": model.qkv_bias,
        "rope_interleave": not model.rope_halves,
        "num_nextn_predict_layers": 0,
    }
    if yarn := model.yarn:
        config["rope_scaling"] = {
            "type": "yarn",
            "original_max_position_embeddings": yarn.original_context,
            **yarn.model_dump(exclude={"original_context"}, exclude_none=True),
        }
    return config
