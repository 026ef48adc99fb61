"""Finds Megatron's flags in pasted text: a whole launch script, a command, arrays or bare flags."""

import re
from collections.abc import Iterable

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.formats.shell import (
    MAX_SCRIPT_CHARS,
    Script,
    read_script,
    split_words,
    unknown_in,
    without_marks,
)

_MEGATRON_FLAG = re.compile(
    r"(?<![\w-])--(num.layers|hidden.size|num.attention.heads|seq.length"
    r"|(tensor|pipeline).model.parallel.size)(?![\w-])"
)
_COMMENT = re.compile(r"(^|\s)#.*")
_SBATCH_OPTION = re.compile(r"^#SBATCH[ \t]+(-[\w-]+)[= \t]+(?:\S*:)?([0-9]{1,9})\b", re.MULTILINE)
_SLURM_VARIABLES = {
    "--nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "-N": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "--gpus-per-node": ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"),
    "--gres": ("SLURM_GPUS_ON_NODE",),
    "--ntasks-per-node": ("SLURM_NTASKS_PER_NODE",),
}


def is_megatron_script(text: str) -> bool:
    """Distinguish Megatron's flags from a scenario or a plan, which name none outside comments."""
    return _MEGATRON_FLAG.search(_COMMENT.sub("", text[:MAX_SCRIPT_CHARS])) is not None


class Flags:
    """A launch's flags. Remembers which were read, so that the rest can be accounted for."""

    def __init__(self, text: str) -> None:
        slurm = {
            name: value
            for option, value in _SBATCH_OPTION.findall(text[:MAX_SCRIPT_CHARS])
            for name in _SLURM_VARIABLES.get(option, ())
        }
        script = read_script(text, slurm)
        self.variables = script.variables
        self.notes = [
            f"Line {line} cannot be parsed as bash, so settings from there on may be lost."
            for line in script.unparsed_lines[:1]
        ]
        self.asked: set[str] = set()
        self._values: dict[str, list[str]] = {}
        self._conditional: dict[str, str] = {}  # The variable that each depends on.
        self._repeated: set[str] = set()
        self._collect(_launch_words(script))

    def _collect(self, words: Iterable[str]) -> None:
        values: list[str] = []
        for word in words:
            if not word.startswith("--"):
                values.append(word)
                continue
            typed, _, value = word.partition("=")
            name = without_marks(typed).replace("_", "-")[:80]
            if name in self._values:
                self._repeated.add(name)
            if variable := unknown_in(word if not value else typed):
                self._conditional[name] = variable
            values = self._values[name] = [value.strip("'\"")] if value else []

    def unread(self) -> list[str]:
        return [name for name in self._values if name not in self.asked]

    def peek(self, name: str) -> str:
        """Return a flag's value as far as it is known, without counting the flag as read."""
        return "".join(self._values.get(name, [])[:1])

    def has(self, name: str) -> bool:
        """Read a flag that takes no value."""
        return self._read(name, takes=0) is not None

    def text(self, name: str) -> str | None:
        values = self._read(name, takes=1)
        if values is None:
            return None
        if not values:
            raise InputError(f"{name} needs a value.")
        if variable := unknown_in(values[0]):
            raise _unknown_value(name, variable)
        if name in self._repeated:
            self._repeated.remove(name)
            self.notes.append(f"{name} is given more than once; the last, {values[0]}, counts.")
        return values[0]

    def choice(self, name: str, *choices: str) -> str | None:
        value = self.text(name)
        if value is not None and value not in choices:
            raise InputError(f"{name} {value[:40]} cannot be priced. Use {' or '.join(choices)}.")
        return value

    def count(self, name: str, least: int = 1) -> int | None:
        value = self.text(name)
        if value is not None and not (re.fullmatch("[0-9]{1,9}", value) and int(value) >= least):
            raise InputError(f"{name} should be a whole number from {least}, not '{value[:40]}'.")
        return None if value is None else int(value)

    def amount(self, name: str, default: float) -> float:
        value = self.text(name)
        try:
            return default if value is None else float(value)
        except ValueError:
            raise InputError(f"{name} should be a number, not '{str(value)[:40]}'.") from None

    def _read(self, name: str, takes: int) -> list[str] | None:
        first_time = name not in self.asked
        self.asked.add(name)
        if name in self._conditional:
            raise _unknown_value(name, self._conditional[name])
        values = self._values.get(name)
        for word in (values or [])[takes:] if first_time else ():
            if word.lower() in ("false", "0") and not takes:
                raise InputError(f"{name} takes no value. To turn it off, leave it out.")
            if variable := unknown_in(word):
                self.notes.append(f"The script does not set {variable}; any flags in it are lost.")
        return values


def _unknown_value(name: str, variable: str) -> InputError:
    return InputError(
        f"{name} depends on {variable}, which the script does not set, or sets only in a branch. "
        "Set it at the top, or paste the command as `bash -x` prints it."
    )


def _launch_words(script: Script) -> list[str]:
    """Return the words of the launch command, or else of the variables that would make it up."""
    commands = [words for words in script.commands if words and words[0] not in ("echo", "printf")]
    launches = {tuple(words): None for words in commands if _is_launch(words)}
    if sum("--hidden-size" in words for words in launches) > 1:
        raise InputError("the script launches more than one run. Keep one.")
    if launches:
        return [word for words in launches for word in words]
    holders = [name for name, value in script.variables.items() if "--" in value]
    outermost = [script.variables[name] for name in holders if name not in script.used]
    if not any(map(_MEGATRON_FLAG.search, outermost)):
        outermost = [script.variables[name] for name in holders]
    return split_words(" ".join(outermost))


def _is_launch(words: list[str]) -> bool:
    # Lines pasted without their continuation marks each look like a command.
    starts = words[0].startswith("--") or words[0] == "torchrun"
    return starts or any(map(_MEGATRON_FLAG.match, words))
