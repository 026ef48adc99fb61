"""Seeded scenarios with experts, context parallelism, FSDP and FP8. Some are impossible."""

import random

from pipeloom.simulator import Scenario
from pipeloom.simulator.schedules import SCHEDULES

DENSE = {"layers": 6, "hidden": 2048, "heads": 16, "vocab": 32_000, "gated_mlp": True}
EXPERTS = {"experts": 8, "experts_per_token": 2, "expert_ffn_hidden": 1024}
LATENT = {"kv_latent": 256, "qk_nope_dim": 64, "qk_rope_dim": 32, "v_head_dim": 64}
MODELS = [
    DENSE,
    DENSE | {"kv_heads": 4, "sliding_window": 512, "tied_embeddings": True},
    DENSE | {"gated_mlp": False},
    DENSE | EXPERTS,
    DENSE | EXPERTS | {"kv_heads": 8, "shared_experts": 1, "dense_layers": 1},
    DENSE | EXPERTS | LATENT | {"q_latent": 512, "dense_layers": 2, "mtp_layers": 1},
]
# For each key, its default and then other values.
DENSE_KEYS = {
    "cp": [1, 2, 4],
    "cp_exchange": ["ring", "all_to_all"],
    "zero": [0, 1, 2, 3],
    "fp8": [False, True],
    "grad_dtype": ["fp32", "bf16"],
    "compile": [False, True],
    "tp_overlap": ["weight_grad", "pipelined"],
    "recompute": ["none", "full", "selective", ["attention"], ["mlp", "norms"], ["experts"]],
    "recompute_layers": [None, 1, 0],
    "framework": ["megatron", "nemo", "torchtitan", "foundry", "pipeloom"],
    "tokens": [None, "2T"],
    "gpu_hour_price": [None, 2.5],
}
EXPERT_KEYS = {
    "ep": [1, 2, 4],
    "expert_tp": [None, 1, 2],
    "ep_overlap": [False, True],
    "expert_imbalance": [1, 1.5],
}


def random_scenario(seed):
    dice = random.Random(seed)
    model, schedule = dice.choice(MODELS), dice.choice(list(SCHEDULES))
    keys = {
        "pp": dice.choice([1, 2, 2, 3]),
        "tp": dice.choice([1, 2]),
        "dp": dice.choice([1, 4, 4, 12]),
        "micro_batches": dice.choice([1, 4, 6]),
        "sequence_parallel": dice.random() < 0.7,
        "slow_ranks": {0: dice.choice([1, 1, 1.5])},
    }
    for key, values in (DENSE_KEYS | (EXPERT_KEYS if "experts" in model else {})).items():
        keys[key] = dice.choice(values) if dice.random() < (0.9 if key == "ep" else 0.5) else None
    if keys["recompute_layers"] is not None:
        keys["recompute"] = "full"
    return Scenario(model=model, schedule=schedule, **keys)
