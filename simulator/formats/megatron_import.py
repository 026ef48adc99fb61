"""Megatron's flags as a scenario. An absent flag means Megatron's default, not Pipeloom's."""

import re
from typing import Any

from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import MAX_STAGES
from pipeloom.simulator.formats.importing import Imported, ImportOptions, overridden
from pipeloom.simulator.formats.megatron_flags import (
    notes_on_unread,
    refuse_misspelt,
    refuse_unpriced,
)
from pipeloom.simulator.formats.megatron_layout import parse_layout
from pipeloom.simulator.formats.megatron_model import read_model, required_count
from pipeloom.simulator.formats.megatron_script import Flags
from pipeloom.simulator.spec.scenario import Scenario

_LAYOUT = "--pipeline-model-parallel-layout"
_LAYERS_PER_STAGE = "--num-layers-per-virtual-pipeline-stage"
_STAGES_PER_RANK = "--num-virtual-stages-per-pipeline-rank"


def read_megatron(text: str, options: ImportOptions | None = None) -> Imported:
    """Read a launch script or bare flags. Raise `InputError` for a flag that cannot be priced."""
    flags, options = Flags(text), options or ImportOptions()
    gpus, per_node = _gpus(flags)
    refuse_unpriced(flags)
    tp = flags.count("--tensor-model-parallel-size")
    pp = flags.count("--pipeline-model-parallel-size")
    model = read_model(flags, tp or 1)
    split = _layer_split(flags, model["layers"], pp or 1)
    interleaved = len(split) > (pp or 1)
    blocking = flags.has("--no-overlap-p2p-communication") or (len(split) > 1 and not interleaved)
    micro_batch_size = flags.count("--micro-batch-size")
    global_batch_size = flags.count("--global-batch-size")
    scenario = Scenario(
        model=model,
        tp=tp,
        pp=pp,
        gpus_per_node=per_node,
        schedule="Interleaved1F1B" if interleaved else None,
        virtual_stages=len(split) // (pp or 1) if interleaved else None,
        layer_split="even" if len(set(split)) == 1 else split,
        p2p_overlap=not blocking,
        seq_len=required_count(flags, "--seq-length", "--encoder-seq-length"),
        micro_batch_size=micro_batch_size,
        global_batch_size=global_batch_size,
        micro_batches=None if global_batch_size else 1,
        recompute=_recompute(flags, max(split)),
        dtype=_dtype(flags),
        flash_attention=_flash_attention(flags),
        **_switches(flags),
    )
    refuse_misspelt(flags)
    return overridden(scenario, gpus, options, [*flags.notes, *notes_on_unread(flags)])


def _layer_split(flags: Flags, layers: int, pp: int) -> tuple[int, ...]:
    layout = flags.text(_LAYOUT)
    per_stage, per_rank = flags.count(_LAYERS_PER_STAGE), flags.count(_STAGES_PER_RANK)
    first, last = (
        flags.count(f"--decoder-{end}-pipeline-num-layers", least=0) for end in ("first", "last")
    )
    embedding, loss = (
        flags.has(f"--account-for-{part}-in-pipeline-split") for part in ("embedding", "loss")
    )
    uneven = first is not None or last is not None
    if sum(given is not None for given in (layout, per_stage, per_rank)) > 1:
        raise InputError(f"give one of {_LAYOUT}, {_LAYERS_PER_STAGE} and {_STAGES_PER_RANK}.")
    if layout is not None:
        if uneven or embedding or loss:
            raise InputError(f"{_LAYOUT} places every layer. Remove the other flags that do.")
        return _checked_layout(parse_layout(layout), layers, pp)
    # The embedding and the loss may each take the place of a layer.
    slots = layers + embedding + loss
    per_rank = _share(slots, pp * per_stage, "layers of a round") if per_stage else per_rank or 1
    if pp * per_rank > MAX_STAGES:
        raise LimitError(f"{pp * per_rank:,} stages are above the limit of {MAX_STAGES:,}.")
    ends = {rank: count for rank, count in ((0, first), (pp - 1, last)) if count is not None}
    middle = _share(slots - sum(ends.values()), pp - len(ends), "ranks")
    split = [_share(ends.get(rank, middle), per_rank, "stages") for rank in range(pp)] * per_rank
    split[0] -= embedding
    split[-1] -= loss
    return tuple(split)


def _checked_layout(split: tuple[int, ...], layers: int, pp: int) -> tuple[int, ...]:
    if sum(split) != layers:
        raise InputError(f"{_LAYOUT} has {sum(split)} layers, but --num-layers is {layers}.")
    if len(split) % pp:
        raise InputError(f"{_LAYOUT} has {len(split)} stages, which {pp} ranks cannot share.")
    return split


def _share(layers: int, parts: int, what: str) -> int:
    if layers < 0 or (layers % parts if parts else layers):
        raise InputError(
            f"{layers} layers do not divide among {parts} {what}, so Megatron would refuse these "
            f"flags. Give {_LAYOUT}."
        )
    return layers // (parts or 1)


def _gpus(flags: Flags) -> tuple[int | None, int | None]:
    """Megatron has no flag for dp. It follows from the number of GPUs that the launcher starts."""
    counted = re.compile("[1-9][0-9]{0,8}")
    per_node, nodes = flags.peek("--nproc-per-node"), flags.peek("--nnodes") or "1"
    world_size = flags.variables.get("WORLD_SIZE", "")
    tasks_per_node = flags.variables.get("SLURM_NTASKS_PER_NODE", "1")
    # Slurm starts the ranks itself. A single task per node is most likely a launcher.
    if not per_node and not world_size and tasks_per_node != "1":
        per_node, nodes = tasks_per_node, flags.variables.get("SLURM_NNODES", "")
    if counted.fullmatch(per_node) and counted.fullmatch(nodes):
        flags.asked |= {"--nproc-per-node", "--nnodes"}
        return int(per_node) * int(nodes), int(per_node) if nodes != "1" else None
    return int(world_size) if counted.fullmatch(world_size) else None, None


def _recompute(flags: Flags, most_layers: int) -> str | None:
    granularity = flags.choice("--recompute-granularity", "selective", "full")
    if flags.has("--recompute-activations"):
        return "selective"
    if flags.has("--checkpoint-activations"):  # The name before 2022.
        return "full"
    if granularity == "full":
        method = flags.choice("--recompute-method", "uniform", "block") or "uniform"
        count = flags.count("--recompute-num-layers") or 1
        if count > 1 if method == "uniform" else count < most_layers:
            raise InputError(
                f"--recompute-method {method} with --recompute-num-layers {count} cannot be "
                "priced. Pipeloom recomputes every layer on its own, as uniform with 1 does."
            )
    return granularity


def _dtype(flags: Flags) -> str:
    bf16, fp16 = flags.has("--bf16"), flags.has("--fp16")
    if bf16 and fp16:
        raise InputError("give --bf16 or --fp16, not both.", "dtype")
    if not flags.has("--accumulate-allreduce-grads-in-fp32") and fp16:
        flags.notes.append("Gradients are priced in fp32; this run keeps them in fp16 as well.")
    return "bf16" if bf16 else "fp16" if fp16 else "fp32"


def _flash_attention(flags: Flags) -> bool:
    backend = flags.choice("--attention-backend", "flash", "fused", "auto", "unfused", "local")
    layers = flags.choice("--transformer-impl", "transformer_engine", "local")
    core_models, asked_for = flags.has("--use-mcore-models"), flags.has("--use-flash-attn")
    if backend is not None:
        return backend not in ("unfused", "local")
    # Transformer Engine picks a fused kernel by itself.
    if asked_for or layers == "transformer_engine" or (core_models and layers is None):
        return True
    flags.notes.append(
        "Attention is priced unfused. If Transformer Engine fuses it, add --use-flash-attn."
    )
    return False


def _switches(flags: Flags) -> dict[str, Any]:
    """Return the keys that one flag sets. None leaves a key unset, and so open to a search."""
    synchronous = flags.has("--no-async-tensor-model-parallel-allreduce")
    if flags.has("--overlap-param-gather"):
        flags.notes.append("The parameters' all-gather is priced in full, though it overlaps.")
    return {
        "sequence_parallel": flags.has("--sequence-parallel") or None,
        "fp32_residual": flags.has("--fp32-residual-connection") or None,
        "zero": 1 if flags.has("--use-distributed-optimizer") else None,
        "dp_overlap": flags.has("--overlap-grad-reduce"),
        "scatter_gather": False if flags.has("--no-scatter-gather-tensors-in-pipeline") else None,
        "tp_overlap": "none" if synchronous else None,
    }
