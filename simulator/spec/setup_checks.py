"""Checks on keys that are each valid, but may not go together."""

from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import MAX_GPUS, MAX_JOBS, MAX_MICRO_BATCHES, MAX_STAGES
from pipeloom.simulator.schedules import stages_per_rank
from pipeloom.simulator.spec.context_checks import check_context_parallel
from pipeloom.simulator.spec.expert_checks import check_experts
from pipeloom.simulator.spec.fp8_checks import check_fp8
from pipeloom.simulator.spec.lora import LORA_KEYS
from pipeloom.simulator.spec.mesh import AXES
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.recompute import check_recompute
from pipeloom.simulator.spec.scenario import Use, keys_for
from pipeloom.simulator.spec.setup import MODEL_KEYS, PRICING_KEYS, RUN_KEYS, Setup
from pipeloom.simulator.spec.transformers_limits import check_transformers_keys

_INFERENCE_KEYS = keys_for(Use.INFERENCE)


def check_setup(setup: Setup) -> None:
    """Raise `InputError` unless a plan can be made from `setup`."""
    if setup.lora_rank and setup.model is not None:
        check_transformers_keys(setup)
    if setup.model is not None:
        check_experts(setup, setup.model)
    _check_size(setup)
    _check_stage_count(setup)
    for key in ("slow_ranks", "slow_links"):
        for rank, _ in getattr(setup, key):
            if rank >= setup.pp:
                raise InputError(f"{key}: there is no rank {rank}; pp is {setup.pp}.", key)
    if setup.model is not None:
        check_fp8(setup)
        _check_layer_split(setup, setup.model)
        _check_sharding(setup, setup.model)
        check_context_parallel(setup, setup.model)
        check_recompute(setup.recompute, setup.recompute_layers, setup.model)
        _check_ep_overlap(setup)
        _check_context(setup, setup.model)


def check_keys_are_read(setup: Setup, costs_written: bool) -> None:
    """Refuse a setting that nothing would read."""
    for key in setup.changed(_INFERENCE_KEYS):
        raise InputError(f"{key} applies only with mode: inference.", key)
    if setup.cp == 1 and setup.changed(["cp_exchange"]):
        raise InputError(
            "cp_exchange applies only with cp above 1. Set cp, or remove it.", "cp_exchange"
        )
    for key in setup.changed(LORA_KEYS) if not setup.lora_rank else ():
        raise InputError(f"{key} applies only with lora_rank. Set that, or remove it.", key)
    if setup.costs is None:
        return
    unread = [*PRICING_KEYS]
    if setup.model is None:
        unread += MODEL_KEYS + RUN_KEYS if costs_written else MODEL_KEYS
    else:  # Pairs are cut from the cost model's op lists.
        unread += [
            "ep_overlap",
            *["tp_overlap"] * (setup.tp_overlap in ("paddle", "best", "pipelined")),
        ]
    for key in setup.changed(unread):
        fix = "or give a model in place of costs" if costs_written else "or give a model"
        raise InputError(
            f"{key} is read by the cost model, which is not used here. Remove it, {fix}.", key
        )


def _check_size(setup: Setup) -> None:
    jobs = 3 * setup.stage_count * setup.micro_batches
    for key, what, count, limit in (
        ("dp", f"GPUs ({' × '.join(AXES)})", setup.gpus, MAX_GPUS),
        ("virtual_stages", "stages", setup.stage_count, MAX_STAGES),
        ("global_batch_size", "micro-batches", setup.micro_batches, MAX_MICRO_BATCHES),
        ("micro_batches", "jobs (3 × stages × micro_batches)", jobs, MAX_JOBS),
    ):
        if count > limit:
            raise LimitError(f"{count:,} {what} are above the limit of {limit:,}.", key)


def _check_stage_count(setup: Setup) -> None:
    allowed = stages_per_rank(setup.schedule)
    if setup.virtual_stages not in allowed:
        needs = allowed[0] if len(allowed) == 1 else f"at least {allowed[0]}"
        raise InputError(
            f"{setup.schedule} needs virtual_stages {needs}, not {setup.virtual_stages}.",
            "virtual_stages",
        )
    per_stage = {f"costs.{key}": value for key, value in setup.costs or ()}
    per_stage |= {"layer_split": setup.layer_split, "recompute_layers": setup.recompute_layers}
    for key, value in per_stage.items():
        if isinstance(value, tuple) and len(value) != setup.stage_count:
            raise InputError(
                f"{key} has {len(value)} entries, but there are {setup.stage_count} stages "
                f"(pp {setup.pp} × virtual_stages {setup.virtual_stages}).",
                key,
            )


def _check_layer_split(setup: Setup, model: Model) -> None:
    split = setup.layer_split
    # The first and last stages may hold only the embedding or the head.
    if setup.stage_count > model.layers + 2:
        raise InputError(
            f"{setup.stage_count} stages are too many for {model.layers} layers, an embedding "
            "and a head. Lower pp or virtual_stages.",
            "pp" if setup.pp > model.layers + 2 else "virtual_stages",
        )
    if isinstance(split, str):
        return
    if sum(split) != model.layers:
        raise InputError(
            f"layer_split sums to {sum(split)}, but the model has {model.layers} layers.",
            "layer_split",
        )
    if 0 in split[1:-1]:
        raise InputError(
            f"layer_split leaves stage {split.index(0, 1)} empty. Only the first and last stages "
            "may have no layers.",
            "layer_split",
        )


def _check_sharding(setup: Setup, model: Model) -> None:
    for layer in model.layer_specs.distinct:
        for name, size in layer.sharded_sizes.items():
            if size % setup.tp:
                raise InputError(f"tp {setup.tp} does not divide the model's {name}, {size}.", "tp")
    if setup.sequence_parallel and setup.seq_len % setup.tp:
        raise InputError(
            f"sequence_parallel needs tp {setup.tp} to divide seq_len {setup.seq_len}.", "seq_len"
        )


def _check_context(setup: Setup, model: Model) -> None:
    if model.learned_positions and setup.seq_len > model.context:
        raise InputError(
            f"seq_len {setup.seq_len} is longer than the model's {model.context} positions.",
            "seq_len",
        )


def _check_ep_overlap(setup: Setup) -> None:
    if setup.ep_overlap and setup.ep == 1:
        raise InputError(
            "ep_overlap hides the experts' all-to-alls, and with ep 1 there are none. Raise ep, "
            "or remove it.",
            "ep_overlap",
        )
