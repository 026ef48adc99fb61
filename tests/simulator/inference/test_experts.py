"""Generation with experts, latent attention, FP8 and sliding windows."""

import pytest

from pipeloom.simulator import Scenario, simulate_inference

GIB = 1 << 30
# Nothing takes time here but moving bytes, at 1 GB a millisecond, and the links.
ONLY_MEMORY = {"base": "h100", "memory_gb_s": 1000, "memory_efficiency": 1, "job_overhead_us": 0}
ONLY_MEMORY |= {"bf16_tflops": 1e9, "fp8_tflops": 1e9}
BASE = Scenario(mode="inference", device=ONLY_MEMORY, micro_batches=1, prompt_len=1, new_tokens=2)
EMBEDDING = 32_000 * 4096  # Mixtral's, of which a token reads one row.


def result_of(model="mixtral-8x7b", **keys):
    return simulate_inference(BASE.replace(model=model, **keys))


def test_a_token_reads_its_own_experts_and_a_large_batch_all():
    # Mistral AI gives 12.9B active parameters of 46.7B.
    one, many = (result_of(micro_batch_size=size).time_per_token_ms for size in (1, 32))
    assert one == pytest.approx(2 * (12.9e9 - EMBEDDING) / 1e9, rel=0.01)
    assert many == pytest.approx(2 * (46.7e9 - EMBEDDING) / 1e9, rel=0.02)


def test_ep_shares_out_the_experts_and_a_token_pays_the_links_latency():
    experts = 32 * 8 * 3 * 4096 * 14_336
    spread = result_of(dp=8, ep=8)
    assert spread.weights_gib == [pytest.approx(2 * (spread.parameters - experts * 7 / 8) / GIB)]
    quick, slow = (
        result_of(dp=8, ep=8, device=ONLY_MEMORY | {"intra_node_latency_us": us}) for us in (1, 101)
    )
    # Two all-to-alls in each of 32 layers.
    assert slow.time_per_token_ms - quick.time_per_token_ms >= 2 * 32 * 0.1 - 1e-9


def test_fp8_halves_the_layers_weights_and_the_time_to_read_them():
    plain, fp8 = result_of(), result_of(fp8=True)
    assert fp8.weights_gib == [pytest.approx((plain.parameters + 2 * EMBEDDING) / GIB, rel=1e-4)]
    assert fp8.time_per_token_ms == pytest.approx(plain.time_per_token_ms / 2, rel=0.02)


def test_the_cache_of_latent_attention_is_the_latent_on_every_peer():
    # DeepSeek-V3 keeps 512 + 64 values a token in each of 61 layers.
    for tp in (1, 8):
        result = result_of("deepseek-v3", tp=tp, prompt_len=998)
        assert result.cache_gib == [pytest.approx(1000 * 61 * 576 * 2 / GIB)]
    assert result_of("deepseek-v3").weights_gib == [pytest.approx(2 * 671e9 / GIB, rel=1e-3)]


def test_a_window_bounds_the_keys_that_a_token_reads():
    model = {"layers": 2, "hidden": 512, "heads": 4, "vocab": 99, "gated_mlp": True}
    result = result_of(model | {"sliding_window": 10}, prompt_len=4, new_tokens=12)
    first_ms, *later_ms = (span.end_ms - span.start_ms for span in result.timeline.jobs[0][1:])
    key_ms = 2 * 2 * 512 * 2 / 1e9
    more_keys = [(ms - first_ms) / key_ms for ms in later_ms]
    assert more_keys == pytest.approx([1, 2, 3, 4, 5, 5, 5, 5, 5, 5], abs=1e-3)
    assert result.bubble == pytest.approx(0, abs=1e-9)
