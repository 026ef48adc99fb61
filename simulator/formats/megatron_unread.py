"""Accounts for the Megatron flags that set no scenario key: unpriced, tuning, idle or unknown."""

import re
import tomllib
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from typing import Any

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.formats.megatron_flags import Flags
from pipeloom.simulator.formats.shell_words import unknown_in

_OFF = ("0", "0.0", "false", "False", "None")
_MOST_LISTED = 200


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads((files(__package__) / "megatron_flags.toml").read_text(encoding="utf-8"))


@cache
def parser_flags(kind: str) -> frozenset[str]:
    """Return the `switches`, which take no value, or the `options` of Megatron's parser."""
    return frozenset(f"--{name}" for name in _table()["parser"][kind].split())


def list_unpriced(flags: Flags) -> None:
    """Add the features that change a step in ways that the cost model does not know."""
    defaults = _table()["defaults"]
    for feature, patterns in _table()["unpriced"].items():
        names = [name for name in flags.unread() if _matches(patterns, name)]
        flags.asked.update(names)
        if used := [n for n in names if flags.peek(n) not in (*_OFF, defaults.get(n[2:]))]:
            flags.cannot_price(feature, ", ".join(used[:_MOST_LISTED]))


def refuse_misspelt(flags: Flags) -> None:
    """Refuse a likely typo of a flag that the importer reads."""
    for name in [name for name in flags.unread() if _kind(name) == "unknown"][:_MOST_LISTED]:
        if nearest := get_close_matches(name, sorted(flags.asked - {name}), n=1, cutoff=0.93):
            raise InputError(f"unknown flag {name}. Did you mean {nearest[0]}?")


def notes_on_unread(flags: Flags) -> list[str]:
    lost = dict.fromkeys(
        variable
        for name, values in flags.values.items()
        for word in values[name not in parser_flags("switches") :]
        if (variable := unknown_in(word)) and word.strip("\0") == variable
    )
    notes = [f"The file does not set {', '.join(lost)}; any flags in it are lost."] if lost else []
    for kind, opening in (
        ("tuning", "These flags may change a step a little, and the run is priced without them"),
        ("idle", "These flags have no bearing on a step's time or memory"),
        ("unknown", "Pipeloom does not know these flags, and priced the run without them"),
    ):
        if names := [name for name in flags.unread() if _kind(name) == kind]:
            notes.append(f"{opening}: {', '.join(names[:_MOST_LISTED])}.")
    return notes


def _kind(name: str) -> str:
    if _matches(_table()["idle"], name):
        return "idle"
    if name not in parser_flags("switches") and name not in parser_flags("options"):
        return "unknown"
    return "tuning" if _matches(_table()["tuning"], name) else "idle"


def _matches(patterns: list[str], name: str) -> bool:
    return re.fullmatch("|".join(patterns), name[2:]) is not None
