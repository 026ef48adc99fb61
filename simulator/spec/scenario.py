"""A scenario is the question that a user asks: this model, on these devices, laid out this way."""

from collections.abc import Mapping
from enum import Enum, auto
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
from pipeloom.simulator.spec.lora import read_lora_targets
from pipeloom.simulator.spec.models.model import InlineModel
from pipeloom.simulator.spec.recompute import Recompute as Recompute
from pipeloom.simulator.spec.recompute import RecomputedPart as RecomputedPart
from pipeloom.simulator.spec.recompute import read_layer_counts, read_recompute

CpExchange = Literal["ring", "all_to_all"]
GradDType = Literal["fp32", "bf16"]
DType = Literal["bf16", "fp16", "fp32"]
TpOverlap = Literal["none", "weight_grad", "paddle", "best", "pipelined"]
SplitRule = Literal["balanced", "even", "fit"]
Mode = Literal["training", "inference"]

_EXPONENTS = {"K": 3, "M": 6, "B": 9, "G": 9, "T": 12}
_MAX_TOKENS = 10**18
_BACKWARD_HALVES = {"backward_input_ms", "backward_weight_ms"}


class Use(Enum):
    """Who reads a key. `Scenario` marks its keys with these, and `keys_for` lists them."""

    PRICING = auto()  # Only the cost model: it means nothing beside `costs`.
    MODEL = auto()  # It describes the built-in model.
    RUN = auto()  # The executor applies it to any stages, a user's own too. Implies ALL_RANKS.
    ALL_RANKS = auto()  # The ranks of a run must agree on it.
    TRAINING = auto()  # Refused with mode: inference.
    INFERENCE = auto()  # Refused with mode: training.
    DEVICE_DEFAULT = auto()  # Its default is the device's key of the same name.
    OMIT_DEFAULT = auto()  # Plans and results list it only when it is not at its default.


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


def _tokens(value: object) -> object:
    """Read 15.6T as 15.6e12."""
    if not isinstance(value, str):
        return value
    text = value.strip().upper()
    if exponent := _EXPONENTS.get(text[-1:]):
        text = f"{text[:-1].strip()}e{exponent}"
    try:
        return float(text)
    except ValueError:
        raise ValueError("should be a number, such as 2e12, 300B or 2T") from None


TokenCount = Annotated[int, Field(ge=1, le=_MAX_TOKENS), AS_NUMBER, BeforeValidator(_tokens)]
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
PresetSource = Annotated[
    Annotated[Name, Tag("<value>")] | Annotated[dict[str, Any], Tag("<table>")],
    _one_or("<table>", "a name, a path or a file's content"),
]
LayerSplit = Annotated[
    Annotated[SplitRule, AS_WORD, Tag("<value>")]
    | Annotated[tuple[Index, ...], Field(max_length=MAX_STAGES), Tag("<list>")],
    _one_or("<list>", "balanced, even, fit, or the layers of each stage"),
]

PerStageCount = Annotated[
    Annotated[Index, Tag("<value>")]
    | Annotated[tuple[Index, ...], Field(min_length=1, max_length=MAX_STAGES), Tag("<list>")],
    _one_or("<list>", "a number, or a list with one per stage"),
    BeforeValidator(read_layer_counts),
]
RecomputeOrParts = Annotated[
    Annotated[Recompute, Tag("<value>")] | Annotated[tuple[RecomputedPart, ...], Tag("<list>")],
    _one_or("<list>", "none, selective, full, or a list of parts"),
    BeforeValidator(read_recompute),
]
LoraTargets = Annotated[tuple[str, ...] | None, BeforeValidator(read_lora_targets)]


class GivenCosts(Schema):
    """Times given directly, in place of the cost model. Each is per stage and micro-batch."""

    forward_ms: PerStage = 1.0
    backward_input_ms: PerStage = 1.0
    backward_weight_ms: PerStage = 1.0
    backward_ms: PerStage | None = None
    """A backward that is not split. Without the two halves beside it, each takes half of it."""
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
        if len(halves) == 1 and self.backward_ms is not None:
            raise InputError(
                "beside backward_ms, give both halves or neither: "
                f"{min(_BACKWARD_HALVES - halves)} is missing.",
                "backward_ms",
            )
        return self


class Scenario(Schema):
    """What to simulate or run. A bad key or value raises `InputError`."""

    model: ModelSource | None = None
    """A preset, a Hugging Face id, a config.json or its folder, or an inline architecture."""
    costs: Annotated[GivenCosts | None, Use.TRAINING] = None
    """Job times given directly, in place of the cost model."""
    device: PresetSource = "h100"
    """A device preset or a device file."""
    framework: Annotated[PresetSource, Use.PRICING, Use.TRAINING, Use.OMIT_DEFAULT] = "megatron"
    """Whose software is priced: megatron, nemo, torchtitan, foundry, pipeloom, or a file."""
    memory_gib: Annotated[PositiveAmount | None, Use.DEVICE_DEFAULT] = None
    """Memory per GPU. Default: the device's."""
    gpus_per_node: Annotated[Count | None, Use.PRICING, Use.DEVICE_DEFAULT] = None
    """GPUs that share the fast interconnect. Default: the device's."""
    inter_node_gbit_s: Annotated[PositiveAmount | None, Use.PRICING, Use.DEVICE_DEFAULT] = None
    """Network rate per GPU. Default: the device's."""
    pp: Annotated[int, Field(ge=1, le=MAX_RANKS), AS_NUMBER, Use.ALL_RANKS] = 1
    """Pipeline-parallel degree."""
    tp: Annotated[Count, Use.ALL_RANKS] = 1
    """Tensor-parallel degree."""
    dp: Annotated[Count, Use.ALL_RANKS] = 1
    """Data-parallel degree."""
    cp: Annotated[Count, Use.MODEL, Use.ALL_RANKS, Use.TRAINING, Use.OMIT_DEFAULT] = 1
    """Context-parallel degree: GPUs that share each sequence."""
    cp_exchange: Annotated[
        CpExchange, AS_WORD, Use.MODEL, Use.ALL_RANKS, Use.TRAINING, Use.OMIT_DEFAULT
    ] = "ring"
    """ring (keys and values go round) or all_to_all (heads are exchanged)."""
    ep: Annotated[Count, Use.MODEL, Use.ALL_RANKS, Use.OMIT_DEFAULT] = 1
    """Expert-parallel degree. It regroups tp × cp × dp, and adds no GPUs."""
    expert_tp: Annotated[Count | None, Use.MODEL, Use.ALL_RANKS, Use.OMIT_DEFAULT] = None
    """Tensor-parallel degree inside an expert. Default: tp."""
    ep_overlap: Annotated[bool, Use.MODEL, Use.ALL_RANKS, Use.TRAINING, Use.OMIT_DEFAULT] = False
    """Run one micro-batch's all-to-alls under another's compute."""
    expert_imbalance: Annotated[
        float, Field(ge=1, le=1e6), AS_NUMBER, Use.PRICING, Use.OMIT_DEFAULT
    ] = 1.0
    """The busiest GPU's share of routed tokens, over the mean."""
    schedule: Annotated[Name, Use.TRAINING] = "1F1B"
    """A schedule's name, Auto, or a torch schedule CSV."""
    virtual_stages: Annotated[
        Annotated[int, Field(ge=1, le=MAX_STAGES), AS_NUMBER] | None, Use.TRAINING
    ] = None
    """Stages per rank. Default: the fewest that the schedule needs."""
    layer_split: Annotated[LayerSplit, Use.MODEL] = "balanced"
    """balanced (by cost), even, fit (the fastest with safe memory), or the layers of each stage."""
    seq_len: Annotated[Count | None, Use.RUN, Use.TRAINING] = None
    """Tokens per sequence. Default: the model's context, at most 4096."""
    micro_batch_size: Annotated[Count, Use.ALL_RANKS] = 1
    """Sequences per micro-batch."""
    micro_batches: Annotated[
        Annotated[int, Field(ge=1, le=MAX_MICRO_BATCHES), AS_NUMBER] | None, Use.ALL_RANKS
    ] = None
    """Micro-batches per pipeline and step. Default: 4 × pp."""
    global_batch_size: Count | None = None
    """Sequences per step over all replicas, in place of micro_batches."""
    recompute: Annotated[RecomputeOrParts, Use.RUN, Use.TRAINING] = "none"
    """Activation recomputation: none, selective, full, or some of attention,mlp,experts,norms."""
    recompute_layers: Annotated[
        PerStageCount | None, Use.MODEL, Use.ALL_RANKS, Use.TRAINING, Use.OMIT_DEFAULT
    ] = None
    """With full recomputation: how many of a stage's layers, or a list by stage. Default: all."""
    dtype: Annotated[Annotated[DType, AS_WORD] | None, Use.RUN] = None
    """bf16, fp16 or fp32. Default: bf16 where the device has it."""
    fp8: Annotated[bool, Use.MODEL, Use.ALL_RANKS, Use.OMIT_DEFAULT] = False
    """Run the layers' matmuls in FP8. dtype stays bf16."""
    grad_dtype: Annotated[GradDType, AS_WORD, Use.RUN, Use.TRAINING, Use.OMIT_DEFAULT] = "fp32"
    """fp32 or bf16: how gradients are kept and reduced."""
    zero: Annotated[int, Field(ge=0, le=3), AS_NUMBER, Use.RUN, Use.TRAINING] = 0
    """1 shards the optimizer state over replicas, 2 and 3 also gradients and weights (FSDP)."""
    sequence_parallel: Annotated[bool, Use.RUN, Use.TRAINING] = False
    """Shard norms, residuals and transfers along the sequence over tp."""
    fp32_residual: Annotated[bool, Use.RUN] = False
    """Keep the residual stream, and so the transfers, in fp32."""
    flash_attention: Annotated[bool, Use.MODEL, Use.ALL_RANKS] = True
    """Fused attention that never stores the scores."""
    compile: Annotated[bool, Use.RUN, Use.OMIT_DEFAULT] = False
    """Run the layers under torch.compile."""
    p2p_overlap: Annotated[bool, Use.ALL_RANKS, Use.TRAINING] = True
    """Let a rank compute while its message travels."""
    dp_overlap: Annotated[bool, Use.RUN, Use.TRAINING] = True
    """Reduce gradients under the last backward."""
    scatter_gather: Annotated[bool, Use.RUN] = True
    """Send 1/tp of a transfer from each tensor-parallel peer, and gather it on arrival."""
    tp_overlap: Annotated[TpOverlap, AS_WORD, Use.MODEL, Use.ALL_RANKS, Use.TRAINING] = (
        "weight_grad"
    )
    """What hides tensor-parallel collectives: none, weight_grad, pipelined, paddle or best."""
    lora_rank: Annotated[Count | None, Use.MODEL, Use.ALL_RANKS, Use.TRAINING, Use.OMIT_DEFAULT] = (
        None
    )
    """Freeze the model, and train LoRA adapters of this rank."""
    lora_alpha: Annotated[
        PositiveAmount | None, Use.MODEL, Use.ALL_RANKS, Use.TRAINING, Use.OMIT_DEFAULT
    ] = None
    """An adapter's output is scaled by lora_alpha / lora_rank. Default: lora_rank."""
    lora_dropout: Annotated[
        float,
        Field(ge=0, lt=1),
        AS_NUMBER,
        Use.MODEL,
        Use.ALL_RANKS,
        Use.TRAINING,
        Use.OMIT_DEFAULT,
    ] = 0.0
    """Dropout on an adapter's input."""
    lora_targets: Annotated[
        LoraTargets, Use.MODEL, Use.ALL_RANKS, Use.TRAINING, Use.OMIT_DEFAULT
    ] = None
    """The linear layers that get adapters, such as q_proj,v_proj. Default: all in the layers."""
    slow_ranks: dict[Index, PositiveAmount] = Field(default_factory=dict)
    """{rank: factor} on a rank's job times."""
    slow_links: dict[Index, PositiveAmount] = Field(default_factory=dict)
    """{rank: factor} on the transfers between a rank and the next."""
    auto_budget_s: Annotated[
        float, Field(ge=0, le=3600), AS_NUMBER, Use.TRAINING, Use.OMIT_DEFAULT
    ] = 10.0
    """How long Auto may look for a faster order."""
    tokens: Annotated[TokenCount | None, Use.MODEL, Use.TRAINING, Use.OMIT_DEFAULT] = None
    """The length of the whole training, such as 2e12 or 2T. Adds days and GPU hours."""
    gpu_hour_price: Annotated[Amount | None, Use.MODEL, Use.TRAINING, Use.OMIT_DEFAULT] = None
    """The price of one GPU for an hour, in any currency. With tokens, it adds the cost."""
    mode: Annotated[Mode, AS_WORD, Use.OMIT_DEFAULT] = "training"
    """training or inference."""
    prompt_len: Annotated[Count | None, Use.INFERENCE] = None
    """Inference: tokens per prompt."""
    new_tokens: Annotated[Count | None, Use.INFERENCE] = None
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


def keys_for(*uses: Use) -> tuple[str, ...]:
    """Return the scenario's keys that are marked with any of `uses`."""
    fields = Scenario.model_fields
    return tuple(key for key in fields if any(use in fields[key].metadata for use in uses))
