"""A plan as settings for Paddle: the strategies of Fleet and of auto-parallel, and flags."""

import json
from collections.abc import Sequence
from typing import Any

from pipeloom.simulator.formats.export_options import ExportOptions
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.spec.setup import Setup

# Paddle leaves these to the code that builds the model.
_MODEL_KEYS = (
    "seq_len",
    "dtype",
    "recompute",
    "sequence_parallel",
    "flash_attention",
    "fp32_residual",
)


def paddle_settings(plan: Plan, notes: Sequence[str], options: ExportOptions) -> str:
    setup, is_older = plan.setup, options.is_for_older_release
    document: dict[str, Any] = {
        "hybrid_configs": _hybrid_configs(setup),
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
            "enable_send_recv_overlap": setup.p2p_overlap and is_older,
        },
        "environment": {},
    }
    reduces_early = setup.tp_overlap == "weight_grad" and setup.tp > 1
    if is_older:
        flags = {
            "FLAGS_1f1b_backward_forward_overlap": setup.tp_overlap == "paddle",
            "FLAGS_mp_async_allreduce_in_backward": reduces_early,
        }
        document["environment"] = {flag: "1" for flag, on in flags.items() if on}
    else:
        document["auto_parallel_strategy"] = _auto_parallel_strategy(setup)
        if reduces_early:
            document["hybrid_configs"]["mp_configs"] = {"mp_async_allreduce": True}
            document["environment"] = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    if setup.model is not None:
        document["model"] = {"layers_per_stage": plan.layer_split}
        document["model"] |= {key: getattr(setup, key) for key in _MODEL_KEYS}
    return json.dumps(document | {"notes": notes}, indent=2) + "\n"


def paddle_notes(plan: Plan) -> list[str]:
    notes = []
    if plan.setup.schedule != "1F1B":
        notes.append(
            f"Dynamic Fleet ignores schedule_mode and runs 1F1B. For {plan.setup.schedule}, use "
            "Paddle's static auto-parallel."
        )
    if plan.setup.model is not None:
        notes.append(
            "Paddle has no setting for what is under 'model', the layers of each stage among "
            "them. Build the model that way, or the prediction does not hold."
        )
    return notes


def _auto_parallel_strategy(setup: Setup) -> dict[str, Any]:
    """Return the argument of `paddle.distributed.Strategy`."""
    strategy: dict[str, Any] = {
        "pipeline": {
            "enable": setup.pp > 1,
            "schedule_mode": setup.schedule,
            "pp_degree": setup.pp,
            "accumulate_steps": setup.micro_batches,
            "micro_batch_size": setup.micro_batch_size,
        }
    }
    if setup.pp == 1 and setup.micro_batches > 1:
        strategy["gradient_merge"] = {"enable": True, "k_steps": setup.micro_batches, "avg": True}
    if setup.zero and setup.dp > 1:
        sharding = {"stage": 1, "degree": setup.dp, "enable_overlap": setup.dp_overlap}
        strategy["sharding"] = {"enable": True, **sharding}
    return strategy


def _hybrid_configs(setup: Setup) -> dict[str, Any]:
    configs: dict[str, Any] = {"dp_degree": setup.dp, "mp_degree": setup.tp, "pp_degree": setup.pp}
    sharded = setup.zero and setup.dp > 1
    if sharded:  # Fleet counts replicas that shard the optimizer on an axis of their own.
        configs |= {"dp_degree": 1, "sharding_degree": setup.dp}
    if setup.dp > 1:
        overlap = "sharding_comm_overlap" if sharded else "dp_comm_overlap"
        configs["pp_configs"] = {overlap: setup.dp_overlap}
    return configs
