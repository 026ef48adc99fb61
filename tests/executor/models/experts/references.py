"""Tiny expert models, inline and from `transformers`, and one step of them on any layout."""

import torch

from pipeloom.executor import Pipeline
from pipeloom.executor.checkpoints.shards import shards_of_rank
from pipeloom.executor.comm.mesh import build_mesh
from pipeloom.executor.models import build_stage, build_whole, make_loss, tied_groups
from pipeloom.executor.models.experts.balance import Balance
from pipeloom.simulator.costs.ops import stage_ops
from tests.executor.models.families import GPT, LLAMA, VOCAB, batch

SPARSE = LLAMA | {"experts": 6, "experts_per_token": 2, "expert_ffn_hidden": 12}
# Every option at once. No row of an expert fills 16 bytes, which the grouped kernel needs.
LOADED_SPARSE = GPT | {
    "layers": 4,
    "dense_layers": 1,
    "experts": 12,
    "experts_per_token": 3,
    "expert_ffn_hidden": 6,
    "shared_experts": 2,
    "shared_expert_gate": True,
    "router_scores": "sigmoid",
    "router_scale": 2.5,
    "router_groups": 3,
    "router_groups_per_token": 2,
}
BALANCE_WEIGHT = 0.3

_COMMON = {
    "num_hidden_layers": 3,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 64,
    "num_experts_per_tok": 3,
    "vocab_size": VOCAB,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QWEN = {"num_experts": 6, "moe_intermediate_size": 12}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "n_routed_experts": 12,
    "moe_intermediate_size": 12,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
    "n_group": 4,
    "topk_group": 2,
    "q_lora_rank": 10,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
}
CONFIGS = {
    "mixtral": ("mixtral", {"num_local_experts": 6, "sliding_window": 5}),
    "qwen2_moe": ("qwen2_moe", _QWEN | {"shared_expert_intermediate_size": 20}),
    "qwen3_moe": ("qwen3_moe", _QWEN | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3_moe-raw": ("qwen3_moe", _QWEN | {"head_dim": 6, "decoder_sparse_step": 2}),
    "deepseek_v2": ("deepseek_v2", _DEEPSEEK | {"topk_method": "group_limited_greedy"}),
    "deepseek_v2-lite": ("deepseek_v2", _DEEPSEEK | {"q_lora_rank": None}),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK),
    "deepseek_v3-raw": (
        "deepseek_v3",
        _DEEPSEEK | {"norm_topk_prob": False, "n_group": 1, "topk_group": 1},
    ),
}


def random_reference(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, keys = CONFIGS[family]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_COMMON | keys))
    for tensor in model.state_dict().values():
        torch.nn.init.normal_(tensor, std=0.4)
    return model.eval()


def count_targets(targets):
    return (targets != -100).sum()


def with_balance(plan, stages, weight=BALANCE_WEIGHT, loss_scale=1.0):
    balance = Balance(plan.setup, weight, stages[0].experts)
    for stage in stages:
        stage.balance = balance
    balance.begin_step(loss_scale)
    return balance


def starve(stage):
    """Leave the upper half of the experts, and so whole ranks, without a token."""
    for name, bias in stage.named_buffers():
        if name.endswith("choice_bias"):
            bias[len(bias) // 2 :] = -10
    return stage


def make_pipeline(plan, prepare=lambda stage: stage):
    mesh = build_mesh(plan.setup)
    return Pipeline(
        plan,
        lambda index: prepare(build_stage(plan, index, group=mesh)),
        make_loss(plan.setup, mesh),
        count=count_targets,
        mesh=mesh,
        tied=tied_groups(plan),
        shard_gradients=plan.setup.zero == 1,
    )


def own_rows(pipeline, *tensors):
    return [
        own.chunk(pipeline.plan.setup.dp)[pipeline.mesh.get_local_rank("dp")] for own in tensors
    ]


def check_step(plan, prepare=lambda stage: stage, loss_scale=1.0):
    """On every rank: hold a step to one process and to the op lists. Return the experts' load."""
    setup = plan.setup
    inputs, targets = batch(setup.global_batch_size, setup.seq_len)
    whole = prepare(build_whole(plan))
    with_balance(plan, [whole])
    expected = torch.nn.functional.cross_entropy(whole(inputs).flatten(0, 1), targets.flatten())
    expected.backward()
    grads = {name: parameter.grad for name, parameter in whole.named_parameters()}

    pipeline = make_pipeline(plan, prepare)
    balance = with_balance(plan, [*pipeline.stages.values()], loss_scale=loss_scale)
    loss = pipeline.step(*own_rows(pipeline, inputs, targets), loss_scale=loss_scale)
    case = plan.scenario.to_dict()
    for stage in pipeline.stages.values():
        names = [step.name for step in stage.steps] + ["loss"] * stage.stage.has_head
        assert names == [op.name for op in stage_ops(setup, stage.stage, "F")], case
    torch.testing.assert_close(loss, expected.detach())
    norm = torch.cat([grad.flatten() for grad in grads.values()]).norm()
    torch.testing.assert_close(pipeline.grad_norm(), norm, rtol=1e-4, atol=0)
    for shard in shards_of_rank(pipeline, tied_groups(plan)):
        if shard.tensor.requires_grad:
            grad = grads[shard.name]
            for piece in shard.pieces(shard.rows_of(shard.tensor.grad)):
                error = (piece.values - piece.part_of(grad)).abs().max()
                assert error <= 1e-4 * grad.abs().max(), (shard.name, case)
    return balance.end_step(torch.device("cpu"))


def check_steps(plans, **options):
    return [check_step(plan, **options) for plan in plans]
