"""Megatron's flags from its YAML files, and from the arguments that it prints."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pipeloom.simulator.base.documents import parse_yaml
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.formats.megatron_flags import Flags
from pipeloom.simulator.formats.megatron_script import is_megatron_script
from pipeloom.simulator.formats.shell_words import MARK, marked

_FLAG_KEY = re.compile(r"""^[ \t]*+["']?--[\w-]++["']?[ \t]*+:(?!\S)""", re.MULTILINE)
_ENTRY = re.compile(r"([ \t]*+(--)?[^\s:#]++)[ \t]*+:(?(2)|[ \t]++[^\s#|>])")  # Of one line.
_VARIABLE = re.compile(r"\$(?:\{(\w++)(?::?[-=]([^}]*+))?\}|(\w++))")

# The arguments that are not named after their flags.
_FLAGS = {
    "fp8": "fp8-format",
    "layernorm_epsilon": "norm-epsilon",
    "num_moe_experts": "num-experts",
    "microbatch_group_size_per_vp_stage": "microbatch-group-size-per-virtual-pipeline-stage",
    "virtual_pipeline_model_parallel_size": "num-virtual-stages-per-pipeline-rank",
}
_FLAGS_IF_FALSE = {
    "add_bias_linear": "disable-bias-linear",
    "add_position_embedding": "no-position-embedding",
    "apply_rope_fusion": "no-rope-fusion",
    "bias_dropout_fusion": "no-bias-dropout-fusion",
    "bias_gelu_fusion": "no-bias-gelu-fusion",
    "bias_swiglu_fusion": "no-bias-swiglu-fusion",
    "moe_grouped_gemm": "no-moe-grouped-gemm",
    "overlap_p2p_comm": "no-overlap-p2p-communication",
    "torch_fsdp2_reshard_after_forward": "torch-fsdp2-no-reshard-after-forward",
}
_PLACING = ("pipeline_model_parallel_layout", "num_layers_per_virtual_pipeline_stage")


def is_flag_config(text: str) -> bool:
    """Whether the text is YAML that maps flags to values, as `model_config.yaml` does."""
    return bool(_FLAG_KEY.search(text)) and ("MODEL_ARGS" in text or is_megatron_script(text))


def parse_flag_config(text: str, name: str) -> Any:
    """Megatron's own configs repeat keys. As on a command line, the last counts."""
    lines, seen = text.split("\n"), set()
    for at in reversed(range(len(lines))):
        if entry := _ENTRY.match(lines[at]):
            lines[at] = "" if entry[1] in seen else lines[at]
            seen.add(entry[1])
    return parse_yaml("\n".join(lines), name)


def is_megatron_config(document: Mapping[Any, Any]) -> bool:
    has_flags = any(is_megatron_script(str(key)) for key in document)
    return has_flags or "MODEL_ARGS" in document or _is_argument_config(document)


def config_flags(document: Mapping[Any, Any], lenient: bool) -> Flags:
    if _is_argument_config(document):
        return argument_flags({**document, **document["language_model"], **_parallel(document)})
    given, variables = document.get("MODEL_ARGS", document), document.get("ENV_VARS")
    if not isinstance(given, Mapping):
        raise InputError("MODEL_ARGS should map flags to values, as in '--num-layers: 12'.")
    variables = variables if isinstance(variables, Mapping) else {}

    def expanded(match: re.Match[str]) -> str:
        name = match[1] or match[3]
        return str(variables.get(name, match[2] or marked(f"${name}")))

    words = []
    for name, value in given.items():
        text = _VARIABLE.sub(expanded, _as_text(value).replace(MARK, ""))
        if not str(name).startswith("--") and given is not document:
            raise InputError(f"MODEL_ARGS: '{str(name)[:80]}' is no flag. Start it with --.")
        if str(name).startswith("--") and text.lower() != "false":
            words += [name, *([] if text.lower() == "true" else _words(name, text))]
    flags = Flags(words, lenient)
    if re.fullmatch("[1-9][0-9]{0,8}", world_size := str(variables.get("WORLD_SIZE"))):
        flags.gpus = int(world_size)
    return flags


def argument_flags(arguments: Mapping[Any, Any]) -> Flags:
    """Return the flags that give these arguments, which are named as in Megatron's code."""
    return Flags(_argument_words({str(name): _as_text(v) for name, v in arguments.items()}))


def _argument_words(arguments: dict[str, str]) -> Iterator[str]:
    given = {name: text for name, text in arguments.items() if text not in ("", "None", "[]")}
    if any(name in given for name in _PLACING):  # Megatron has derived the stages from these.
        given.pop("virtual_pipeline_model_parallel_size", None)
    if given.get("deepspeed") != "True":
        given.pop("zero_stage", None)
    for name, text in given.items():
        flag = "--" + _FLAGS.get(name, name.replace("_", "-"))
        if text == "False":
            yield from [f"--{_FLAGS_IF_FALSE[name]}"] if name in _FLAGS_IF_FALSE else []
        elif text == "True":
            yield flag
        else:
            plain = re.sub(r"^(AttnBackend|torch)\.|(?<=[0-9])\.0$", "", text.replace(MARK, ""))
            yield from (flag, *_words(flag, plain.replace("bfloat", "bf").replace("float", "fp")))


def _is_argument_config(document: Mapping[Any, Any]) -> bool:
    """The form that `--yaml-cfg` takes."""
    model = document.get("language_model")
    return isinstance(model, Mapping) and "num_layers" in model


def _parallel(document: Mapping[Any, Any]) -> Mapping[Any, Any]:
    found = document.get("model_parallel")
    return found if isinstance(found, Mapping) else {}


def _as_text(value: object) -> str:
    return "" if value is None or isinstance(value, Mapping) else str(value).strip()


def _words(flag: str, text: str) -> list[str]:
    """`[a b]` and `['a', 'b']` are several values, but a list by layer is one."""
    if re.fullmatch(r"\[[^\[\]]*\]", text) and not flag.endswith(("freq", "window-size")):
        return re.findall(r"""[^\s,\[\]'"-][^\s,\[\]'"]*""", text)
    return ["_".join(text.split()).strip("'\"").removeprefix("--")] if text else []
