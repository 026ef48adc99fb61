"""Reads a torchtitan command line or launch script: a config, and the overrides of its keys."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeloom.simulator.base.documents import read_settings
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.formats.importing import Imported, ImportOptions
from pipeloom.simulator.formats.launchers import gpu_count, slurm_variables
from pipeloom.simulator.formats.shell import MAX_SCRIPT_CHARS, read_script
from pipeloom.simulator.formats.shell_sources import Sources
from pipeloom.simulator.formats.shell_words import unknown_in
from pipeloom.simulator.formats.torchtitan_import import import_values
from pipeloom.simulator.formats.torchtitan_settings import dotted

_SECTION = "job|model|training|parallelism|experimental|activation.checkpoint|compile"
_SIGN = re.compile(rf"(?<![\w-])--({_SECTION})\.[a-z]|torchtitan[./]train|run_(llama_)?train\.sh")
_PYTHON_CONFIG = re.compile(r"^(from|import) torchtitan\b", re.MULTILINE)
_COMMENT = re.compile(r"(^|\s)#.*")
_DEFAULT_GPUS = 8  # Of run_train.sh.
_INTERLEAVED = {"parallelism.pipeline_parallel_schedule": "Interleaved1F1B"}
_COMPILED_LOSS = {"compile.enable": True, "compile.components": "loss"}
# The configs of torchtitan 0.3, which are Python functions: the flavor, the local batch size, the
# sequence length, the activation checkpointing, and any other settings.
_RECIPES: dict[str, tuple[str, int, int, str, dict[str, Any]]] = {
    "llama3_8b": ("8B", 1, 8192, "selective", {}),
    "llama3_70b": ("70B", 8, 8192, "full", {"parallelism.tensor_parallel_degree": 8}),
    "llama3_405b": (
        "405B", 2, 8192, "full",
        {"parallelism.tensor_parallel_degree": 8, "model.converters": "float8"}
        | {"compile.enable": True, "compile.enable_async_tensor_parallel": True},
    ),
    "qwen3_0_6b": ("0.6B", 4, 4096, "selective", {}),
    "qwen3_1_7b": ("1.7B", 4, 4096, "selective", {}),
    "qwen3_14b": ("14B", 4, 4096, "full", {}),
    "qwen3_32b": ("32B", 2, 4096, "full", {}),
    "qwen3_30b_a3b": ("30B-A3B", 2, 4096, "full", {}),
    "deepseek_v3_16b": (
        "16B", 4, 4096, "selective",
        _INTERLEAVED | _COMPILED_LOSS | {"parallelism.expert_parallel_degree": 8},
    ),
    "deepseek_v3_671b": (
        "671B", 4, 4096, "selective",
        _INTERLEAVED | _COMPILED_LOSS | {"parallelism.expert_parallel_degree": 2},
    ),
}  # fmt: skip
_NOT_RUN = (
    "Pipeloom runs no code, so it cannot read a config that is a Python function. Give its "
    "settings as flags, such as --model llama3-8b --zero 3 --framework torchtitan."
)


def is_torchtitan_script(text: str) -> bool:
    code = _COMMENT.sub("", text[:MAX_SCRIPT_CHARS])
    return bool(_SIGN.search(code) or _PYTHON_CONFIG.search(code))


def read_torchtitan_script(text: str, options: ImportOptions) -> Imported:
    if _PYTHON_CONFIG.search(text):
        raise InputError(f"this is a torchtitan module. {_NOT_RUN}")
    sources = Sources(options.folder, options.within)
    script = read_script(text, slurm_variables(text[:MAX_SCRIPT_CHARS]), sources)
    if missing := [name for name, is_sure in script.missing.items() if is_sure]:
        raise InputError(f"the script reads {missing[0]} with `source`. Put that file beside it.")
    words = _launch(script.commands)
    variables = script.variables | dict(w.split("=", 1) for w in words if re.match(r"\w+=", w))
    flags = dict(_flags(words))
    values = _config(flags, variables, sources)
    for name, value in flags.items():
        if "." in name:
            values.pop(name, None)  # It must come after any older name of the same setting.
            values[name] = value
    gpus, _ = gpu_count(words, variables)
    if any(word.endswith("train.sh") for word in words):
        count = variables.get("NGPU", "")
        gpus = int(count) if re.fullmatch("[1-9][0-9]{0,8}", count) else gpus or _DEFAULT_GPUS
    unset = ", ".join(dict.fromkeys(filter(None, map(unknown_in, words))))
    notes = [f"The script does not set {unset}; any overrides in that are lost."] * bool(unset)
    return import_values(values, gpus, options, notes)


def _launch(commands: Sequence[list[str]]) -> list[str]:
    launches: list[list[str]] = []
    for words in filter(None, commands):
        if words[0].startswith("--") and launches:  # A line pasted without its continuation mark.
            launches[-1] += words
        elif words[0] not in ("echo", "printf", "chmod") and any(map(_SIGN.search, words)):
            launches.append([*words])
    if len(launches) != 1:
        raise InputError(f"the script starts torchtitan {len(launches)} times. Keep one launch.")
    return launches[0]


def _flags(words: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """A flag without a value is a switch, which `--compile.no-enable` turns off."""
    flags: list[list[str]] = [[""]]
    for word in words:
        if choice := re.fullmatch(r"activation.checkpoint:([\w-]+)", word):
            flags.append(["activation_checkpoint.mode", choice[1].replace("-", "_")])
        elif word.startswith("--"):
            flags.append(word[2:].split("=", 1))
        elif not re.search(r"\$[@*]", word) and (len(flags[-1]) == 1 or not unknown_in(word)):
            flags[-1].append(word)
    for typed, *values in flags[1:]:
        name = typed.replace("-", "_")
        if values:
            yield name, " ".join(values)
        else:
            yield name.replace(".no_", "."), ".no_" not in name


def _config(
    flags: Mapping[str, Any], variables: Mapping[str, str], sources: Sources
) -> dict[str, Any]:
    """Return the settings that the command starts from."""
    if name := flags.get("job.config_file") or variables.get("CONFIG_FILE"):
        name = str(name)
        path = sources.find(name, None) or sources.find(name.rpartition("/")[2], None)
        if path is None or path.suffix != ".toml":
            raise InputError(
                f"the command reads the config {unknown_in(name) or name[:200]}, but there is no "
                "such TOML file to read beside it. Put it there."
            )
        return dict(dotted(read_settings(path)))
    if recipe := flags.get("config") or variables.get("CONFIG"):
        module = str(flags.get("module") or variables.get("MODULE", "llama3"))
        if recipe not in _RECIPES or not recipe.startswith(f"{module}_"):
            raise InputError(f"the command runs the config {str(recipe)[:80]}. {_NOT_RUN}")
        flavor, batch, seq_len, mode, others = _RECIPES[recipe]
        model = {"model.name": module, "model.flavor": flavor}
        batches = {"training.local_batch_size": batch, "training.seq_len": seq_len}
        remat = {"mode": mode, "selective_ac_option": "op"}
        return model | batches | dict(dotted(remat, "activation_checkpoint.")) | others
    if "model.flavor" not in flags:
        raise InputError(
            "the command names no config. Add --job.config_file, or --model.name and "
            "--model.flavor."
        )
    return {}
