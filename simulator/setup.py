"""A setup is a scenario with every name looked up and every default filled in."""

from dataclasses import dataclass

from pipeloom.simulator.actions import Axis
from pipeloom.simulator.costs.device import Device
from pipeloom.simulator.jobs import Job
from pipeloom.simulator.models.spec import Model
from pipeloom.simulator.scenario import DType, GivenCosts, Mode, Recompute, SplitRule, TpOverlap

Factors = tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Setup:
    """Fields mean what the scenario's keys of the same name mean.

    A setup is hashable. `dataclasses.replace` makes a variant of it, unchecked until it is passed
    to `resolving.check_setup`.
    """

    model: Model | None
    model_name: str | None  # The preset, Hugging Face id or path. None for an inline model.
    device: Device
    device_name: str | None  # The preset or path. None for an inline device.
    costs: GivenCosts | None  # None when the cost model applies. Never holds `backward_ms`.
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
    recompute: Recompute
    dtype: DType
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

    @property
    def stage_count(self) -> int:
        return self.pp * self.virtual_stages

    @property
    def gpus(self) -> int:
        return self.pp * self.dp * self.tp

    @property
    def global_batch_size(self) -> int:
        return self.dp * self.micro_batches * self.micro_batch_size

    @property
    def mesh(self) -> tuple[tuple[Axis, int], ...]:
        """The named axes, outermost first: neighbouring GPUs are tensor-parallel peers."""
        return (("pp", self.pp), ("dp", self.dp), ("tp", self.tp))

    def __repr__(self) -> str:
        axes = ", ".join(f"{axis}={size}" for axis, size in self.mesh)
        return f"Setup({self.schedule}, {axes}, micro_batches={self.micro_batches})"
