"""Finds Megatron's flags in pasted text: a whole launch script, a command, arrays or bare flags."""

import re
from collections.abc import Mapping, Sequence

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.formats.importing import ImportOptions
from pipeloom.simulator.formats.launchers import gpu_count, slurm_variables
from pipeloom.simulator.formats.megatron_flags import Flags
from pipeloom.simulator.formats.shell import MAX_SCRIPT_CHARS, Script, read_script
from pipeloom.simulator.formats.shell_sources import Sources
from pipeloom.simulator.formats.shell_words import split_words

_MEGATRON_FLAG = re.compile(
    r"(?<![\w-])--(num.layers|hidden.size|num.attention.heads|seq.length"
    r"|(tensor|pipeline).model.parallel.size)(?![\w-])"
)
_HIDDEN_SIZE = re.compile(r"--hidden.size\b")
_COMMENT = re.compile(r"(^|\s)#.*")
_SCRIPT_NAME = re.compile(r"\.(sh|bash|sbatch|slurm|sub)(\.gz)?$", re.IGNORECASE)
_SCRIPT_START = re.compile(r"\A\s*+#!.*sh\b|^#SBATCH\s", re.MULTILINE)
_LAUNCHERS = ("torchrun", "srun", "mpirun", "python", "python3", "deepspeed")
_OTHER_MODELS = re.compile(r"pretrain_(t5|mamba|hybrid|vlm|retro|ict|vision\w*)\.py$")


def is_megatron_script(text: str) -> bool:
    """Distinguish Megatron's flags from a scenario or a plan, which name none outside comments."""
    return _MEGATRON_FLAG.search(_COMMENT.sub("", text[:MAX_SCRIPT_CHARS])) is not None


def is_shell_script(text: str, name: str) -> bool:
    return bool(_SCRIPT_NAME.search(name) or _SCRIPT_START.search(text[:MAX_SCRIPT_CHARS]))


def script_flags(text: str, options: ImportOptions, lenient: bool = False) -> Flags:
    """If `lenient`, conditions take unset variables as empty, and undecided flags are absent."""
    environment = slurm_variables(text[:MAX_SCRIPT_CHARS])
    script = read_script(text, environment, Sources(options.folder, options.within), lenient)
    notes = _notes_on(script, options)
    words = _launch_words(script, options, notes)
    if not any(map(_MEGATRON_FLAG.match, words)):
        raise InputError(
            " ".join(["the script has no Megatron flags, such as --num-layers.", *notes])
            + " Give the script or the config that holds them."
        )
    program = next((at for at, word in enumerate(words) if word.endswith(".py")), 0)
    if any(map(_MEGATRON_FLAG.match, words[:program])):  # Variables, in no command's order.
        program = 0
    flags = Flags(words, lenient)
    flags.notes += notes
    flags.gpus, flags.gpus_per_node = gpu_count(words[: program or None], _known(script))
    flags.asked |= {*Flags(words[:program]).values, "--nnodes", "--nproc-per-node"}
    if other := _OTHER_MODELS.search(words[program]):
        flags.cannot_price("models other than GPT", other[0])
    elif words[program].endswith("pretrain_bert.py"):
        flags.notes.append("BERT is priced as a decoder of the same size, with causal attention.")
    return flags


def _known(script: Script) -> Mapping[str, str]:
    return {name: value.strip() for name, value in script.variables.items()}


def _notes_on(script: Script, options: ImportOptions) -> list[str]:
    needed = [name for name, is_sure in script.missing.items() if is_sure]
    if needed and not options.approximate:
        raise InputError(
            f"the script reads {', '.join(needed[:20])} with `source`, but there is no such file "
            "to read beside it. Put it there, or paste its lines in. Add --approximate to price "
            "the rest."
        )
    notes = [
        f"Line {line} cannot be parsed as bash, so settings from there on may be lost."
        for line in script.unparsed_lines[:1]
    ]
    if missing := ", ".join(list(script.missing)[:20]):
        notes.append(f"Not found beside the script, so any settings in it are lost: {missing}.")
    if assumed := ", ".join(list(dict.fromkeys(script.assumed))[:20]):
        notes.append(f"The script does not set {assumed}, so its conditions take that as empty.")
    return notes


def _launch_words(script: Script, options: ImportOptions, notes: list[str]) -> list[str]:
    """Return the words of the launch command, or else of the variables that would make it up."""
    commands = _joined(script.commands)
    launches = [words for words in commands if any(map(_MEGATRON_FLAG.match, words))]
    if not launches:
        holders = [name for name, value in script.variables.items() if "--" in value]
        outermost = [script.variables[name] for name in holders if name not in script.used]
        if not any(map(_MEGATRON_FLAG.search, outermost)):
            outermost = [script.variables[name] for name in holders]
        return split_words(" ".join(outermost))
    whole = [words for words in launches if any(map(_HIDDEN_SIZE.match, words))]
    # A script may also convert a checkpoint, or start one run through either of two launchers.
    training = [words for words in whole if "train" in _from_program(words)[0]]
    runs = {_from_program(words)[1:]: words for words in training or whole}
    if len(runs) > 1:
        if not options.approximate:
            raise InputError(
                "the script launches more than one run. Keep one, or add --approximate for the "
                "first."
            )
        notes.append(f"The script launches {len(runs)} runs. The first is priced.")
    if training or len(runs) > 1:
        return next(iter(runs.values()))
    parts = (words for words in commands if words in launches or words[0] == "torchrun")
    return [word for words in dict.fromkeys(map(tuple, parts)) for word in words]


def _joined(commands: Sequence[list[str]]) -> list[list[str]]:
    """Lines pasted without their continuation marks each look like a command. Join them."""
    joined: list[list[str]] = []
    is_open = False
    for words in commands:
        if not words or words[0] in ("echo", "printf"):
            continue
        if words[0].startswith("--") and is_open:
            joined[-1] += words
            continue
        joined.append(list(words))
        is_open = words[0].startswith(("--", *_LAUNCHERS)) or any(map(_MEGATRON_FLAG.match, words))
    return joined


def _from_program(words: Sequence[str]) -> tuple[str, ...]:
    """Return the Python file that is launched, or "", and then its arguments."""
    at = next((at for at, word in enumerate(words) if word.endswith(".py")), None)
    return ("", *words) if at is None else (words[at].rpartition("/")[2], *words[at + 1 :])
