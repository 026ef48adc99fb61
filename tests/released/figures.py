"""Seeded scenarios and runs, and the figures that a release gave for them."""

import random
from zlib import crc32

from pipeloom.simulator import InputError, Scenario, simulate, simulate_inference
from tests.released.interface import flags_of, printed

_SCHEDULES = {
    **dict.fromkeys(("FThenB", "1F1B", "Eager1F1B", "ZBH1", "ZBH2"), (1,)),
    **dict.fromkeys(("Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble"), (2, 3)),
    **dict.fromkeys(("ZBV", "VHalf", "DualPipeV"), (2,)),
}
_ODD = {"layers": 13, "hidden": 1536, "heads": 24, "vocab": 50_257, "context": 4096}
_MODELS = (
    *("gpt2-medium", "gpt3-6.7b", "llama2-13b", "llama3-1b", "llama3-8b", "qwen3-4b"),
    _ODD | {"dropout": 0.1, "tied_embeddings": False},
    _ODD | {"gated_mlp": True, "kv_heads": 8, "sliding_window": 300, "qkv_bias": True},
)
_SWITCHES = {
    "sequence_parallel": 0.4,
    "fp32_residual": 0.15,
    "flash_attention": 0.8,
    "p2p_overlap": 0.7,
    "dp_overlap": 0.7,
    "scatter_gather": 0.7,
}
DEVICES = ("a100-80gb", "h100", "b200", "v100", "cpu")

_TINY = {"device": "cpu", "seq_len": 12, "global_batch_size": 6, "steps": 3, "seed": 5}
RUNS = (
    _TINY | {"model": "tiny", "pp": 2, "schedule": "ZBH1", "recompute": "full"},
    _TINY | {"model": "tiny-llama", "tp": 2, "sequence_parallel": "true", "tp_overlap": "best"},
    _TINY | {"model": "tiny-llama", "dp": 2, "zero": 1},
)


def random_scenario(dice):
    schedule, pp = dice.choice(list(_SCHEDULES)), dice.choice((1, 2, 2, 3, 4))
    keys = {"schedule": schedule, "pp": pp, "virtual_stages": dice.choice(_SCHEDULES[schedule])}
    keys["micro_batches"] = dice.choice((2 * pp, 3 * pp, 2 * pp + 1))
    if dice.random() < 0.2:
        keys[dice.choice(("slow_ranks", "slow_links"))] = {0: 1.3}
    if dice.random() < 0.15:
        names = ("forward_ms", "backward_input_ms", "backward_weight_ms", "p2p_ms", "optimizer_ms")
        costs = {name: dice.randint(1, 30) / 10 for name in (*names, "activation_gib")}
        return keys | {"costs": costs}
    keys |= {
        "model": dice.choice(_MODELS),
        "device": dice.choice(DEVICES),
        "tp": dice.choice((1, 2, 2, 4, 8)),
        "dp": dice.choice((1, 1, 2, 3, 16)),
        "seq_len": dice.choice((520, 1024)),
        "micro_batch_size": dice.choice((1, 1, 3)),
    }
    if dice.random() < 0.08:
        kept = {key: keys[key] for key in ("model", "device", "pp", "tp", "micro_batch_size")}
        return kept | {"mode": "inference", "prompt_len": 300, "new_tokens": 5}
    keys |= {key: dice.random() < chance for key, chance in _SWITCHES.items()}
    return keys | {
        "gpus_per_node": dice.choice((8, 8, 4, 6)),
        "zero": dice.choice((0, 1)),
        "recompute": dice.choice(("none", "none", "selective", "full")),
        "layer_split": dice.choice(("balanced", "balanced", "even")),
        "tp_overlap": dice.choice(("none", "weight_grad", "weight_grad", "paddle", "best")),
    }


def seeded_scenarios(count, devices):
    """Return scenarios that can be simulated."""
    dice, found = random.Random(0), []
    while len(found) < count:
        try:
            figures_of(keys := random_scenario(dice), devices)
        except InputError:
            continue
        found.append(keys)
    return found


def figures_of(keys, devices):
    """`devices` are the release's presets as device files, so that a preset may be fitted anew."""
    scenario = Scenario(**keys | ({"device": devices[keys["device"]]} if "device" in keys else {}))
    if scenario.mode == "inference":
        document = simulate_inference(scenario).to_dict()
        return {key: document[key] for key in ("tokens_per_s", "peak_memory_gib")}
    result = simulate(scenario)
    return {
        "step_ms": result.step_ms,
        "peak_memory_gib": result.peak_memory_gib,
        "layer_split": result.layer_split,
        "jobs_crc32": crc32(repr(result.jobs).encode()),
        "pairs": len(result.plan.pairs),
    }


def trained(folder, keys):
    return printed(folder, "run", *flags_of(keys), "--no-profile", "--verify")
