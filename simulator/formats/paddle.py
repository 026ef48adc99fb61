"""A plan as settings for Paddle: Fleet's strategy, the auto-parallel scheduler pass, and flags."""

import json
from collections.abc import Sequence
from typing import Any

from pipeloom.simulator.plan.plan import Plan

# Paddle leaves these to the code that builds the model.
_MODEL_KEYS = (
    "seq_len",
    "dtype",
    "recompute",
    "sequence_parallel",
    "flash_attention",
    "fp32_residual",
)


def paddle_settings(plan: Plan, notes: Sequence[str]) -> str:
    setup = plan.setup
    flags = {
        "FLAGS_1f1b_backward_forward_overlap": setup.tp_overlap == "paddle",
        "FLAGS_mp_async_allreduce_in_backward": setup.tp_overlap == "weight_grad" and setup.tp > 1,
    }
    document: dict[str, Any] = {
        "hybrid_configs": _hybrid_configs(plan),
        "pipeline_configs": {
            "accumulate_steps": setup.micro_batches,
            "micro_batch_size": setup.micro_batch_size,
            "schedule_mode": setup.schedule,
            "enable_partial_send_recv": setup.scatter_gather and not setup.sequence_parallel,
        },
        "scheduler_pass": {
            "schedule_mode": setup.schedule,
            "num_micro_batches": setup.micro_batches,
            "pp_degree": setup.pp,
            "enable_send_recv_overlap": setup.p2p_overlap,
        },
        "environment": {flag: "1" for flag, on in flags.items() if on},
    }
    if setup.model is not None:
        document["model"] = {"layers_per_stage": plan.layer_split}
        document["model"] |= {key: getattr(setup, key) for key in _MODEL_KEYS}
    return json.dumps(document | {"notes": notes}, indent=2) + "\n"


def paddle_notes(plan: Plan) -> list[str]:
    if plan.setup.model is None:
        return []
    return [
        "Paddle has no setting for what is under 'model', the layers of each stage among them. "
        "Build the model that way, or the prediction does not hold."
    ]


def _hybrid_configs(plan: Plan) -> dict[str, Any]:
    setup = plan.setup
    configs: dict[str, Any] = {"dp_degree": setup.dp, "mp_degree": setup.tp, "pp_degree": setup.pp}
    sharded = setup.zero and setup.dp > 1
    if sharded:  # Fleet counts replicas that shard the optimizer on an axis of their own.
        configs |= {"dp_degree": 1, "sharding_degree": setup.dp}
    if setup.dp > 1:
        overlap = "sharding_comm_overlap" if sharded else "dp_comm_overlap"
        configs["pp_configs"] = {overlap: setup.dp_overlap}
    return configs
