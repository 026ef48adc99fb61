"""The op lists into which the cuts of plan format 1 count.

They record the past, so they owe nothing to the cost model and never follow it.
"""

from pipeloom.simulator.costs.ops import BlockId
from pipeloom.simulator.plan.cuts import OpId, op_ids
from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.setup import Setup

# `name:a,b` is an op that is there only if conditions `a` and `b` of `_conditions` both hold.
_FORWARD = {
    "embedding": "embedding reduce_scatter:sp all_reduce:tp positions:gpt",
    "layer": """
        attention_norm all_gather:sp qkv_proj qk_norm:qk_norm rotary:llama
        attention:flash
        attention_scores:plain softmax:plain attention_dropout:plain,gpt attention_values:plain
        out_proj reduce_scatter:sp all_reduce:tp attention_residual
        mlp_norm all_gather:sp up_proj activation
        down_proj reduce_scatter:sp all_reduce:tp mlp_residual
    """,
    "head": "final_norm all_gather:sp lm_head loss",
}
# B's ops. I has all but the weight gradients, and W only those. Under full recomputation, a layer's
# forward ops come first.
_BACKWARD = {
    "embedding": "positions_weight_grad:gpt all_gather:sp embedding_weight_grad",
    "layer": """
        mlp_residual_grad all_gather:sp down_proj_grad down_proj_weight_grad activation_grad
        up_proj_grad up_proj_weight_grad reduce_scatter:sp all_reduce:tp mlp_norm_grad
        attention_residual_grad all_gather:sp out_proj_grad out_proj_weight_grad
        attention:selective,flash
        attention_scores:selective,plain softmax:selective,plain
        attention_dropout:selective,plain,gpt attention_values:selective,plain
        attention_grad:flash
        attention_values_grad:plain attention_dropout_grad:plain,gpt
        softmax_grad:plain attention_scores_grad:plain
        rotary_grad:llama qk_norm_grad:qk_norm
        qkv_proj_grad qkv_proj_weight_grad reduce_scatter:sp all_reduce:tp attention_norm_grad
    """,
    "head": """
        loss_grad lm_head_grad lm_head_weight_grad reduce_scatter:sp all_reduce:tp final_norm_grad
    """,
}


def format_1_op_ids(setup: Setup, stage: Stage, kind: Kind) -> list[OpId]:
    conditions = _conditions(setup)
    names = {block: _names(block, kind, conditions) for block in _FORWARD}
    parts: list[tuple[BlockId, list[str]]] = [(layer, names["layer"]) for layer in stage.layers]
    if stage.has_embedding:
        parts.insert(0, ("embedding", names["embedding"]))
    if stage.has_head:
        parts.append(("head", names["head"]))
    return op_ids(parts if kind == "F" else reversed(parts))


def _conditions(setup: Setup) -> set[str]:
    assert setup.model is not None
    holds = {
        "llama": setup.model.gated_mlp,
        "gpt": not setup.model.gated_mlp,
        "qk_norm": setup.model.qk_norm,
        "sp": setup.tp > 1 and setup.sequence_parallel,
        "tp": setup.tp > 1 and not setup.sequence_parallel,
        "flash": setup.flash_attention,
        "plain": not setup.flash_attention,
        "selective": setup.recompute == "selective",
        "full": setup.recompute == "full",
    }
    return {name for name in holds if holds[name]}


def _names(block: str, kind: Kind, conditions: set[str]) -> list[str]:
    redone = _FORWARD[block] if block == "layer" and "full" in conditions else ""
    listed = _FORWARD[block] if kind == "F" else f"{redone} {_BACKWARD[block]}"
    entries = (entry.replace(":", ",").split(",") for entry in listed.split())
    names = [name for name, *needs in entries if conditions.issuperset(needs)]
    if kind in "IW":
        return [name for name in names if name.endswith("_weight_grad") == (kind == "W")]
    return names
