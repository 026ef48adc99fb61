"""A few published measurements that the presets are fitted to. benchmarks/accuracy.py has all."""

import pytest

from pipeloom.simulator import Scenario, simulate

MEGATRON = Scenario(layer_split="even", p2p_overlap=False, dp_overlap=False)
H100 = Scenario(device="h100", layer_split="even", zero=1, dp_overlap=True)
INTERLEAVED = H100.replace(schedule="Interleaved1F1B", p2p_overlap=True, sequence_parallel=True)
LLAMA_70B_CUT = {"layers": 12, "hidden": 8192, "heads": 64, "kv_heads": 8, "ffn_hidden": 28672}
LLAMA_70B_CUT |= {"vocab": 128256, "gated_mlp": True}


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
    keys = {"tp": 2, "dp": 4, "zero": 1, "seq_len": 4096, "sequence_parallel": True}
    result = simulate(MEGATRON.replace(model=LLAMA_70B_CUT, device="b200", micro_batches=4, **keys))
    assert result.step_ms == pytest.approx(725.5, rel=0.05)
    assert result.peak_memory_gib == pytest.approx([60.68], rel=0.02)


def test_a_long_context_split_by_all_to_all_on_b200():
    # The SimuMax authors, docs/b200/b200_release_v1.2_summary.json.
    keys = {"cp": 8, "cp_exchange": "all_to_all", "zero": 1, "seq_len": 131072, "micro_batches": 4}
    result = simulate(MEGATRON.replace(model=LLAMA_70B_CUT, device="b200", **keys))
    assert result.step_ms == pytest.approx(11_302, rel=0.05)
    assert result.peak_memory_gib == pytest.approx([147.99], rel=0.02)


def test_four_layers_of_deepseek_v2_on_b200():
    # The same file.
    model = {"layers": 4, "hidden": 5120, "heads": 128, "ffn_hidden": 12288, "vocab": 102400}
    model |= {"gated_mlp": True, "experts": 160, "experts_per_token": 6, "expert_ffn_hidden": 1536}
    model |= {"shared_experts": 2, "dense_layers": 1, "q_latent": 1536, "kv_latent": 512}
    model |= {"qk_nope_dim": 128, "qk_rope_dim": 64, "v_head_dim": 128}
    keys = {"dp": 8, "ep": 8, "zero": 1, "seq_len": 4096, "micro_batches": 8}
    result = simulate(MEGATRON.replace(model=model, device="b200", **keys))
    assert result.step_ms == pytest.approx(676.2, rel=0.07)
    assert result.peak_memory_gib == pytest.approx([45.63], rel=0.03)


@pytest.mark.parametrize(
    ("keys", "step_ms"), [({"pp": 4, "cp": 2}, 14_660), ({"pp": 8, "fp8": True}, 9_860)]
)
def test_llama_3_70b_under_nemo(keys, step_ms):
    # NVIDIA's dgxc-benchmarking, llama3.1/README.md, on 64 H100s.
    layout = {"tp": 4, "dp": 2, "virtual_stages": 5, "micro_batches": 64, "tp_overlap": "pipelined"}
    scenario = INTERLEAVED.replace(model="llama3-70b", framework="nemo", seq_len=8192, **layout)
    result = simulate(scenario.replace(**keys))
    assert result.step_ms == pytest.approx(step_ms, rel=0.07)
    assert result.fits


def test_nemotron_4_15b_fits_where_it_ran():
    # The same repository, nemotron/README.md, on 16 H100s.
    model = {"layers": 32, "hidden": 6144, "heads": 48, "kv_heads": 8, "vocab": 256000}
    model |= dict.fromkeys(("tied_embeddings", "qkv_bias", "out_bias", "mlp_bias"), False)
    keys = {"tp": 2, "dp": 8, "sequence_parallel": True, "tp_overlap": "pipelined"}
    keys |= {"seq_len": 4096, "micro_batch_size": 2, "micro_batches": 4}
    result = simulate(H100.replace(model=model, framework="nemo", **keys))
    assert result.step_ms == pytest.approx(2660, rel=0.06)
    assert result.fits


def test_qwen3_30b_with_experts_across_two_nodes():
    # NVIDIA's Megatron-Bridge, docs/performance-summary-archive.md, release 26.04.01.
    keys = {"dp": 16, "ep": 16, "seq_len": 4096, "micro_batches": 64, "fp8": True}
    result = simulate(H100.replace(model="qwen3-30b-a3b", framework="nemo", **keys))
    assert result.step_ms == pytest.approx(29_257, rel=0.15)
    assert result.fits


def test_qwen3_235b_with_experts_across_four_nodes():
    # yanring's Megatron-MoE-ModelZoo, best_practice/qwen3/readme.md.
    keys = {"tp": 2, "pp": 8, "dp": 16, "ep": 32, "expert_tp": 1, "virtual_stages": 4}
    keys |= {"layer_split": [2, *[3] * 30, 2], "seq_len": 4096, "micro_batches": 128}
    result = simulate(INTERLEAVED.replace(model="qwen3-235b-a22b", **keys))
    assert result.step_ms == pytest.approx(19_700, rel=0.1)
    assert result.fits


@pytest.mark.parametrize(
    ("compiled", "step_ms", "reserved_gib"), [(False, 2843.5, 82.4), (True, 2457.5, 77.0)]
)
def test_llama_3_8b_under_torchtitan(compiled, step_ms, reserved_gib):
    # pytorch/torchtitan, benchmarks/llama3_h100_202412_torchtitan.md, Table 1.
    device = {"base": "h100", "memory_gb_s": 2400, "memory_gib": 96}
    keys = {"dp": 8, "zero": 3, "recompute": "selective", "compile": compiled}
    keys |= {"seq_len": 8192, "micro_batch_size": 2, "micro_batches": 1}
    result = simulate(Scenario(model="llama3-8b", device=device, framework="torchtitan", **keys))
    assert result.step_ms == pytest.approx(step_ms, rel=0.06)
    assert result.peak_memory_gib == pytest.approx([reserved_gib], rel=0.06)


@pytest.mark.parametrize(
    ("device", "micro_batches", "step_ms"), [("h100", 1, 1154.6), ("a100-80gb", 2, 5295.1)]
)
def test_mpt_7b_under_llm_foundry(device, micro_batches, step_ms):
    # MosaicML's llm-foundry, scripts/train/benchmarking/README.md.
    model = {"layers": 32, "hidden": 4096, "heads": 32, "vocab": 50368}
    keys = {"dp": 8, "zero": 3, "seq_len": 2048, "micro_batch_size": 6}
    scenario = Scenario(model=model, device=device, framework="foundry", **keys)
    result = simulate(scenario.replace(micro_batches=micro_batches))
    assert result.step_ms == pytest.approx(step_ms, rel=0.07)
    assert result.fits
