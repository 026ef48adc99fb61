"""The names of the ops, which the cost model, device files, plans and the executor share."""

from typing import get_args

from pipeloom.simulator.spec.mesh import CollectiveKind

_WITH_WEIGHTS = (
    "qkv_proj",
    "out_proj",
    "up_proj",
    "down_proj",
    "lm_head",
    "router",
    "expert_up_proj",
    "expert_down_proj",
    "q_proj",
    "q_down_proj",
    "q_up_proj",
    "kv_down_proj",
    "kv_up_proj",
    "mtp_proj",
    "lora",
)
_WITHOUT_WEIGHT_OP = (
    "attention_norm",
    "qk_norm",
    "rotary",
    "attention",
    "attention_scores",
    "softmax",
    "attention_dropout",
    "attention_values",
    "attention_residual",
    "mlp_norm",
    "activation",
    "route",
    "permute",
    "expert_sort",
    "expert_activation",
    "expert_unsort",
    "unpermute",
    "mlp_residual",
    "final_norm",
    "attention_post_norm",
    "mlp_post_norm",
    "q_latent_norm",
    "kv_latent_norm",
    "ring_own_attention",
    "ring_attention",
    "ring_merge",
    "heads_reorder",
    "mtp_embedding_norm",
    "mtp_hidden_norm",
    "loss",
)
_LOOKUPS = ("embedding", "positions")
OP_NAMES = (
    *(name + suffix for name in _WITH_WEIGHTS for suffix in ("", "_grad", "_weight_grad")),
    *(name + suffix for name in _WITHOUT_WEIGHT_OP for suffix in ("", "_grad")),
    *(name + suffix for name in _LOOKUPS for suffix in ("", "_weight_grad")),
    *get_args(CollectiveKind),
)
