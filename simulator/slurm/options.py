"""The options of `sbatch`: Pipeloom's defaults, the operator's, and those that the job needs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self, get_args

from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.base.schema import normal_key
from pipeloom.simulator.formats.slurm import resource_options
from pipeloom.simulator.slurm.commands import check_installed
from pipeloom.simulator.spec.mesh import ranks_per_node
from pipeloom.simulator.spec.run_options import LauncherName

_WARNING_S = 120  # How long before its time limit a job is told to save.
_OPTION = re.compile(
    r"(?P<short>-[A-Za-z])[ =]?(?P<attached>.*)"
    r"|(?:--)?(?P<name>\w[\w-]+)(?:\s*[ =]\s*(?P<value>.+))?"
)
_RESERVED = {
    "the plan and its gpus_per_node set the nodes and tasks": (
        *("--nodes", "-N", "--ntasks", "-n", "--ntasks-per-node"),
    ),
    "the job's log is log.txt in the run's folder": (
        *("--output", "-o", "--error", "-e", "--open-mode"),
    ),
    "the job runs where it was submitted": ("--chdir", "-D"),
    "Pipeloom follows one job of its own on the default cluster": (
        *("--array", "-a", "--clusters", "-M", "--wrap", "--wait", "-W", "--test-only"),
        *("--quiet", "-Q", "--help", "-h", "--usage", "--version", "-V"),
    ),
}
# A default is left out where the operator asks for the same thing in another way.
_REPLACED_BY = {
    "--exclusive": ("--oversubscribe", "-s", "--cpus-per-task", "-c", "--cpus-per-gpu"),
    "--gpus-per-node": ("--gres", "--gpus", "-G", "--gpus-per-task", "--gpus-per-socket"),
}


class Resources(NamedTuple):
    nodes: int
    ranks_per_node: int
    on_gpus: bool

    @classmethod
    def of(cls, ranks: int, gpus_per_node: int, on_gpus: bool) -> Self:
        per_node = ranks_per_node(ranks, gpus_per_node)
        return cls(ranks // per_node, per_node, on_gpus)


def parse_launcher(name: str, typed: Sequence[str] | None) -> tuple[LauncherName, tuple[str, ...]]:
    """Check the flags `--launcher` and `--sbatch-option`, and return their values."""
    if normal_key(name) == "slurm":
        options = parse_options(typed or ())
        check_installed()
        return "slurm", options
    if normal_key(name) != "local":
        choices = suggest(name, get_args(LauncherName))
        raise InputError(f"--launcher: there is no launcher {name!r}. {choices}", "launcher")
    if typed:
        raise InputError("--sbatch-option needs --launcher slurm.", "sbatch_option")
    return "local", ()


def parse_options(typed: Iterable[str]) -> tuple[str, ...]:
    """Return each as one argument. `--time=5`, `--time 5`, `time=5` and `-t 5` are all taken."""
    options = []
    for text in typed:
        if not (match := _OPTION.fullmatch(text.strip())):
            raise InputError(
                f"--sbatch-option {text!r} is not an option of sbatch. Write it as "
                "--sbatch-option=--time=1:00:00.",
                "sbatch_option",
            )
        if match["short"]:
            option = match["short"] + match["attached"]
        else:
            option = f"--{match['name']}" + (f"={match['value']}" if match["value"] else "")
        for why, names in _RESERVED.items():
            if _name(option) in names:
                problem = f"--sbatch-option cannot set {_name(option)}: {why}."
                raise InputError(problem, "sbatch_option")
        options.append(option)
    return tuple(options)


def sbatch_options(resources: Resources, given: Sequence[str], cwd: Path, log: Path) -> list[str]:
    """Of two options with one name, sbatch takes the later."""
    names = set(map(_name, given))
    defaults = [
        option
        for option in resource_options(resources.ranks_per_node, resources.on_gpus)
        if names.isdisjoint(_REPLACED_BY[_name(option)])
    ]
    return [
        *("--job-name=pipeloom", "--requeue", f"--signal=B:USR1@{_WARNING_S}", *defaults),
        *given,
        *(f"--nodes={resources.nodes}", "--ntasks-per-node=1", "--parsable", f"--chdir={cwd}"),
        *(f"--output={_literal(log)}", "--open-mode=append"),
    ]


def _name(option: str) -> str:
    return option.partition("=")[0] if option.startswith("--") else option[:2]


def _literal(path: Path) -> str:
    """Slurm reads `%j` and the like in a file's name, unless that has a backslash."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")
