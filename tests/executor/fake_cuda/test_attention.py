"""Latent attention, packed sequences, `cp` and recomputed parts, on CUDA's and NCCL's branches."""

import itertools

import pytest
import torch

from pipeloom.executor.base.packed import PackedTokens
from pipeloom.executor.comm.mesh import build_mesh
from pipeloom.executor.models import build_stage
from pipeloom.simulator.costs.ops import stage_ops
from tests.executor.models.families import GPT, LATENT, LOADED, batch, packed_positions, plan_for
from tests.executor.models.layouts import pipeline_of
from tests.fake_cuda import gpu, run_on_fake_cuda

pytestmark = pytest.mark.fake_cuda

VARLEN = {"_flash_attention_forward", "_flash_attention_backward"}
FLASH = {"_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward"}
EFFICIENT = {
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_efficient_attention_backward",
}
# Each has a model, its layout and the kernels that its packed sequences take.
LAYOUTS = [
    (LOADED, {"pp": 2}, VARLEN),
    (LATENT, {"tp": 2, "sequence_parallel": True, "recompute": ["attention", "norms"]}, VARLEN),
    (LOADED | {"sliding_window": None}, {"cp": 2}, VARLEN | FLASH),
    (LOADED, {"cp": 2, "dtype": "fp32"}, EFFICIENT),
    (LATENT, {"cp": 2, "cp_exchange": "all_to_all"}, VARLEN),
    (GPT | {"dropout": 0.1}, {"cp": 2}, {"bmm"}),
]


def _packed_steps():
    for model, keys, kernels in LAYOUTS:
        plan = plan_for(model, **{"device": "h100", "dtype": "bf16", "micro_batches": 1} | keys)
        pipeline, (tokens, targets) = pipeline_of(plan, "cuda"), batch()
        pipeline.step(PackedTokens(tokens, packed_positions()), targets)
        gpu.ops.clear()
        with gpu.never_waiting():
            pipeline.step(PackedTokens(tokens, packed_positions(seed=1)), targets)
        assert kernels <= gpu.ops, (keys, gpu.ops)
        assert "bmm" not in gpu.ops - kernels, keys


def test_packed_sequences_take_fused_kernels_and_never_wait_for_the_device():
    run_on_fake_cuda(2, _packed_steps)


# The widths of Llama 3 1B, GPT-3 1.3B and DeepSeek-V2-Lite.
WIDE = {"layers": 2, "hidden": 2048, "heads": 16, "vocab": 256, "context": 4096}
WIDE_LLAMA = WIDE | {"gated_mlp": True, "heads": 32, "kv_heads": 8, "ffn_hidden": 8192}
WIDE_LATENT = WIDE | {"gated_mlp": True, "ffn_hidden": 10944, "kv_latent": 512}
MODELS = [WIDE, WIDE_LLAMA, WIDE_LATENT, WIDE_LATENT | {"q_latent": 1536}]
RECOMPUTED = [
    {},
    {"recompute": ["attention"]},
    {"recompute": ["mlp"]},
    {"recompute": ["norms"]},
    {"recompute": ["attention", "mlp", "norms"]},
    {"recompute": "full", "recompute_layers": 1},
]


def _saved_over_priced(layout, cases):
    ratios = {}
    for number, keys in cases:
        ends_apart = {"schedule": "Interleaved1F1B", "virtual_stages": 3, "layer_split": [0, 2, 0]}
        priced_as = {"device": "h100", "framework": "pipeloom", "seq_len": 4096}
        plan = plan_for(MODELS[number], **priced_as | ends_apart | layout | keys)
        setup = plan.setup
        stage = build_stage(
            plan, 1, group=build_mesh(setup, "cuda"), device="cuda", initialize=False
        )
        tokens = setup.seq_len // setup.cp // (setup.tp if setup.sequence_parallel else 1)
        before = gpu.allocated
        hidden = torch.ones(2, tokens, 2048, dtype=torch.bfloat16, device="cuda")
        output = stage(hidden.requires_grad_())
        saved = gpu.allocated - before - output.nbytes
        priced = sum(op.saved_bytes for op in stage_ops(setup, stage.stage, "F"))
        ratios[number, str(keys)] = round(saved / priced, 3)
        del stage, hidden, output
    return ratios


@pytest.mark.parametrize(
    ("ranks", "layout", "cases"),
    [
        (1, {}, [*itertools.product(range(4), RECOMPUTED)]),
        (2, {"tp": 2, "sequence_parallel": True}, [(3, RECOMPUTED[0]), (2, RECOMPUTED[4])]),
        (2, {"cp": 2}, [(1, RECOMPUTED[0]), (3, RECOMPUTED[1])]),
        (2, {"cp": 2, "cp_exchange": "all_to_all"}, [(1, RECOMPUTED[0]), (3, RECOMPUTED[1])]),
    ],
    ids=["alone", "sequence", "ring", "all_to_all"],
)
def test_a_forward_saves_within_3_percent_of_what_is_priced(ranks, layout, cases):
    for ratios in run_on_fake_cuda(ranks, _saved_over_priced, layout, cases):
        assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.03), str(ratios)
