"""The side panel's fields, and when each applies. Help and defaults come from the schema."""

from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

from pipeloom.simulator.schedules import AUTO, SCHEDULES
from pipeloom.simulator.spec.device import device_names
from pipeloom.simulator.spec.framework import framework_names
from pipeloom.simulator.spec.models.presets import preset_names
from pipeloom.simulator.spec.scenario import (
    CpExchange,
    DType,
    GivenCosts,
    GradDType,
    Recompute,
    RecomputedPart,
    Scenario,
    SplitRule,
    TpOverlap,
    Use,
    keys_for,
)
from pipeloom.simulator.spec.setup import Setup
from pipeloom.web.figures.style import Json

# The keys that each of the panel's three kinds of scenario does not read.
_UNREAD = {
    "model": {"costs", *keys_for(Use.INFERENCE)},
    "costs": {"model", *keys_for(Use.MODEL, Use.PRICING, Use.RUN, Use.INFERENCE)},
    "inference": {*keys_for(Use.TRAINING)},
}


class Field(NamedTuple):
    key: str
    label: str
    kind: Literal["number", "amounts", "list", "factors", "choice", "parts", "switch"] = "number"
    columns: int = 3  # Of the panel's six columns.
    choices: tuple[str | int, ...] = ()
    when: Callable[[Setup], object] | None = None  # Without it, the field always applies.
    hint: str | None = None  # Shown in an empty field that has no default.

    def to_dict(self) -> Json:
        table, _, name = self.key.rpartition(".")
        known = (GivenCosts if table else Scenario).model_fields[name]
        return self._asdict() | {
            "when": self.when is not None,
            "help": ": ".join(filter(None, [self.key, known.description])),
            # Without a schedule of the user's own, the dashboard shows the best.
            "default": None if known.default_factory or name == "schedule" else known.default,
            "sources": [kind for kind, keys in _UNREAD.items() if (table or name) not in keys],
            "parts": get_args(RecomputedPart) if self.kind == "parts" else (),
        }


def sections() -> dict[str, list[Field]]:
    return {
        "Model": [Field("model", "Preset or file", "choice", 6, tuple(preset_names()))],
        "Costs per stage": [
            Field("costs.forward_ms", "Forward, ms: one number, or one per stage", "amounts", 6),
            Field("costs.backward_ms", "Backward in one job, ms", "amounts", 6),
            Field("costs.backward_input_ms", "Split backward: input gradient, ms", "amounts", 6),
            Field("costs.backward_weight_ms", "Split backward: weight gradient, ms", "amounts", 6),
            Field("costs.optimizer_ms", "Optimizer, ms", "amounts"),
            Field("costs.p2p_ms", "Transfer, ms"),
            Field("costs.activation_gib", "Activations, GiB", "amounts", 6),
        ],
        "Device": [
            Field("device", "Type", "choice", 3, tuple(device_names())),
            Field("memory_gib", "Memory, GiB"),
            Field("gpus_per_node", "GPUs per node"),
            Field("inter_node_gbit_s", "Network, Gbit/s"),
        ],
        "Layout": [
            Field("pp", "Pipeline", columns=2),
            Field("tp", "Tensor", columns=2),
            Field("dp", "Data", columns=2),
            Field("ep", "Expert", columns=2, when=_has_experts),
            Field("expert_tp", "Expert tensor", columns=2, when=_has_experts),
            Field("expert_imbalance", "Imbalance", columns=2, when=_above_one("ep")),
            Field("cp", "Context", columns=2),
            Field("cp_exchange", "Exchange", "choice", 4, get_args(CpExchange), _above_one("cp")),
            Field("schedule", "Your schedule", "choice", 4, (*SCHEDULES, AUTO)),
            Field("virtual_stages", "Stages/rank", columns=2),
            Field("layer_split", "Layer split: a rule, or a list", "list", 4, get_args(SplitRule)),
            Field("auto_budget_s", "Auto's budget, s", when=lambda setup: setup.schedule == AUTO),
        ],
        "Batch": [
            Field("micro_batches", "Micro-batches"),
            Field("global_batch_size", "or global batch"),
            Field("micro_batch_size", "Micro-batch size"),
            Field("seq_len", "Sequence length"),
            Field("prompt_len", "Prompt tokens"),
            Field("new_tokens", "New tokens"),
        ],
        "Days and cost": [
            Field("tokens", "Tokens to train on", hint="such as 2T"),
            Field("gpu_hour_price", "Price per GPU hour", when=lambda setup: setup.tokens),
        ],
        "Memory and precision": _memory_fields(),
        "Software": _software_fields(),
        "Fine-tuning": [
            Field("lora_rank", "LoRA rank", columns=2, hint="none"),
            Field("lora_alpha", "Alpha", columns=2, when=_has_lora),
            Field("lora_dropout", "Dropout", columns=2, when=_has_lora),
            Field("lora_targets", "Targets", "list", 6, when=_has_lora, hint="all linear layers"),
        ],
        "Stragglers": [
            Field("slow_ranks", "Slow ranks", "factors", hint="rank: factor"),
            Field("slow_links", "Slow links", "factors", hint="rank: factor"),
        ],
    }


def _memory_fields() -> list[Field]:
    return [
        Field("recompute", "Recompute", "parts", 3, get_args(Recompute)),
        Field(
            "recompute_layers",
            "Layers per stage",
            "list",
            when=lambda setup: setup.recompute == "full",
            hint="all",
        ),
        Field("zero", "ZeRO (2, 3: FSDP)", "choice", 3, (0, 1, 2, 3), _has_replicas),
        Field("dtype", "Precision", "choice", 3, get_args(DType)),
        Field("grad_dtype", "Gradients", "choice", 3, get_args(GradDType)),
        Field("fp8", "FP8 matmuls", "switch", when=_takes_fp8),
        Field("fp32_residual", "fp32 residual", "switch"),
    ]


def _software_fields() -> list[Field]:
    return [
        Field("framework", "Priced as", "choice", 3, tuple(framework_names())),
        Field("tp_overlap", "TP overlap", "choice", 3, get_args(TpOverlap), _above_one("tp")),
        Field("p2p_overlap", "P2P overlap", "switch", when=_above_one("pp")),
        Field("dp_overlap", "DP overlap", "switch", when=_has_replicas),
        Field("ep_overlap", "EP overlap", "switch", when=_above_one("ep")),
        Field("sequence_parallel", "Seq. parallel", "switch", when=_above_one("tp")),
        Field("scatter_gather", "Scatter/gather", "switch", when=_above_one("tp")),
        Field("flash_attention", "Flash attention", "switch"),
        Field("compile", "Compile", "switch"),
    ]


def _above_one(key: str) -> Callable[[Setup], bool]:
    return lambda setup: getattr(setup, key) > 1


def _has_experts(setup: Setup) -> bool:
    return bool(setup.model and setup.model.experts)


def _has_replicas(setup: Setup) -> bool:
    return setup.dp * setup.cp > 1


def _has_lora(setup: Setup) -> bool:
    return setup.lora_rank is not None


def _takes_fp8(setup: Setup) -> bool:
    return setup.device.fp8_tflops is not None and setup.dtype == "bf16"
