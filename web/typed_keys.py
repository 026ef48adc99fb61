"""Finds every mistake among the side panel's keys, where a command stops at the first."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import normal_key

T = TypeVar("T")
Keys = dict[str, Any]

_MOST_PROBLEMS = 20


def without_mistakes(
    keys: Mapping[str, Any], read: Callable[[Keys], T], problems: Mapping[str, str]
) -> tuple[T | None, dict[str, str]]:
    """Leave out each key that `read` blames, until it takes the rest.

    Return what it then makes, if anything, and `problems` with the new ones: messages by key.
    """
    rest, found, left_out = dict(keys), dict(problems), [*problems]
    for _ in range(_MOST_PROBLEMS):
        try:
            return read(rest), found
        except InputError as error:
            key = error.key or ""
            if not _follows_from(str(error), left_out):
                found.setdefault(key, str(error))
            left_out.append(key)
            if (fewer := _without(rest, key)) == rest:
                break
            rest = fewer
    return None, found


def _follows_from(message: str, left_out: list[str]) -> bool:
    """A message that names a key that was left out is about its default, which nobody typed."""
    words = set(re.findall(r"\w+", message))
    return any(key.removeprefix("costs.").split(".")[0] in words for key in left_out)


def _without(keys: Mapping[str, Any], dotted: str) -> Keys:
    name, _, inner = dotted.partition(".")
    if name == "costs" and inner and isinstance(costs := keys.get(name), Mapping):
        return {**keys, name: _without(costs, inner)}
    return {key: value for key, value in keys.items() if normal_key(key) != name}
