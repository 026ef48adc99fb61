"""Megatron's flags as a scenario. An absent flag means Megatron's default, not Pipeloom's."""

import re
from collections.abc import Mapping
from typing import Any

from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import MAX_STAGES
from pipeloom.simulator.formats.importing import Imported, ImportOptions, overridden, unpriced_notes
from pipeloom.simulator.formats.megatron_config import config_flags
from pipeloom.simulator.formats.megatron_flags import Flags, UndecidedError
from pipeloom.simulator.formats.megatron_layout import parse_layout
from pipeloom.simulator.formats.megatron_model import read_model, required_count
from pipeloom.simulator.formats.megatron_script import script_flags
from pipeloom.simulator.formats.megatron_switches import (
    read_framework,
    read_recompute,
    read_switches,
)
from pipeloom.simulator.formats.megatron_unread import (
    list_unpriced,
    notes_on_unread,
    refuse_misspelt,
)
from pipeloom.simulator.formats.megatron_vocab import read_vocab
from pipeloom.simulator.spec.scenario import Scenario

_LAYOUT = "--pipeline-model-parallel-layout"
_LAYERS_PER_STAGE = "--num-layers-per-virtual-pipeline-stage"
_STAGES_PER_RANK = "--num-virtual-stages-per-pipeline-rank"
_GROUP = "--microbatch-group-size-per-virtual-pipeline-stage"


def read_megatron(text: str, options: ImportOptions | None = None) -> Imported:
    """Read a launch script or bare flags. Raise `InputError` for flags that cannot be priced."""
    options = options or ImportOptions()
    try:
        return import_flags(script_flags(text, options), options)
    except UndecidedError:
        if not options.approximate:
            raise
    return import_flags(script_flags(text, options, lenient=True), options)


def read_megatron_config(document: Mapping[Any, Any], options: ImportOptions) -> Imported:
    flags = config_flags(document, options.approximate)
    return import_flags(flags, options, lists_unread="language_model" not in document)


def import_flags(flags: Flags, options: ImportOptions, lists_unread: bool = True) -> Imported:
    """Without `lists_unread`, say nothing of idle flags: the source holds every default too."""
    list_unpriced(flags)
    scenario = _scenario(flags, options)
    if lists_unread and not options.approximate:
        refuse_misspelt(flags)
    notes = [*unpriced_notes(flags.unpriced, options), *dict.fromkeys(flags.notes)]
    rounds_down = flags.has("--decrease-batch-size-if-needed")
    notes += notes_on_unread(flags) if lists_unread else []
    scenario, notes = overridden(scenario, flags.gpus, options, notes)
    if rounds_down and (batch := scenario.global_batch_size):
        at_once = scenario.dp * scenario.micro_batch_size
        scenario = scenario.replace(global_batch_size=batch - batch % at_once or batch)
    return Imported(scenario, notes)


def _scenario(flags: Flags, options: ImportOptions) -> Scenario:
    tp, pp, cp, ep = (
        flags.count(f"--{axis}-parallel-size")
        for axis in ("tensor-model", "pipeline-model", "context", "expert-model")
    )
    tp = tp or flags.count("--model-parallel-size")  # Its name before pipelines.
    expert_tp = flags.count("--expert-tensor-parallel-size")
    model = read_model(flags)
    lengths = ["--seq-length", "--encoder-seq-length"]
    seq_len = required_count(flags, *lengths, *["--max-position-embeddings"] * options.approximate)
    split = _layer_split(flags, model["layers"], pp or 1)
    if "m" in flags.peek(_LAYOUT) and not model["mtp_layers"]:
        raise InputError(f"{_LAYOUT} has multi-token prediction, m. Give --mtp-num-layers.")
    keys = {
        **_pipeline(flags, split, pp or 1),
        **_batch(flags),
        **read_switches(flags, tp or 1, pp or 1, cp or 1, ep or 1),
        **read_recompute(flags, model, max(split)),
    }
    keys["framework"] = read_framework(flags, model, keys)
    if model.get("experts"):
        keys["expert_tp"] = None if expert_tp == (tp or 1) else expert_tp
    model["vocab"] = 1 if "model" in options.overrides else read_vocab(flags, tp or 1, options)
    keys |= {"tp": tp, "pp": pp, "cp": cp, "ep": ep, "gpus_per_node": flags.gpus_per_node}
    return Scenario(model=model, seq_len=seq_len, **keys)


def _batch(flags: Flags) -> dict[str, Any]:
    batch = flags.count("--global-batch-size")
    growth = re.findall(r":([0-9]{1,9})", " ".join(flags.texts("--step-batch-size-schedule")))
    batch = int(growth[-1]) if growth else batch
    if batch and (growth or "--rampup-batch-size" in flags.values):
        flags.asked.add("--rampup-batch-size")
        flags.notes.append(f"The batch grows during the run. It is priced at its last, {batch:,}.")
    return {
        "micro_batch_size": flags.count("--micro-batch-size") or flags.count("--batch-size"),
        "global_batch_size": batch,
        "micro_batches": None if batch else 1,
    }


def _pipeline(flags: Flags, split: tuple[int, ...], pp: int) -> dict[str, Any]:
    interleaved = len(split) > pp > 1
    blocking = flags.has("--no-overlap-p2p-communication") or (pp > 1 and not interleaved)
    if (flags.count(_GROUP) or pp) != pp and interleaved:
        flags.cannot_price("groups of other than pp micro-batches", _GROUP)
    layer_split: object = "even" if len(set(split)) == 1 or pp == 1 else split
    if 0 in split[1:-1] and pp > 1:
        flags.cannot_price("an inner stage without layers", _LAYOUT)
        layer_split = "balanced"
    return {
        "schedule": "Interleaved1F1B" if interleaved else None,
        "virtual_stages": len(split) // pp if interleaved else None,
        "layer_split": layer_split,
        "p2p_overlap": not blocking,
    }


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
    if pp == 1:  # Megatron interleaves only a pipeline.
        return (layers,)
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
