"""Latent attention, multi-token prediction, and where a layer's norms stand."""

from dataclasses import replace

import pytest

from pipeloom.simulator import Scenario, simulate, simulate_inference
from pipeloom.simulator.costs.blocks import block_costs
from pipeloom.simulator.costs.ops import block_of, stage_ops
from pipeloom.simulator.costs.throughput import flops_per_token
from pipeloom.simulator.costs.workload import workload_of
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.models.parameters import block_parameters, parameter_count
from pipeloom.simulator.spec.op_names import OP_NAMES
from pipeloom.simulator.spec.resolver import resolve

LAYER, HEAD = Stage(0, range(1), False, False), Stage(0, range(0), False, True)
DENSE = {"layers": 12, "hidden": 1536, "heads": 6, "vocab": 9000, "gated_mlp": True}
LATENT = DENSE | {"kv_latent": 160, "qk_nope_dim": 48, "qk_rope_dim": 16, "v_head_dim": 40}
TOKENS = 3000


def setup_of(model, **keys):
    return resolve(Scenario(model=model, seq_len=TOKENS, **keys))


def ops(model, kind="F", stage=LAYER, **keys):
    return stage_ops(setup_of(model, **keys), stage, kind)


@pytest.mark.parametrize("q_latent", [None, 96])
def test_latent_attention_multiplies_by_each_weight_once(q_latent):
    model = LATENT | {"q_latent": q_latent}
    modules = setup_of(model).model.layer_specs[0].modules(1536)
    weights = {each.name: each.rows * each.columns for each in modules if each.kind != "norm"}
    listed = ops(model, tp=2, sequence_parallel=True)
    assert {op.name: op.flops // TOKENS for op in listed if op.outputs} == weights
    assert {op.name for op in listed + ops(model, "B")} <= {*OP_NAMES}


def test_latent_attention_s_products_have_the_widths_of_keys_and_of_values():
    scores = 6 * TOKENS * (TOKENS + 1) // 2
    assert next(op.flops for op in ops(LATENT) if op.name == "attention") == 2 * scores * (64 + 40)


def test_tensor_parallel_peers_gather_the_latents_and_not_the_hidden_state():
    listed = ops(LATENT | {"q_latent": 96}, tp=2, sequence_parallel=True)
    assert [op.shape[-1] for op in listed if op.name == "all_gather"] == [96, 160, 1536]


def test_recomputing_latent_attention_drops_its_queries_keys_and_values():
    kept, redone = (
        sum(op.saved_bytes for op in ops(LATENT | {"q_latent": 96}, recompute=recompute))
        for recompute in ("none", ["attention"])
    )
    assert kept - redone == TOKENS * 6 * (64 + 64 + 40) * 2


def test_deepseek_v2_caches_four_and_a_half_heads_a_token():
    # The DeepSeek-V2 paper's Table 1. Tensor parallelism does not divide it.
    attention = setup_of("deepseek-v2").model.layer_specs[0].attention
    assert attention.cached_values(1) == attention.cached_values(8) == 4.5 * 128


def test_deepseek_v3_has_671b_parameters_and_685b_with_its_mtp_module():
    model = setup_of("deepseek-v3").model.model_copy(update={"mtp_layers": 1})
    blocks = ["embedding", *model.layer_specs, "head"]
    held = sum(block_parameters(model, block).total() for block in blocks)
    assert parameter_count(model) == pytest.approx(671e9, rel=1e-3)
    # The published checkpoint also repeats the head's matrix.
    assert held + model.vocab * model.hidden == pytest.approx(685e9, rel=1e-3)


def test_each_mtp_module_runs_a_projection_a_layer_and_the_head():
    def flops(model, stage):
        return sum(op.flops for op in ops(model, stage=stage))

    two = DENSE | {"mtp_layers": 2}
    module = 2 * TOKENS * 3072 * 1536 + flops(DENSE, LAYER) + flops(DENSE, HEAD)
    assert flops(two, HEAD) == flops(DENSE, HEAD) + 2 * module
    assert {op.name for op in ops(two, "B", HEAD, tp=2)} <= {*OP_NAMES}
    counted = [flops_per_token(setup_of(model).model, 1) for model in (DENSE, two)]
    matmuls = module - next(op.flops for op in ops(DENSE) if op.name == "attention")
    assert counted[1] - counted[0] == pytest.approx(2 * 3 * matmuls / TOKENS, rel=1e-3)


def test_an_mtp_module_s_layer_is_recomputed_like_the_others():
    model = DENSE | {"mtp_layers": 1}
    head, layer = (
        [op for op in ops(model, "B", stage, recompute="full") if op.recomputed]
        for stage in (HEAD, LAYER)
    )
    assert head == layer
    assert block_costs(setup_of(model, recompute="full")).head.jobs["B"].workspace_gib >= (
        block_costs(setup_of(model, recompute="full")).layers[0].activation_gib
    )


def test_the_balanced_split_makes_room_for_mtp_modules():
    plain, with_mtp = (
        simulate(Scenario(model=DENSE | {"mtp_layers": count}, pp=3, seq_len=TOKENS))
        for count in (0, 2)
    )
    assert with_mtp.layer_split[-1] < plain.layer_split[-1]


def test_mtp_copies_the_embedding_only_to_another_rank():
    def weights_gib(pp):
        result = simulate(Scenario(model=DENSE | {"mtp_layers": 1}, pp=pp, seq_len=TOKENS))
        return sum(rank["weights"] for rank in result.to_dict()["resident_gib"])

    assert weights_gib(2) - weights_gib(1) == pytest.approx(9000 * 1536 * 2 / 2**30, rel=0.01)


def test_inference_leaves_the_mtp_modules_out():
    keys = {"mode": "inference", "prompt_len": 50, "new_tokens": 5, "pp": 2}
    plain, with_mtp = (
        simulate_inference(Scenario(model=DENSE | {"mtp_layers": count}, **keys))
        for count in (0, 1)
    )
    assert with_mtp.peak_memory_gib == plain.peak_memory_gib


@pytest.mark.parametrize(
    ("changes", "norms", "sums"),
    [
        ({"norm_placement": "after"}, "attention_post_norm mlp_post_norm", 2),
        (
            {"norm_placement": "both"},
            "attention_norm attention_post_norm mlp_norm mlp_post_norm",
            2,
        ),
        ({"norm_placement": "shared", "parallel": True}, "attention_norm", 1),
    ],
)
def test_a_layer_runs_the_norms_that_it_has(changes, norms, sums):
    work = workload_of(setup_of(DENSE, tp=2))
    spec = replace(work.model.layer_specs[0], **changes)
    names = [op.name for op in block_of(work, spec, False).ops["F"]]
    assert [name for name in names if name.endswith("norm")] == norms.split()
    assert [each.name for each in spec.modules(1536) if each.kind == "norm"] == norms.split()
    assert names.count("all_reduce") == sums
