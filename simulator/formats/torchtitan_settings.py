"""The settings of torchtitan's releases 0.0 to 0.3, which moved and renamed many of them."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import AS_NUMBER, Count, Index, Schema
from pipeloom.simulator.formats.shell_words import unknown_in


def _words(value: object) -> object:
    """A list may be written as "a,b"."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
CountOrRest = Annotated[int, Field(ge=-1, le=10**9), AS_NUMBER]  # -1 leaves it to torchtitan.
TorchDType = Literal["bfloat16", "float32"]


class Settings(Schema):
    """Those that bear on a step, with torchtitan's defaults."""

    name: str = "llama3"
    flavor: str = "debugmodel"
    converters: Words = ()
    norm_type: str = "rmsnorm"

    local_batch_size: Count = 8
    global_batch_size: CountOrRest = -1
    seq_len: Count = 2048
    dtype: TorchDType = "float32"
    mixed_precision_param: TorchDType = "bfloat16"
    mixed_precision_reduce: TorchDType = "float32"
    enable_cpu_offload: bool = False
    enable_float8_linear: bool = False
    fp8_linear: str | bool = ""

    data_parallel_replicate_degree: Count = 1
    data_parallel_shard_degree: CountOrRest = -1
    data_parallel_type: Literal["fsdp", "ddp"] = "fsdp"
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = "default"
    tensor_parallel_degree: Count = 1
    enable_sequence_parallel: bool = True
    enable_async_tensor_parallel: bool = False
    disable_loss_parallel: bool = False
    context_parallel_degree: Count = 1
    expert_parallel_degree: Count = 1
    expert_tensor_parallel_degree: Count = 1
    expert_parallel_comm_backend: str = "standard"

    pipeline_parallel_degree: Count = 1
    pipeline_parallel_schedule: str = "1F1B"
    pipeline_parallel_schedule_csv: str = ""
    pipeline_parallel_microbatch_size: Count | None = None
    pipeline_parallel_microbatches: Count | None = None
    pipeline_parallel_split_points: Words = ()
    module_fqns_per_model_part: tuple[Words, ...] = ()
    pipeline_parallel_layers_per_stage: Count | None = None
    pipeline_parallel_first_stage_less_layers: Index = 1
    pipeline_parallel_last_stage_less_layers: Index = 1
    pipeline_parallel_expert_parallel_overlap: bool = True

    mode: Literal["none", "selective", "full", "memory_budget"] = "selective"
    selective_ac_option: Literal["op"] | Count = 2
    compile: bool = False
    components: Words = ("model", "loss")
    optimizer: str = "AdamW"
    early_step_in_backward: bool = False


_SECTIONS = ("model", "training", "parallelism", "experimental", "activation_checkpoint", "compile")
_RENAMED = {
    "training.batch_size": "local_batch_size",
    "training.data_parallel_degree": "data_parallel_shard_degree",
    "compile.enable": "compile",
    "optimizer.name": "optimizer",
    "optimizer.early_step_in_backward": "early_step_in_backward",
    "float8.enable_float8_linear": "enable_float8_linear",
}
# Data, learning rates, logs, checkpoints, and details of what is priced in one way.
_WITHOUT_BEARING = re.compile(
    r"(job|profiling|profiler|metrics|optimizer|lr_scheduler|checkpoint|comm|validation|validator"
    r"|debug|dataloader|float8|mx|quantize|memory_estimation|fault_tolerance)\..*"
    r"|model\.(tokenizer_path|hf_assets_path|print_after_conversion)"
    r"|training\.(data(set|loader).*|(warmup_)?steps|max_norm|gc_.*|seed|deterministic|debug_.*"
    r"|disable_cuda_graphs)|compile\.backend|.*\.context_parallel_(rotate_method|load_balancer)"
    r"|activation_checkpoint\.(preserve_rng_state|determinism_check|debug|early_stop|.*budget.*)"
)


class ReadSettings(NamedTuple):
    settings: Settings
    unknown: list[str]
    counts_micro_batches: bool  # The first releases did, and by default one for each rank.


def dotted(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def read_settings(values: Mapping[str, Any]) -> ReadSettings:
    """Take values by their dotted names. Of two names for one setting, the later wins."""
    known, unknown = {}, []
    for name, value in values.items():
        section, _, key = name.partition(".")
        if name in _RENAMED or (section in _SECTIONS and key in Settings.model_fields):
            if isinstance(value, str) and (variable := unknown_in(value)):
                raise InputError(f"{name} depends on {variable}, which the script does not set.")
            known[_RENAMED.get(name, key)] = value
        elif not _WITHOUT_BEARING.fullmatch(name):
            unknown.append(name[:80])
    if "compile.enable" not in values:  # As a key of [training], it left the loss out.
        known.setdefault("components", ["model"])
    settings = Settings.parse(known)
    for key in ("global_batch_size", "data_parallel_shard_degree"):
        if getattr(settings, key) == 0:
            raise InputError(f"{key} should be at least 1, or -1.")
    return ReadSettings(settings, unknown, "experimental.pipeline_parallel_degree" in values)
