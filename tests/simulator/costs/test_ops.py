import itertools

import pytest

from pipeloom.simulator import Scenario
from pipeloom.simulator.costs.blocks import block_costs
from pipeloom.simulator.costs.ops import stage_ops
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.op_names import OP_NAMES
from pipeloom.simulator.spec.resolver import resolve

ONE_LAYER = Stage(0, range(1), False, False)
WHOLE = Stage(0, range(8), True, True)


def names(kind, stage=ONE_LAYER, **keys):
    return " ".join(op.name for op in stage_ops(resolve(Scenario(**keys)), stage, kind))


def test_a_gpt_layer_with_plain_attention():
    assert names("F", model="tiny", tp=2, flash_attention=False) == (
        "attention_norm qkv_proj attention_scores softmax attention_dropout attention_values "
        "out_proj all_reduce attention_residual "
        "mlp_norm up_proj activation down_proj all_reduce mlp_residual"
    )


def test_a_qwen_layer_with_sequence_parallelism():
    assert names("F", model="qwen3-8b", tp=2, sequence_parallel=True) == (
        "attention_norm all_gather qkv_proj qk_norm rotary attention out_proj reduce_scatter "
        "attention_residual mlp_norm all_gather up_proj activation down_proj reduce_scatter "
        "mlp_residual"
    )


def test_the_embedding_and_the_head():
    ends = Stage(0, range(0), True, True)
    keys = {"model": "tiny", "tp": 2, "tp_overlap": "none"}
    assert names("F", ends, **keys) == "embedding all_reduce positions final_norm lm_head loss"
    assert names("B", ends, **keys) == (
        "loss_grad lm_head_grad lm_head_weight_grad all_reduce final_norm_grad "
        "positions_weight_grad embedding_weight_grad"
    )


@pytest.mark.parametrize("tp_overlap", ["none", "paddle", "best", "weight_grad"])
def test_only_weight_grad_issues_the_collective_before_the_weight_gradient(tp_overlap):
    early = "up_proj_grad all_reduce up_proj_weight_grad mlp_norm_grad"
    late = "up_proj_grad up_proj_weight_grad all_reduce mlp_norm_grad"
    backward = names("B", model="tiny", tp=2, tp_overlap=tp_overlap)
    assert (early if tp_overlap == "weight_grad" else late) in backward


def test_recomputed_ops_come_just_before_their_gradients():
    keys = {"model": "tiny", "tp": 2, "flash_attention": False}
    assert names("B", recompute="full", **keys) == f"{names('F', **keys)} {names('B', **keys)}"
    core = "attention_scores softmax attention_dropout attention_values"
    assert f"{core} attention_values_grad" in names("B", recompute="selective", **keys)


def test_every_backward_is_its_two_halves_and_the_lists_use_the_whole_vocabulary():
    cases = [
        {"model": model, "sequence_parallel": sharded, "flash_attention": flash}
        for model, sharded, flash in itertools.product(
            ["tiny", "qwen3-8b"], [False, True], [False, True]
        )
    ]
    latent = {"layers": 8, "hidden": 96, "heads": 4, "vocab": 500, "gated_mlp": True}
    latent |= {"kv_latent": 20, "qk_nope_dim": 12, "qk_rope_dim": 6, "v_head_dim": 10}
    cases += [
        {"model": "deepseek-v3", "cp": 4, "ep": 4, "sequence_parallel": True},
        {"model": latent | {"norm_placement": "both"}, "cp": 2, "cp_exchange": "all_to_all"},
    ]
    cases = [
        keys | {"tp": 2, "tp_overlap": "none", "recompute": recompute}
        for keys, recompute in itertools.product(cases, ["none", "selective", "full"])
    ]
    seen = set()
    for keys in [*cases, {"model": "tiny-llama", "lora_rank": 3}]:
        setup = resolve(Scenario(**keys))
        ops = {kind: stage_ops(setup, WHOLE, kind) for kind in "FBIW"}
        assert sorted(ops["B"], key=repr) == sorted(ops["I"] + ops["W"], key=repr)
        assert not any(op.collective for op in ops["W"])
        seen |= {op.name for op in ops["F"] + ops["B"]}
    assert seen == set(OP_NAMES)


def test_flops_equal_the_closed_form_of_narayanan_et_al():
    setup = resolve(Scenario(model="gpt3-175b", flash_attention=False, recompute="full"))
    stage = Stage(0, range(96), True, True)
    s, layers, h, vocab = 2048, 96, 12288, 50257
    expected = 96 * s * layers * h**2 * (1 + s / (6 * h) + vocab / (16 * layers * h))
    total = sum(op.flops for kind in "FB" for op in stage_ops(setup, stage, kind))
    assert total == pytest.approx(expected)


SCORES = 5 * 96 * 2048 / 12288


@pytest.mark.parametrize(
    ("tp", "sequence_parallel", "recompute", "per_value"),
    [
        (1, False, "none", 34 + SCORES),
        (8, False, "none", 10 + (24 + SCORES) / 8),
        (8, True, "none", (34 + SCORES) / 8),
        (8, False, "selective", 10 + 24 / 8),
        (8, True, "selective", 34 / 8),
        (8, False, "full", 2),
    ],
)
def test_saved_bytes_equal_the_table_of_korthikanti_et_al(
    tp, sequence_parallel, recompute, per_value
):
    keys = {"tp": tp, "sequence_parallel": sequence_parallel, "recompute": recompute}
    setup = resolve(Scenario(model="gpt3-175b", flash_attention=False, **keys))
    saved = sum(op.saved_bytes for op in stage_ops(setup, ONE_LAYER, "F"))
    assert saved == pytest.approx(2048 * 12288 * per_value)


def test_w_holds_what_qi_et_al_say():
    layer = block_costs(resolve(Scenario(model="gpt3-175b"))).layers[0]
    assert layer.weight_grad_gib * 2**30 == 32 * 2048 * 12288


def test_a_sliding_window_bounds_the_attention():
    def attention_flops(seq_len):
        setup = resolve(Scenario(model="mistral-7b", seq_len=seq_len))
        return next(op.flops for op in stage_ops(setup, ONE_LAYER, "F") if op.name == "attention")

    attended = sum(min(position, 4096) for position in range(1, 16385))
    assert attention_flops(16384) == 4 * attended * 4096
