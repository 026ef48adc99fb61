"""A setup is a scenario with every name looked up and every default filled in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeloom.simulator.schedules.jobs import Job
from pipeloom.simulator.schedules.shape import Shape
from pipeloom.simulator.spec.device import Device, device_to_dict
from pipeloom.simulator.spec.framework import (
    DEFAULT_FRAMEWORK,
    Framework,
    framework_to_dict,
    load_framework,
)
from pipeloom.simulator.spec.lora import Lora, unknown_targets
from pipeloom.simulator.spec.mesh import Mesh
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.scenario import (
    CpExchange,
    DType,
    GivenCosts,
    GradDType,
    Mode,
    Recompute,
    RecomputedPart,
    Scenario,
    SplitRule,
    TpOverlap,
    Use,
    keys_for,
)

Factors = tuple[tuple[int, float], ...]

PRICING_KEYS = keys_for(Use.PRICING)
MODEL_KEYS = keys_for(Use.MODEL)
RUN_KEYS = keys_for(Use.RUN)
DEVICE_KEYS = keys_for(Use.DEVICE_DEFAULT)
_WRITTEN_IF_CHANGED = keys_for(Use.OMIT_DEFAULT)
DEFAULT_SEQ_LEN = 2048  # Where no model states its context.


@dataclass(frozen=True)
class Setup:
    """Fields mean what the scenario's keys of the same name mean.

    A setup is hashable. `replace` makes a variant of it, unchecked until it is passed to
    `check_setup`.
    """

    model: Model | None
    model_name: str | None  # The preset, Hugging Face id or path. None for an inline model.
    device: Device
    device_name: str | None  # The preset or path. None for an inline device.
    costs: GivenCosts | None  # None when the cost model applies. Always holds both halves.
    memory_gib: float
    gpus_per_node: int
    inter_node_gbit_s: float
    pp: int
    tp: int
    dp: int
    schedule: str  # The registered name, "Auto", or a CSV's path.
    own_jobs: tuple[tuple[Job, ...], ...] | None  # That CSV's jobs.
    virtual_stages: int
    any_placement: bool  # Whether Auto may change `virtual_stages`.
    layer_split: SplitRule | tuple[int, ...]
    seq_len: int
    micro_batch_size: int
    micro_batches: int
    recompute: Recompute | tuple[RecomputedPart, ...]
    dtype: DType
    dtype_given: bool  # A user's own stages are cast only when the scenario asks for it.
    zero: int
    sequence_parallel: bool
    fp32_residual: bool
    flash_attention: bool
    p2p_overlap: bool
    dp_overlap: bool
    scatter_gather: bool
    tp_overlap: TpOverlap
    slow_ranks: Factors
    slow_links: Factors
    auto_budget_s: float
    mode: Mode
    prompt_len: int | None
    new_tokens: int | None
    framework: Framework = field(default_factory=lambda: load_framework(DEFAULT_FRAMEWORK))
    framework_name: str | None = DEFAULT_FRAMEWORK  # The preset or path. None for an inline one.
    compile: bool = False
    cp: int = 1
    cp_exchange: CpExchange = "ring"
    ep: int = 1
    expert_tp: int | None = None  # None follows `tp`. Ask the mesh for the size.
    ep_overlap: bool = False
    expert_imbalance: float = 1.0
    fp8: bool = False
    grad_dtype: GradDType = "fp32"
    recompute_layers: int | tuple[int, ...] | None = None
    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    lora_targets: tuple[str, ...] | None = None
    tokens: int | None = None
    gpu_hour_price: float | None = None

    def replace(self, **keys: Any) -> "Setup":
        """As `dataclasses.replace`, in a tenth of the time. A search makes many thousands."""
        variant = object.__new__(Setup)
        vars(variant).update(vars(self), **keys)
        if len(vars(variant)) > len(vars(self)):
            raise TypeError(f"a setup has no {', '.join(keys.keys() - vars(self).keys())}")
        return variant

    @property
    def stage_count(self) -> int:
        return self.pp * self.virtual_stages

    @property
    def shape(self) -> Shape:
        return Shape(self.pp, self.virtual_stages, self.micro_batches)

    @property
    def gpus(self) -> int:
        return self.mesh.size()

    @property
    def global_batch_size(self) -> int:
        return self.dp * self.micro_batches * self.micro_batch_size

    @property
    def mesh(self) -> Mesh:
        return Mesh.of(vars(self))

    @property
    def lora(self) -> Lora | None:
        rank = self.lora_rank
        return Lora(rank, self.lora_targets, self.lora_dropout > 0) if rank else None

    @property
    def pricing_notes(self) -> list[str]:
        """Say how the model and some settings are priced, where the figures do not show it."""
        notes = list(self.model.notes or ()) if self.model else []
        if self.compile and self.costs is None and self.framework.fuses_layers:
            notes.append(
                f"compile changes no figure here: {self.framework.name} fuses the layers' ops "
                "already."
            )
        if self.fp8 and self.device.bf16_tflops:
            notes.append(
                f"MFU is a share of the bf16 peak, {self.device.bf16_tflops:,g} TFLOP/s, as it is "
                "without fp8."
            )
        if self.model and self.lora and (unknown := unknown_targets(self.model, self.lora)):
            notes.append(
                f"No adapter is priced for {', '.join(unknown)}: the cost model knows no such "
                "linear layer in this model."
            )
        return notes

    def changed(self, keys: Sequence[str]) -> list[str]:
        """Return those of `keys` that are not at their defaults."""
        defaults = {key: info.default for key, info in Scenario.model_fields.items()} | {
            **{key: getattr(self.device, key) for key in DEVICE_KEYS},
            "dtype": self.device.default_dtype,
            "seq_len": DEFAULT_SEQ_LEN,
            "framework": load_framework(DEFAULT_FRAMEWORK),
        }
        return [key for key in keys if getattr(self, key) != defaults[key]]

    def to_scenario(self, layer_split: Sequence[int] | None = None) -> Scenario:
        """Return the scenario that resolves to this setup, with every key that applies set."""
        keys = {key: getattr(self, key, None) for key in Scenario.model_fields} | {
            "model": self.model_name or self.model,
            "device": self.device_name or device_to_dict(self.device),
            "framework": self.framework_name or framework_to_dict(self.framework),
            "costs": self.costs and self.costs.model_dump(exclude_none=True),
            "layer_split": layer_split or self.layer_split,
            "global_batch_size": None,
            "slow_ranks": dict(self.slow_ranks),
            "slow_links": dict(self.slow_links),
        }
        unread = [*PRICING_KEYS] if self.costs else []
        if self.model is None:
            run_keys = self.changed(RUN_KEYS)
            kept = [*run_keys, "dtype"] if self.dtype_given else run_keys
            unread += [*MODEL_KEYS, *(key for key in RUN_KEYS if key not in kept)]
            if run_keys:  # These are refused beside written costs, so the unit times stay implied.
                unread.append("costs")
        unread += {*_WRITTEN_IF_CHANGED} - {*self.changed(_WRITTEN_IF_CHANGED)}
        return Scenario(**{key: value for key, value in keys.items() if key not in unread})

    def __repr__(self) -> str:
        axes = ", ".join(f"{axis}={size}" for axis, size in self.mesh)
        return f"Setup({self.schedule}, {axes}, micro_batches={self.micro_batches})"
