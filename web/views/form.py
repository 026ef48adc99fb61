"""The side panel's fields. Their help, choices and defaults come from the scenario's schema."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

from pipeloom.simulator.base.schema import Schema
from pipeloom.simulator.formats.targets import TARGETS
from pipeloom.simulator.schedules import AUTO, SCHEDULES
from pipeloom.simulator.spec.device import device_names
from pipeloom.simulator.spec.framework_limits import FRAMEWORKS
from pipeloom.simulator.spec.models.presets import preset_names
from pipeloom.simulator.spec.scenario import DType, GivenCosts, Recompute, Scenario, TpOverlap
from pipeloom.simulator.spec.setup import MODEL_KEYS, PRICING_KEYS, RUN_KEYS
from pipeloom.web.figures.progress import progress_figures
from pipeloom.web.figures.style import Json

EXAMPLE = {
    "model": "llama3-70b",
    "device": "h100",
    "pp": 4,
    "tp": 8,
    "dp": 2,
    "micro_batches": 12,
    "seq_len": 8192,
    "sequence_parallel": True,
    "zero": 1,
}
EXAMPLE_COSTS = {
    "forward_ms": 10,
    "backward_input_ms": 11,
    "backward_weight_ms": 9,
    "p2p_ms": 2,
    "optimizer_ms": 8,
    "activation_gib": 8,
}
_MODEL_ONLY = {"model", *MODEL_KEYS, *PRICING_KEYS, *RUN_KEYS}


class _Field(NamedTuple):
    key: str
    label: str
    kind: Literal["number", "list", "factors", "choice", "switch"] = "number"
    columns: int = 3  # Of the panel's six columns.
    choices: tuple[str | int, ...] = ()


def choices_view(_: Scenario, options: Mapping[str, Any]) -> Json:
    """What the page needs before it has a scenario."""
    Schema.parse(options)
    return {
        "example": EXAMPLE,
        "example_costs": EXAMPLE_COSTS,
        "sections": [
            {"title": title, "fields": list(map(_describe, fields))}
            for title, fields in _sections().items()
        ],
        "frameworks": list(FRAMEWORKS),
        "run_figures": progress_figures(),
        "exports": [
            {"name": target.name, "file_name": target.file_name, "summary": target.summary}
            for target in TARGETS.values()
        ],
    }


def _sections() -> dict[str, list[_Field]]:
    return {
        "Model": [_Field("model", "Preset", "choice", 6, tuple(preset_names()))],
        "Costs per stage": [
            _Field("costs.forward_ms", "Forward, ms: one number, or one per stage", "list", 6),
            _Field("costs.backward_ms", "Backward, ms", "list", 6),
            _Field("costs.backward_input_ms", "or its halves: input gradient, ms", "list", 6),
            _Field("costs.backward_weight_ms", "and weight gradient, ms", "list", 6),
            _Field("costs.optimizer_ms", "Optimizer, ms", "list"),
            _Field("costs.p2p_ms", "Transfer, ms"),
            _Field("costs.activation_gib", "Activations, GiB", "list", 6),
        ],
        "Device": [
            _Field("device", "Type", "choice", 3, tuple(device_names())),
            _Field("memory_gib", "Memory, GiB"),
            _Field("gpus_per_node", "GPUs per node"),
            _Field("inter_node_gbit_s", "Network, Gbit/s"),
        ],
        "Layout": [
            _Field("pp", "Pipeline", columns=2),
            _Field("tp", "Tensor", columns=2),
            _Field("dp", "Data", columns=2),
            _Field("schedule", "Your schedule", "choice", 4, (*SCHEDULES, AUTO)),
            _Field("virtual_stages", "Stages/rank", columns=2),
            _Field("layer_split", "Layer split: balanced, even, or a list", "list", 6),
        ],
        "Batch": [
            _Field("micro_batches", "Micro-batches"),
            _Field("global_batch_size", "or global batch"),
            _Field("micro_batch_size", "Micro-batch size"),
            _Field("seq_len", "Sequence length"),
        ],
        "Switches": [
            _Field("recompute", "Recompute", "choice", 3, get_args(Recompute)),
            _Field("tp_overlap", "TP overlap", "choice", 3, get_args(TpOverlap)),
            _Field("dtype", "Precision", "choice", 3, get_args(DType)),
            _Field("zero", "ZeRO stage", "choice", 3, (0, 1, 2, 3)),
            _Field("p2p_overlap", "P2P overlap", "switch"),
            _Field("dp_overlap", "DP overlap", "switch"),
            _Field("sequence_parallel", "Seq. parallel", "switch"),
            _Field("flash_attention", "Flash attention", "switch"),
            _Field("scatter_gather", "Scatter/gather", "switch"),
            _Field("fp32_residual", "fp32 residual", "switch"),
            _Field("compile", "Compile", "switch"),
        ],
        "Stragglers": [
            _Field("slow_ranks", "Slow ranks", "factors"),
            _Field("slow_links", "Slow links", "factors"),
        ],
    }


def _describe(field: _Field) -> Json:
    table, _, name = field.key.rpartition(".")
    known = (GivenCosts if table else Scenario).model_fields[name]
    return field._asdict() | {
        "help": ": ".join(filter(None, [field.key, known.description])),
        # Without a schedule of the user's own, the dashboard shows the best.
        "default": None if known.default_factory or name == "schedule" else known.default,
        "only_with": table or ("model" if name in _MODEL_ONLY else None),
    }
