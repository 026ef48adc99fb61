"""Seeded exports, as megatron-core itself understands them, and as Pipeloom reads them back."""

import subprocess
from dataclasses import replace

import pytest

from pipeloom.simulator import export, simulate
from pipeloom.simulator.formats.importing import ImportOptions
from pipeloom.simulator.formats.scenario_file import read_scenario
from pipeloom.simulator.spec.framework_limits import MEGATRON
from pipeloom.simulator.spec.models.experts import ExpertMlp
from tests.peers import ask
from tests.simulator.formats.random_exports import random_plans

GPT = {"layers": 10, "hidden": 96, "heads": 12, "vocab": 1001, "context": 96}
LLAMA = GPT | {"gated_mlp": True, "kv_heads": 4, "ffn_hidden": 200}
EXPERTS = {"experts": 12, "experts_per_token": 3, "expert_ffn_hidden": 40}
LATENTS = {"kv_heads": 12, "kv_latent": 24, "qk_nope_dim": 16, "qk_rope_dim": 8, "v_head_dim": 12}
MODELS = [
    GPT,
    GPT | {"dropout": 0.2, "positions": "rotary", "head_dim": 22, "rotary_dim": 6},
    LLAMA | {"qkv_bias": True, "qk_norm": True, "head_dim": 16, "dropout": 0.05},
    LLAMA | {"sliding_window": 32, "full_attention_layers": [2, 5], "attention_sinks": True},
    GPT | EXPERTS | {"expert_layers": [1, 3, 4], "positions": "none"},
    LLAMA | EXPERTS,
    LLAMA | EXPERTS | {"shared_ffn_hidden": 56, "shared_expert_gate": True}
    | {"router_unnormalized": True},
    LLAMA | LATENTS,
    LLAMA | EXPERTS | LATENTS
    | {"q_latent": 36, "dense_layers": 2, "shared_experts": 1, "mtp_layers": 1, "norm_eps": 1e-6}
    | {"router_scores": "sigmoid", "router_scale": 2.5}
    | {"router_groups": 4, "router_groups_per_token": 2}
    | {"yarn": {"factor": 40, "original_context": 4096, "mscale": 0.7, "mscale_all_dim": 0.7}},
]  # fmt: skip
RECOMPUTED_MODULES = {
    "selective": {"core_attn"},
    ("attention", "norms"): {"core_attn", "layernorm"},
    ("mlp",): {"mlp"},
    ("experts",): {"moe"},
}


@pytest.fixture(scope="module")
def plans():
    return random_plans(
        "megatron",
        MEGATRON,
        MODELS,
        each=7,
        schedule=("1F1B", "Interleaved1F1B"),
        framework=("megatron", "megatron", "nemo"),
        recompute=("none", "full", "full", *RECOMPUTED_MODULES),
    )


def command_line(plan):
    """Let bash read the export."""
    script = export(plan, "megatron").text
    script += 'printf "%s\\n" $WORLD_SIZE $CUDA_DEVICE_MAX_CONNECTIONS "${MEGATRON_ARGS[@]}"'
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, check=True)
    gpus, queues, *arguments = done.stdout.splitlines()
    environment = {"WORLD_SIZE": gpus, "CUDA_DEVICE_MAX_CONNECTIONS": queues}
    return {"arguments": arguments, "environment": environment}


def as_run(plan):
    return replace(plan.setup, **{key: value for key, value, _ in MEGATRON.imposed(plan.setup)})


def priced_layout(plan):
    setup = as_run(plan)
    is_fsdp = setup.zero == 3 or (setup.zero, setup.pp) == (2, 1)
    facts = {
        "data_parallel_size": setup.dp,
        "tensor_model_parallel_size": setup.tp,
        "context_parallel_size": setup.cp,
        "cp_comm_type": {"ring": "p2p", "all_to_all": "a2a"}[setup.cp_exchange],
        "expert_model_parallel_size": setup.ep,
        "expert_tensor_parallel_size": setup.expert_tp or setup.tp,
        "layer_split": list(plan.layer_split),
        "jobs": [[*map(str, jobs)] for jobs in plan.jobs],
        "micro_batch_size": setup.micro_batch_size,
        "seq_length": setup.seq_len,
        "sequence_parallel": setup.sequence_parallel and setup.tp > 1,
        "tp_comm_overlap": setup.tp > 1 and setup.tp_overlap == "pipelined",
        "overlap_p2p_comm": setup.pp > 1 and setup.p2p_overlap,
        "overlap_moe_expert_parallel_comm": setup.ep_overlap,
        "overlap_grad_reduce": setup.dp_overlap,
        "use_distributed_optimizer": setup.zero > 0,
        "use_megatron_fsdp": is_fsdp,
        "fp8": "hybrid" if setup.fp8 else None,
        "bf16": setup.dtype == "bf16",
        "fp16": setup.dtype == "fp16",
        "fp32_residual_connection": setup.fp32_residual,
        "attention_backend": "auto" if setup.flash_attention else "unfused",
        "cross_entropy_loss_fusion": True,
        "recompute_granularity": {"none": None, "full": "full"}.get(setup.recompute, "selective"),
    }
    if setup.dtype != "fp32":
        facts["accumulate_allreduce_grads_in_fp32"] = setup.grad_dtype == "fp32"
    if is_fsdp:
        facts["data_parallel_sharding_strategy"] = "optim_grads" + "_params" * (setup.zero == 3)
    if setup.recompute == "full":
        facts["recompute_method"] = "block" if setup.recompute_layers else "uniform"
        facts["recompute_num_layers"] = setup.recompute_layers or 1
    return facts


def priced_model(setup):
    model, layers = setup.model, setup.model.list_layers()
    assumed = 0.1 if setup.framework_name == "megatron" and model.learned_positions else 0
    facts = {
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.ffn_hidden,
        "num_query_groups": model.kv_heads,
        "padded_vocab": model.vocab + -model.vocab % setup.tp,
        "untie_embeddings_and_output_weights": not model.tied_embeddings,
        "gated_linear_unit": model.gated_mlp,
        "add_qkv_bias": model.qkv_bias,
        "add_bias_linear": model.mlp_bias,
        "layernorm_epsilon": model.norm_eps,
        "hidden_dropout": model.dropout or assumed,
        "attention_dropout": assumed,
        "mtp_num_layers": model.mtp_layers,
        "num_moe_experts": model.experts,
        "multi_latent_attention": bool(model.kv_latent),
        "qk_layernorm": bool(model.qk_norm or model.kv_latent),
        "softmax_type": "learnable" if model.attention_sinks else "vanilla",
    }
    if model.sliding_window:
        facts["window_size"] = [model.sliding_window - 1, 0]
        facts["window_attn_skip_freq"] = [bool(layer.window) for layer in layers]
    if model.kv_latent:
        facts |= {
            "q_lora_rank": model.q_latent,
            "kv_lora_rank": model.kv_latent,
            "qk_head_dim": model.qk_nope_dim,
            "qk_pos_emb_head_dim": model.qk_rope_dim,
            "v_head_dim": model.v_head_dim,
            "attention_latent_norm_epsilon": 1e-6,
            "rotary_scaling_factor": model.yarn.factor if model.yarn else 1,
        }
    else:
        facts["kv_channels"] = model.head_dim
    if model.experts:
        routed = [isinstance(layer.mlp, ExpertMlp) for layer in layers]
        facts |= {
            "moe_layer_freq": all(routed) or routed,
            "moe_router_topk": model.experts_per_token,
            "moe_ffn_hidden_size": model.expert_ffn_hidden,
            "moe_shared_expert_intermediate_size": (
                layers[routed.index(True)].mlp.shared_ffn_hidden or None
            ),
            "moe_shared_expert_gate": bool(model.shared_expert_gate),
            "moe_router_score_function": model.router_scores or "softmax",
            "moe_router_pre_softmax": bool(model.router_unnormalized),
            "moe_router_topk_scaling_factor": model.router_scale,
            "moe_router_num_groups": model.router_groups,
            "moe_router_group_topk": model.router_groups_per_token,
        }
    return facts


def test_the_seeded_plans_use_every_new_switch(plans):
    keys = ("cp", "cp_exchange", "ep", "expert_tp", "ep_overlap", "fp8", "grad_dtype")
    keys += ("recompute_layers", "tp_overlap")
    assert {key for plan in plans for key in plan.setup.changed(keys)} == {*keys}
    assert {plan.setup.recompute for plan in plans} > {*RECOMPUTED_MODULES}


@pytest.mark.peers
def test_megatron_understands_an_export_as_it_was_priced(plans):
    for plan, found in zip(plans, ask("megatron_lm", [command_line(plan) for plan in plans])):
        setup = plan.setup
        assert "error" not in found, (found["error"], plan.scenario.to_dict())
        priced = priced_layout(plan) | priced_model(setup)
        assert {key: found[key] for key in priced} == priced, plan.scenario.to_dict()
        if setup.recompute in RECOMPUTED_MODULES:
            remakes_latents = setup.model.kv_latent and "attention" in setup.recompute
            modules = RECOMPUTED_MODULES[setup.recompute] | {
                *["mla_up_proj"] * bool(remakes_latents)
            }
            assert {*found["recompute_modules"]} == modules
        if setup.model.rotary_dim:
            assert int(found["kv_channels"] * found["rotary_percent"]) == setup.model.rotary_dim


def test_an_export_reads_back_at_the_price_at_which_megatron_runs_it(plans):
    for plan in plans:
        run = simulate(as_run(plan).to_scenario(plan.layer_split))
        scenario, _ = read_scenario(export(plan, "megatron").text, "plan.sh", ImportOptions())
        again = simulate(scenario)
        assert again.plan.jobs == plan.jobs
        assert again.plan.setup.model.list_layers() == plan.setup.model.list_layers()
        if plan.setup.framework_name == "megatron":  # Flags do not tell of NeMo's faster kernels.
            assert (again.step_ms, again.peak_memory_gib) == (run.step_ms, run.peak_memory_gib)
