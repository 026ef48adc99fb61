"""A few published measurements, none of them fitted on. benchmarks/accuracy.py covers the rest."""

import pytest

from pipeloom.simulator import Scenario, simulate

MEGATRON = Scenario(layer_split="even", p2p_overlap=False, dp_overlap=False)


def gpt_on_a100(layers, hidden, heads, **keys):
    model = {"layers": layers, "hidden": hidden, "heads": heads, "vocab": 51200}
    return MEGATRON.replace(model=model, device="a100-80gb", flash_attention=False, tp=8, **keys)


def test_22b_with_selective_recomputation():
    # Korthikanti et al. (2022), Table 5.
    keys = {"recompute": "selective", "sequence_parallel": True}
    result = simulate(gpt_on_a100(48, 6144, 64, micro_batch_size=4, micro_batches=1, **keys))
    assert result.step_ms == pytest.approx(1100, rel=0.03)
    flops = 72 * 4 * 2048 * 48 * 6144**2 * (1 + 2048 / (6 * 6144) + 51200 / (12 * 6144 * 48))
    assert result.mfu == pytest.approx(flops / (result.step_ms / 1e3 * 8 * 312e12))


def test_175b_interleaved_with_full_recomputation():
    # The same table.
    keys = {"schedule": "Interleaved1F1B", "virtual_stages": 3, "recompute": "full"}
    result = simulate(gpt_on_a100(96, 12288, 96, pp=8, micro_batches=64, **keys))
    assert result.step_ms == pytest.approx(18_130, rel=0.03)
    assert result.fits


def test_twelve_layers_of_llama_3_70b_on_b200():
    # The SimuMax authors' run with Megatron and Transformer Engine.
    model = {"layers": 12, "hidden": 8192, "heads": 64, "kv_heads": 8, "ffn_hidden": 28672}
    model |= {"vocab": 128256, "gated_mlp": True}
    keys = {"tp": 2, "dp": 4, "zero": 1, "seq_len": 4096, "sequence_parallel": True}
    result = simulate(MEGATRON.replace(model=model, device="b200", micro_batches=4, **keys))
    assert result.step_ms == pytest.approx(725.5, rel=0.05)
    assert result.peak_memory_gib == pytest.approx([60.68], rel=0.02)
