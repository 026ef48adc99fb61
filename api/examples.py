"""The request bodies that the OpenAPI document shows. A test sends each of them."""

from typing import Any

Examples = dict[str, tuple[str, dict[str, Any]]]  # By name: a summary, and the body.

MODELLED: Examples = {
    "model": (
        "A preset on eight GPUs",
        {"model": "llama3-8b", "device": "h100", "pp": 4, "tp": 2, "micro_batches": 16},
    ),
}
SCENARIOS: Examples = {
    **MODELLED,
    "experts": (
        "An expert model, with the days and the cost of its training",
        {
            "model": "mixtral-8x7b",
            "pp": 4,
            "dp": 8,
            "ep": 8,
            "zero": 1,
            "tokens": "2T",
            "gpu_hour_price": 2.5,
        },
    ),
    "costs": (
        "Job times given directly",
        {
            "pp": 4,
            "micro_batches": 8,
            "schedule": "Eager1F1B",
            "costs": {"forward_ms": 10, "backward_ms": 20, "p2p_ms": 2},
        },
    ),
    "inline": (
        "A small inline model that two CPU ranks can train",
        {
            "model": {"layers": 4, "hidden": 64, "heads": 4, "vocab": 256},
            "device": "cpu",
            "pp": 2,
            "seq_len": 32,
        },
    ),
}
INFERENCE: Examples = {
    "inference": (
        "Generation",
        {"mode": "inference", "model": "llama3-8b", "pp": 2, "prompt_len": 512, "new_tokens": 16},
    ),
}
SEARCHES: Examples = {
    "model": (
        "Everything open but the batch",
        {"model": "llama3-8b", "device": "h100", "global_batch_size": 16},
    ),
}
SIZES: Examples = {
    "model": (
        "The days that a trillion tokens take",
        {"model": "gpt3-1.3b", "global_batch_size": 8, "tp": 1, "pp": 1, "tokens": "1T"},
    ),
}
_LAYOUT = {"model": "llama3-8b", "pp": 4, "tp": 2}
DIFFS: Examples = {
    "recompute": ("What recomputing costs", {"a": _LAYOUT, "b": _LAYOUT | {"recompute": "full"}}),
}
CALIBRATIONS: Examples = {
    "rows": ("One measured run", {"runs": [{"scenario": _LAYOUT, "measured_step_ms": 4200}]}),
}
IMPORTS: Examples = {
    "megatron": ("An uploaded launch script", {"file": "pretrain.sh", "approximate": True}),
}
CONFIGS: Examples = {
    "gpt2": (
        "GPT-2 small",
        {
            "model_type": "gpt2",
            "n_layer": 12,
            "n_embd": 768,
            "n_head": 12,
            "n_positions": 1024,
            "vocab_size": 50257,
        },
    ),
}
RUNS: Examples = {
    "training": ("Train", {"plan_id": "5f0c9e1b7a3d2c44", "steps": 20, "lr": 0.001}),
    "fine-tuning": (
        "Train adapters on uploaded data, and keep the model",
        {"plan_id": "5f0c9e1b7a3d2c44", "data": "chats.jsonl", "lora_rank": 8, "export": True},
    ),
    "rehearsal": ("Rehearse", {"plan_id": "5f0c9e1b7a3d2c44", "steps": 5, "rehearse": True}),
}
