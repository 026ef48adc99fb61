"""What a framework, FP8, `compile` and pipelined tensor parallelism do to times and memory."""

import pytest

from pipeloom.simulator import InputError, Scenario, simulate
from pipeloom.simulator.base.limits import GIB
from pipeloom.simulator.costs.op_times import timed_stage_ops
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.resolver import resolve

LAYER, HEAD = Stage(0, range(1), False, False), Stage(0, range(0), False, True)
HIDDEN, FFN, KV, VOCAB, TOKENS = 4096, 14336, 1024, 128256, 3000  # Llama 3 8B's.
MATRICES = 2 * HIDDEN * (HIDDEN + KV) + 3 * HIDDEN * FFN
SHARDED = {"tp": 4, "sequence_parallel": True}
# Matmuls run at the peak, and nothing else takes any time.
IDEAL = {"base": "h100", "bf16_tflops": 1000, "fp8_tflops": 2000, "memory_gb_s": 1e9}
IDEAL |= {"matmul_efficiency": 1, "matmul_half_outputs": 0, "overlap_slowdown": 0}
IDEAL |= {"launch_us": 0, "collective_launch_us": 0}


def scenario(**keys):
    return Scenario(**{"model": "llama3-8b", "seq_len": TOKENS} | keys)


def timed(kind="F", stage=LAYER, **keys):
    return timed_stage_ops(resolve(scenario(**keys)), stage, kind)


def us(kind="F", stage=LAYER, **keys):
    return {op.name: time for op, time, _ in timed(kind, stage, **keys)}


def saved(stage=LAYER, **keys):
    return {op.name: op.saved_bytes for op, _, _ in timed("F", stage, **keys)}


def test_speeds_scale_the_formulas_but_not_a_measured_entry():
    device = IDEAL | {"ops": [{"op": "out_proj", "us": 77}]}
    slow = {"matmul_speed": 0.5, "attention_speed": 0.25, "elementwise_speed": 0.1}
    before, after = us(device=device), us(device=device, framework=slow)
    ratios = [after[name] / before[name] for name in ("qkv_proj", "attention", "mlp_norm")]
    assert ratios == pytest.approx([2, 4, 10], rel=1e-3)
    assert after["out_proj"] == 77


def test_no_speed_takes_a_matmul_past_the_peak():
    assert us(device=IDEAL, framework={"matmul_speed": 3}) == us(device=IDEAL)


def test_a_small_layer_lasts_as_long_as_the_frameworks_host_needs():
    keys = {"model": "tiny", "seq_len": 8}
    doubled = us(framework={"host_cost": 2}, **keys)
    assert sum(doubled.values()) == pytest.approx(2 * sum(us(**keys).values()))


def test_portable_attention_has_the_devices_own_figure_where_it_states_one():
    portable = {"attention_kernel": "portable"}
    device = {"memory_gib": 80, "intra_node_gb_s": 1, "inter_node_gbit_s": 1, "launch_us": 0}
    device |= {"bf16_tflops": 100, "memory_gb_s": 1e6, "attention_efficiency": 0.6}
    tuned = us(device=device)["attention"]
    assert us(device=device, framework=portable)["attention"] == tuned
    device["portable_attention_efficiency"] = 0.2
    assert us(device=device, framework=portable)["attention"] == pytest.approx(3 * tuned)


def test_compile_fuses_the_layers_and_leaves_the_loss():
    eager = {"framework": {"fused": []}}
    assert sum(us(**eager).values()) > 1.1 * sum(us().values())
    for kind in "FB":
        assert us(kind, compile=True, **eager) == us(kind)
    assert saved(HEAD, compile=True, **eager)["loss"] == (2 + 4) * TOKENS * VOCAB


def test_a_result_says_when_compile_finds_nothing_to_fuse():
    assert "compile changes no figure" in simulate(scenario(compile=True)).notes[0]
    notes = simulate(scenario(compile=True, framework="torchtitan")).notes
    assert not any("compile" in note for note in notes)


def test_an_unfused_loss_peaks_at_14_bytes_a_logit():
    def peak(fused):
        framework = {"fused": ["norms", *fused], "gradient_scratch": False}
        return simulate(scenario(framework=framework)).peak_memory_gib[0]

    assert peak([]) - peak(["loss"]) == pytest.approx((14 - 2) * TOKENS * VOCAB / GIB, rel=0.02)


def test_a_checkpoint_that_stops_early_skips_the_last_matmul():
    def redone(stops):
        ops = timed("B", recompute="full", framework={"recompute_stops_early": stops}, **SHARDED)
        return [op.name for op, _, _ in ops if op.recomputed]

    assert redone(False) == [*redone(True), "down_proj", "reduce_scatter", "mlp_residual"]


def test_dropout_costs_only_where_it_is_assumed_or_stated():
    model = {"layers": 2, "hidden": 96, "heads": 6, "vocab": 101}
    keys = {"seq_len": 50, "flash_attention": False}
    masks = {"attention_dropout": 3 * 6 * 50 * 50, "mlp_residual": 50 * 96}
    assert saved(model=model, **keys).items() >= masks.items()
    dropping = saved(model=model | {"dropout": 0.1}, framework="pipeloom", **keys)
    assert dropping.items() >= masks.items()
    assert saved(model=model, framework="pipeloom", **keys).items() >= {(name, 0) for name in masks}


def test_fp8_matmuls_run_at_their_own_peak_and_the_head_does_not():
    keys = {"device": IDEAL, "framework": {"fp8_speed": 1}}
    for kind, products in (("F", 1), ("B", 2)):
        ops = timed(kind, fp8=True, **keys)
        matmul_us = sum(time for op, time, _ in ops if op.outputs)
        assert matmul_us == pytest.approx(products * 2 * TOKENS * MATRICES / 2000e6, rel=1e-3)
        assert us(kind, HEAD, fp8=True, **keys) == us(kind, HEAD, **keys)


def test_fp8_pays_for_its_casts():
    device = IDEAL | {"memory_gb_s": 1000, "memory_efficiency": 1}

    def down_us(**framework):
        return us(fp8=True, device=device, framework=framework)["down_proj"]

    free = down_us(fp8_cast_bytes=0)
    assert down_us(fp8_cast_bytes=4) - free == pytest.approx(4 * TOKENS * FFN / 1e6)
    recast = down_us(fp8_cast_bytes=4, fp8_keeps_weights=False)
    assert recast - free == pytest.approx(4 * (TOKENS + HIDDEN) * FFN / 1e6)


def test_fp8_covers_grouped_matmuls_but_not_the_router():
    ops = {op.name: op for op, _, _ in timed(model="mixtral-8x7b", fp8=True)}
    assert ops["expert_up_proj"].fp8 and not ops["router"].fp8
    assert ops["expert_up_proj"].side_bytes == 4 * 2 * TOKENS * HIDDEN  # Two experts a token.


def test_fp8_halves_a_matmuls_saved_input_and_adds_copies_of_the_weights():
    assert saved(fp8=True)["down_proj"] == TOKENS * FFN == saved()["down_proj"] / 2
    for keys, shards in (({}, 1), ({"dp": 3, "zero": 3}, 3)):
        result = simulate(scenario(fp8=True, **keys)).to_dict()
        copies = result["resident_gib"][0]["fp8_weights"]
        assert copies == pytest.approx(2 * 32 * MATRICES / shards / GIB, rel=1e-3)
    assert "fp8_weights" not in simulate(scenario()).to_dict()["resident_gib"][0]


def test_a_16_bit_entry_does_not_price_an_fp8_matmul():
    entries = [{"op": "out_proj", "us": 7, "dtype": "bf16"}]
    entries += [{"op": "up_proj", "us": 9, "dtype": "fp8"}]
    times = us(fp8=True, device={"base": "h100", "ops": entries})
    assert times["out_proj"] > 50 and times["up_proj"] == 9


def test_mfu_under_fp8_is_a_share_of_the_16_bit_peak_and_says_so():
    plain, fp8 = simulate(scenario()), simulate(scenario(fp8=True))
    assert fp8.mfu * fp8.step_ms == pytest.approx(plain.mfu * plain.step_ms)
    assert any("bf16 peak, 989 TFLOP/s" in note for note in fp8.notes)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"fp8": True, "device": "a100-80gb"}, "a100-80gb has no fp8_tflops"),
        ({"fp8": True, "dtype": "fp16"}, "needs dtype bf16"),
        ({"fp8": True, "costs": {"forward_ms": 2}}, "fp8 is read by the cost model"),
        ({"tp_overlap": "pipelined", "costs": {"forward_ms": 2}}, "tp_overlap is read by"),
        ({"framework": "nemo", "costs": {"forward_ms": 2}}, "framework is read by"),
    ],
)
def test_a_setting_that_cannot_be_priced_is_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        simulate(scenario(**keys))


@pytest.mark.parametrize("gb_s", [20, 100, 2000])
def test_a_pipelined_gather_and_its_matmul_end_when_their_pieces_do(gb_s):
    keys = {"device": IDEAL | {"intra_node_gb_s": gb_s}, **SHARDED}
    keys["framework"] = {"pipelined_share": 1}
    gather, matmul = (time for _, time, _ in timed(tp_overlap="none", **keys)[1:3])
    done = 0.0
    for piece in range(4):  # The first is the GPU's own. The others arrive one after another.
        done = max(done, piece * gather / 3) + matmul / 4
    together = sum(time for _, time, _ in timed(tp_overlap="pipelined", **keys)[1:3])
    assert together == pytest.approx(done)


@pytest.mark.parametrize("schedule", ["1F1B", "ZBV"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_pipelining_hides_part_of_the_collectives(schedule, sequence_parallel):
    keys = {"tp": 4, "pp": 2, "sequence_parallel": sequence_parallel, "schedule": schedule}
    keys["micro_batch_size"] = 4
    none, pipelined = (simulate(scenario(tp_overlap=way, **keys)) for way in ("none", "pipelined"))
    unhidden = scenario(tp_overlap="pipelined", framework={"pipelined_share": 0}, **keys)
    assert pipelined.step_ms < 0.97 * none.step_ms
    assert simulate(unhidden).step_ms == pytest.approx(none.step_ms)


def test_nemotron_4_15b_fits_on_the_16_h100s_that_nvidia_trained_it_on():
    """The layout is that of NVIDIA/dgxc-benchmarking, release 25.02.01."""
    model = {"layers": 32, "hidden": 6144, "heads": 48, "kv_heads": 8, "vocab": 256000}
    model |= {"tied_embeddings": False, "qkv_bias": False, "out_bias": False, "mlp_bias": False}
    keys = {"tp": 2, "dp": 8, "zero": 1, "sequence_parallel": True, "micro_batch_size": 2}
    assert simulate(scenario(model=model, seq_len=4096, framework="nemo", **keys)).fits
