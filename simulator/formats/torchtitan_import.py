"""Reads a torchtitan config as a scenario."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.formats.importing import Imported, ImportOptions, overridden, unpriced_notes
from pipeloom.simulator.formats.shell_sources import Sources
from pipeloom.simulator.formats.torchtitan_settings import Settings, dotted, read_settings
from pipeloom.simulator.schedules import canonical_name, stages_per_rank
from pipeloom.simulator.spec.models.presets import preset_model
from pipeloom.simulator.spec.models.torchtitan_flavors import FLAVORS, RETIRED_FLAVORS, flavor_model
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario

_OWN_SECTIONS = {"job", "training", "parallelism", "activation_checkpoint"}
_DEEPSPEED_KEYS = {"zero_optimization", "train_micro_batch_size_per_gpu", "train_batch_size"}
_FP8_CONVERTER = re.compile(r"(quantize\.\w+\.)?(float8|mx|mxfp8)")
_ATTENTION_SUFFIX = re.compile(r"_(flex|varlen)(_attn)?$")
_SCHEDULES = {"zbvzerobubble": "ZBV", "flexibleinterleaved1f1b": "Interleaved1F1B"}


def is_torchtitan_config(document: Mapping[str, Any]) -> bool:
    model = document.get("model")
    has_flavor = isinstance(model, Mapping) and "flavor" in model
    return has_flavor or sum(isinstance(document.get(key), Mapping) for key in _OWN_SECTIONS) > 1


def refuse_deepspeed(document: Mapping[str, Any]) -> None:
    if _DEEPSPEED_KEYS & document.keys():
        raise InputError(
            "this is a DeepSpeed config, which Pipeloom does not read: it names no model and no "
            "layout. Write a scenario with model and dp, and give zero_optimization.stage as zero, "
            "train_micro_batch_size_per_gpu as micro_batch_size, and gradient_accumulation_steps "
            "as micro_batches. Offloading is not priced."
        )


def read_torchtitan_config(document: Mapping[str, Any], options: ImportOptions) -> Imported:
    return import_values(dict(dotted(document)), None, options, [])


def import_values(
    values: Mapping[str, Any], gpus: int | None, options: ImportOptions, notes: list[str]
) -> Imported:
    """Return the scenario of settings by their dotted names, run on `gpus` if that is known."""
    settings, unknown, counts_micro_batches = read_settings(values)
    model = options.overrides.get("model") or _model(settings)
    keys: dict[str, Any] = {"model": model, **_switches(settings)}
    architecture = resolve(Scenario(model=model)).model
    assert architecture is not None
    if architecture.experts:
        keys["ep"] = settings.expert_parallel_degree
        keys["expert_tp"] = settings.expert_tensor_parallel_degree if keys["ep"] > 1 else None
    keys |= _pipeline(settings, architecture.layers, options)
    keys |= _recomputation(settings, keys.get("layer_split") or [architecture.layers])
    keys |= _batch(settings, counts_micro_batches)
    if keys.get("ep", 1) > 1 and keys.get("schedule") == "DualPipeV":
        keys["ep_overlap"] = settings.pipeline_parallel_expert_parallel_overlap
    if options.keeps_framework:
        keys["framework"] = _framework(settings)

    replicas, shards = settings.data_parallel_replicate_degree, settings.data_parallel_shard_degree
    unsharded = keys["tp"] * keys["cp"] * keys["pp"] * replicas
    if shards > 0:
        gpus = unsharded * shards
    elif gpus is None and replicas > 1:
        gpus = unsharded
        notes = [*notes, "The file gives no GPU count, so each replica is taken as unsharded."]
    only_replicates = replicas > 1 and gpus == unsharded and keys["cp"] == 1
    is_sharded = settings.data_parallel_type == "fsdp" and not only_replicates
    by_policy = {"always": 3, "never": 2, "default": 3 if keys["pp"] == 1 else 2}
    keys["zero"] = by_policy[settings.fsdp_reshard_after_forward] if is_sharded else 0
    unpriced = [*_unpriced(settings, is_sharded), *(f"the unknown setting {it}" for it in unknown)]
    scenario, notes = overridden(Scenario(**keys), gpus, options, notes)
    if scenario.pp > 1 and settings.global_batch_size > settings.local_batch_size * scenario.dp:
        unpriced.append("draining the pipeline after each local batch (global_batch_size)")
    return Imported(scenario, [*notes, *unpriced_notes(unpriced, options)])


def _model(settings: Settings) -> object:
    flavor = settings.name, _ATTENTION_SUFFIX.sub("", settings.flavor)
    if flavor in RETIRED_FLAVORS:
        return RETIRED_FLAVORS[flavor]
    if flavor not in FLAVORS:
        raise InputError(
            f"Pipeloom does not know the sizes of torchtitan's {flavor[0][:80]} {flavor[1][:80]}. "
            "Give them by --model: a preset, a Hugging Face id or a config.json.",
            "model",
        )
    model, preset = flavor_model(flavor), FLAVORS[flavor][0]
    return preset if model == preset_model(preset) else model


def _switches(settings: Settings) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "tp": settings.tensor_parallel_degree,
        "cp": settings.context_parallel_degree,
        "pp": settings.pipeline_parallel_degree,
        "seq_len": settings.seq_len,
        "dtype": "bf16" if settings.mixed_precision_param == "bfloat16" else "fp32",
        "grad_dtype": "bf16" if settings.mixed_precision_reduce == "bfloat16" else "fp32",
        "compile": settings.compile and "model" in settings.components,
        "fp8": bool(settings.enable_float8_linear or settings.fp8_linear)
        or any(map(_FP8_CONVERTER.fullmatch, settings.converters)),
    }
    if keys["tp"] > 1:
        keys["sequence_parallel"] = settings.enable_sequence_parallel
        keys["scatter_gather"] = settings.enable_sequence_parallel
        keys["tp_overlap"] = "pipelined" if settings.enable_async_tensor_parallel else "none"
    return keys


def _framework(settings: Settings) -> object:
    changes: dict[str, Any] = {}
    if settings.compile and "loss" in settings.components:
        changes["fused"] = ["loss"]
    if settings.expert_parallel_comm_backend == "deepep":
        changes["dispatch"] = "per_node"
    return {"base": "torchtitan", **changes} if changes else "torchtitan"


def _batch(settings: Settings, counts_micro_batches: bool) -> dict[str, int]:
    local, pp = settings.local_batch_size, settings.pipeline_parallel_degree
    count = 1
    if pp > 1:
        size = settings.pipeline_parallel_microbatch_size
        count = settings.pipeline_parallel_microbatches or (pp if counts_micro_batches else local)
        count = local // size if size else count
        if local % (size or count):
            raise InputError(f"the batch size {local} is no multiple of {size or count}.")
    if settings.global_batch_size > 0:
        return {"micro_batch_size": local // count, "global_batch_size": settings.global_batch_size}
    return {"micro_batch_size": local // count, "micro_batches": count}


def _pipeline(settings: Settings, layers: int, options: ImportOptions) -> dict[str, Any]:
    pp = settings.pipeline_parallel_degree
    if pp == 1:
        return {}
    typed = settings.pipeline_parallel_schedule
    schedule = _SCHEDULES.get(typed.lower().replace("_", "")) or canonical_name(typed)
    split = _layer_split(settings, layers, pp * stages_per_rank(schedule)[0])
    if len(split) % pp:
        raise InputError(f"the config makes {len(split)} stages, which {pp} ranks cannot share.")
    if name := settings.pipeline_parallel_schedule_csv:
        found = Sources(options.folder, options.within).find(name, None)
        if found is None:
            raise InputError(f"there is no {name[:200]} beside the file. Put the schedule there.")
        schedule = str(found)
    return {"schedule": schedule, "virtual_stages": len(split) // pp, "layer_split": split}


def _layer_split(settings: Settings, layers: int, stages: int) -> list[int]:
    if parts := settings.module_fqns_per_model_part:
        return [sum(name.startswith("layers.") for name in part) for part in parts]
    if points := settings.pipeline_parallel_split_points:
        if not all(re.fullmatch(r"layers\.[0-9]{1,9}", point) for point in points):
            raise InputError("pipeline_parallel_split_points should be layers, such as layers.4.")
        starts = [0, *(int(point.removeprefix("layers.")) for point in points), layers]
        return [stop - start for start, stop in pairwise(starts)]
    # The embedding and the head count as some layers, and the first stages take what is left over.
    first = settings.pipeline_parallel_first_stage_less_layers
    last = settings.pipeline_parallel_last_stage_less_layers
    total = first + layers + last
    if per_stage := settings.pipeline_parallel_layers_per_stage:
        stages = -(-total // per_stage)
    if stages > layers + 2 or total // stages < max(first, last, 1):
        raise InputError(f"{stages:,} stages are too many for the model's {layers} layers.")
    split = [total // stages + (stage < total % stages) for stage in range(stages)]
    split[0] -= first
    split[-1] -= last
    return split


def _recomputation(settings: Settings, split: list[int]) -> dict[str, Any]:
    mode, every = settings.mode, settings.selective_ac_option
    if mode != "selective" or every == "op":
        return {"recompute": "none" if mode == "memory_budget" else mode}
    counts = [layers // every for layers in split]  # Every n-th layer, whole.
    return {"recompute": "full", "recompute_layers": counts if len(set(counts)) > 1 else counts[0]}


def _unpriced(settings: Settings, is_sharded: bool) -> Iterator[str]:
    converters = [name[:80] for name in settings.converters if not _FP8_CONVERTER.fullmatch(name)]
    found = {
        "hybrid sharding (data_parallel_replicate_degree)": (
            is_sharded and settings.data_parallel_replicate_degree > 1
        ),
        "offloading (enable_cpu_offload)": settings.enable_cpu_offload,
        "16-bit optimizer state (training.dtype)": settings.dtype == "bfloat16",
        "recomputation by the compiler (memory_budget)": settings.mode == "memory_budget",
        "gathered logits (disable_loss_parallel)": (
            settings.disable_loss_parallel and settings.tensor_parallel_degree > 1
        ),
        "norms other than RMSNorm (norm_type)": "rmsnorm" not in settings.norm_type,
        "optimizers other than Adam (optimizer.name)": not settings.optimizer.startswith("Adam"),
        "updates inside the backward (early_step_in_backward)": settings.early_step_in_backward,
        f"the converters {', '.join(converters)}": converters,
    }
    return (what for what, is_set in found.items() if is_set)
