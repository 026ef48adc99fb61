"""A scenario is the question that a user asks: this model, on these devices, laid out this way."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import MAX_MICRO_BATCHES, MAX_RANKS, MAX_STAGES
from pipeloom.simulator.base.schema import (
    AS_NUMBER,
    AS_WORD,
    Amount,
    Count,
    Index,
    PositiveAmount,
    Schema,
    input_errors,
    normal_key,
)
from pipeloom.simulator.spec.models.model import InlineModel

Recompute = Literal["none", "selective", "full"]
DType = Literal["bf16", "fp16", "fp32"]
TpOverlap = Literal["none", "weight_grad", "paddle", "best"]
SplitRule = Literal["balanced", "even"]
Mode = Literal["training", "inference"]

_BACKWARD_HALVES = {"backward_input_ms", "backward_weight_ms"}


def _shape_of(value: object) -> str:
    if isinstance(value, list | tuple):
        return "<list>"
    return "<table>" if isinstance(value, Mapping | Schema) else "<value>"


def _one_or(shape: str, expected: str) -> Discriminator:
    """Pick a union's member by the value's shape, so that errors speak of that member alone."""
    return Discriminator(
        lambda value: shape if _shape_of(value) == shape else "<value>",
        custom_error_type="shape",
        custom_error_message=f"should be {expected}",
    )


def _text(value: object) -> object:
    if isinstance(value, PathLike):
        return fspath(value)
    return value.strip() if isinstance(value, str) else value


Name = Annotated[str, Field(min_length=1, max_length=4096), BeforeValidator(_text)]
PerStage = Annotated[
    Annotated[Amount, Tag("<value>")]
    | Annotated[tuple[Amount, ...], Field(min_length=1, max_length=MAX_STAGES), Tag("<list>")],
    _one_or("<list>", "a number, or a list with one per stage"),
]
ModelSource = Annotated[
    Annotated[Name, Tag("<value>")] | Annotated[InlineModel, Tag("<table>")],
    _one_or("<table>", "a name, a path or an architecture"),
]
DeviceSource = Annotated[
    Annotated[Name, Tag("<value>")] | Annotated[dict[str, Any], Tag("<table>")],
    _one_or("<table>", "a name, a path or a device file's content"),
]
LayerSplit = Annotated[
    Annotated[SplitRule, AS_WORD, Tag("<value>")]
    | Annotated[tuple[Index, ...], Field(max_length=MAX_STAGES), Tag("<list>")],
    _one_or("<list>", "balanced, even, or the layers of each stage"),
]


class GivenCosts(Schema):
    """Times given directly, in place of the cost model. Each is per stage and micro-batch."""

    forward_ms: PerStage = 1.0
    backward_input_ms: PerStage = 1.0
    backward_weight_ms: PerStage = 1.0
    backward_ms: PerStage | None = None
    """Both halves of the backward together; split evenly where a schedule needs halves."""
    p2p_ms: Amount = 0.0
    optimizer_ms: PerStage = 0.0
    """Once a step."""
    activation_gib: PerStage = 0.0

    @classmethod
    def normal_keys(cls, data: Mapping[Any, Any]) -> dict[str, Any]:
        """A time that was left blank must not pass for the default."""
        keys = super().normal_keys(data)
        unused = _BACKWARD_HALVES if "backward_ms" in keys else {"backward_ms"}
        for key in sorted({*map(normal_key, data)} - keys.keys() - unused):
            raise InputError(f"{key} has no value. Give it one, or remove the key.", key)
        return keys

    @model_validator(mode="after")
    def _check_backward(self) -> Self:
        halves = self.model_fields_set & _BACKWARD_HALVES
        if halves and self.backward_ms is not None:
            raise InputError(f"give backward_ms or {min(halves)}, not both.", "backward_ms")
        return self


class Scenario(Schema):
    """What to simulate or run. A bad key or value raises `InputError`."""

    model: ModelSource | None = None
    """A preset, a Hugging Face id, a config.json or its folder, or an inline architecture."""
    costs: GivenCosts | None = None
    """Job times given directly, in place of the cost model."""
    device: DeviceSource = "h100"
    """A device preset or a device file."""
    memory_gib: PositiveAmount | None = None
    """Memory per GPU. Default: the device's."""
    gpus_per_node: Count | None = None
    """GPUs that share the fast interconnect. Default: the device's."""
    inter_node_gbit_s: PositiveAmount | None = None
    """Network rate per GPU. Default: the device's."""
    pp: Annotated[int, Field(ge=1, le=MAX_RANKS), AS_NUMBER] = 1
    """Pipeline-parallel degree."""
    tp: Count = 1
    """Tensor-parallel degree."""
    dp: Count = 1
    """Data-parallel degree."""
    schedule: Name = "1F1B"
    """A schedule's name, Auto, or a torch schedule CSV."""
    virtual_stages: Annotated[int, Field(ge=1, le=MAX_STAGES), AS_NUMBER] | None = None
    """Stages per rank. Default: the fewest that the schedule needs."""
    layer_split: LayerSplit = "balanced"
    """balanced (by cost), even, or the layers of each stage."""
    seq_len: Count | None = None
    """Tokens per sequence. Default: the model's context, at most 4096."""
    micro_batch_size: Count = 1
    """Sequences per micro-batch."""
    micro_batches: Annotated[int, Field(ge=1, le=MAX_MICRO_BATCHES), AS_NUMBER] | None = None
    """Micro-batches per pipeline and step. Default: 4 × pp."""
    global_batch_size: Count | None = None
    """Sequences per step over all replicas, in place of micro_batches."""
    recompute: Annotated[Recompute, AS_WORD] = "none"
    """Activation recomputation: none, selective (attention only) or full."""
    dtype: Annotated[DType, AS_WORD] | None = None
    """bf16, fp16 or fp32. Default: bf16 where the device has it."""
    zero: Annotated[int, Field(ge=0, le=1), AS_NUMBER] = 0
    """1 shards the optimizer state over dp."""
    sequence_parallel: bool = False
    """Shard norms, residuals and transfers along the sequence over tp."""
    fp32_residual: bool = False
    """Keep the residual stream, and so the transfers, in fp32."""
    flash_attention: bool = True
    """Fused attention that never stores the scores."""
    compile: bool = False
    """Run the layers under torch.compile."""
    p2p_overlap: bool = True
    """Let a rank compute while its message travels."""
    dp_overlap: bool = True
    """Reduce gradients under the last backward."""
    scatter_gather: bool = True
    """Send 1/tp of a transfer from each tensor-parallel peer, and gather it on arrival."""
    tp_overlap: Annotated[TpOverlap, AS_WORD] = "weight_grad"
    """What hides tensor-parallel collectives: none, weight_grad, paddle or best."""
    slow_ranks: dict[Index, PositiveAmount] = Field(default_factory=dict)
    """{rank: factor} on a rank's job times."""
    slow_links: dict[Index, PositiveAmount] = Field(default_factory=dict)
    """{rank: factor} on the transfers between a rank and the next."""
    auto_budget_s: Annotated[float, Field(ge=0, le=3600), AS_NUMBER] = 10.0
    """How long Auto may look for a faster order."""
    mode: Annotated[Mode, AS_WORD] = "training"
    """training or inference."""
    prompt_len: Count | None = None
    """Inference: tokens per prompt."""
    new_tokens: Count | None = None
    """Inference: tokens generated per prompt."""

    @field_validator("slow_ranks", "slow_links", mode="wrap")
    @classmethod
    def _check_ranks_differ(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        factors = validate(given)
        if len(factors) < len(given):
            raise InputError("a rank is given twice, in two spellings. Keep one.")
        return factors

    def __init__(self, /, **keys: Any) -> None:
        with input_errors():
            super().__init__(**keys)

    # Tells pydantic that validation need not go through `__init__`, which only rewords errors.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def replace(self, **changes: Any) -> "Scenario":
        """Return a copy with some keys changed. `None` unsets a key."""
        kept = {key: getattr(self, key) for key in self.model_fields_set}
        batch_keys = {"micro_batches", "global_batch_size"}
        if any(changes.get(key) is not None for key in batch_keys):
            kept = {key: value for key, value in kept.items() if key not in batch_keys}
        return Scenario(**kept | changes)

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that were set, as JSON."""
        return self.model_dump(mode="json", exclude_unset=True)
