"""A framework is a data file: what the training software does, whatever GPU it runs on."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field

from pipeloom.simulator.base.schema import AS_NUMBER, AS_WORD, Amount, Schema
from pipeloom.simulator.schedules import canonical_name
from pipeloom.simulator.spec.preset_files import PresetFiles

FORMAT_VERSION = 1
DEFAULT_FRAMEWORK = "megatron"
OWN_FRAMEWORK = "pipeloom"  # Describes the executor.

Factor = Annotated[float, Field(ge=0.01, le=100), AS_NUMBER]
ScheduleName = Annotated[str, Field(max_length=200), AfterValidator(canonical_name)]
FusedOp = Literal["norms", "rotary", "activation", "residual", "permute", "loss"]
FusedOps = Annotated[
    tuple[Annotated[FusedOp, AS_WORD], ...],
    Field(max_length=20),
    AfterValidator(lambda names: tuple(sorted(set(names)))),
]


class Framework(Schema):
    """The defaults are round figures for Megatron-LM, for which a device's constants are stated."""

    name: Annotated[str, Field(max_length=200)] = "custom"
    title: Annotated[str, Field(max_length=200)] | None = None
    """Its name in a sentence. Default: `name`."""

    schedules: Annotated[tuple[ScheduleName, ...], Field(min_length=1, max_length=50)] | None = None
    """The schedules that it runs. Default: any job order."""
    tp_pairing: Annotated[Literal["none", "paddle", "best", "any"], AS_WORD] = "none"
    """The `tp_overlap` by which it runs a backward's collectives under the next forward."""
    runtime: Annotated[Literal["megatron", "torch", "paddle"], AS_WORD] | None = None
    """Whose pipeline runtime it uses, and so whose further limits it has."""

    matmul_speed: Factor = 1.0
    """Times the device's `matmul_efficiency`."""
    attention_speed: Factor = 1.0
    """Times the device's `attention_efficiency`."""
    attention_kernel: Annotated[Literal["tuned", "portable"], AS_WORD] = "tuned"
    """Written for each GPU, as cuDNN's is, or the same on all, as FlashAttention-2 is."""
    ring_speed: Factor = 1.0
    """Times attention's speed, in a ring's steps on keys that other GPUs have sent."""
    elementwise_speed: Factor = 1.0
    """Times the device's `memory_efficiency`, in the model's ops."""
    fp8_speed: Factor = 0.9
    """An FP8 matmul's share of its peak, over a 16-bit one's."""
    host_cost: Factor = 1.0
    """Times the device's `launch_us` and `collective_launch_us`."""

    fused: FusedOps = ("activation", "loss", "norms", "permute", "residual", "rotary")
    """The ops that are one kernel each. `compile` fuses the others, but for the loss."""
    selective: Annotated[Literal["attention", "alternate_matmuls"], AS_WORD] = "attention"
    """What `recompute: selective` runs again: the attention's core, or all else but every other
    matmul."""
    recompute_stops_early: bool = False
    """Whether `recompute: full` ends once the last saved tensor exists, as in torch."""
    assumes_dropout: bool = True
    """Whether a GPT-style model is priced with dropout even if it states none."""
    flash_dropout: bool = True
    """Whether flash attention applies dropout. If not, dropout makes it store the scores."""
    pipelined_share: Annotated[float, Field(ge=0, le=1), AS_NUMBER] = 1.0
    """What `tp_overlap: pipelined` hides, of all that pieces of equal size could."""
    all_to_all_slowdown: Annotated[float, Field(ge=0, le=10), AS_NUMBER] = 0.8
    """Under `ep_overlap`, compute takes 1 + this times as long while an all-to-all runs beside it.
    The device's `overlap_slowdown` is the least that applies."""
    fp8_cast_bytes: Annotated[float, Field(ge=0, le=1000), AS_NUMBER] = 4.0
    """Moved to scale and cast one value: it is read, and written plain and transposed."""
    fp8_keeps_weights: bool = True
    """Whether weights are cast to FP8 once a step. If not, every matmul casts its own."""
    fp8_weight_bytes: Annotated[float, Field(ge=0, le=8), AS_NUMBER] = 2.0
    """What FP8 copies add to each parameter of the layers' matrices."""
    master_remainders: bool = False
    """Whether the master copy of a bf16 weight holds only the 16 bits that the weight lacks."""
    reserve_factor: Annotated[float, Field(ge=0, le=5), AS_NUMBER] = 1.0
    """Times the device's `reserve_share`."""
    gradient_scratch: bool = True
    """Whether a weight gradient is made in 16 bits before it is accumulated."""
    fp32_shards: bool = False
    """Whether FSDP keeps its shards in fp32 alone, and copies them into and out of its buffers."""
    keeps_weight_shard: bool = False
    """Whether `zero: 2` keeps each weight's shard beside the whole that it gathers from it."""
    overlaps_weight_gather: bool = False
    """Whether `zero: 1` gathers the weights under the next step's forward."""
    overlaps_across_stages: bool = False
    """Whether an interleaved rank reduces and gathers one stage under the jobs of its others."""

    dispatch: Annotated[Literal["per_node", "per_expert"], AS_WORD] = "per_node"
    """How often a token crosses the network: once for each node that holds one of its experts, as
    in DeepEP, or once for each such expert."""
    all_to_all_speed: Factor = 0.65
    """Times the rate inside a node, in an all-to-all. Its kernels cannot fill those links."""
    expert_host_us: Amount = 5000
    """The host's time for an expert layer's forward and backward, beyond launching its ops."""

    @property
    def fuses_layers(self) -> bool:
        """Whether `compile` finds nothing left to fuse."""
        return {*get_args(FusedOp)} <= {*self.fused, "loss"}


def _on_base(base: Framework, keys: dict[str, Any]) -> Framework:
    renamed = {"title": None} if "name" in keys else {}
    return Framework.parse(dict(base) | renamed | keys)


_PRICED = (DEFAULT_FRAMEWORK, "nemo", "torchtitan", "foundry", OWN_FRAMEWORK)
_PRESETS = (*_PRICED, "paddle")  # The last says only what it can run.
_FILES = PresetFiles("framework", Framework, _PRESETS, "nemo", FORMAT_VERSION, _on_base)
load_framework = _FILES.load
framework_to_dict = _FILES.to_dict
is_framework_preset = _FILES.is_preset


def framework_names() -> list[str]:
    return list(_PRICED)
