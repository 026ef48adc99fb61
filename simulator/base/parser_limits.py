"""Checks that run before a parser, on text that would take it gigabytes or minutes."""

import re
from typing import Any

from pipeloom.simulator.base.errors import LimitError
from pipeloom.simulator.base.limits import MAX_NESTING, MAX_YAML_VALUES, MIB, JsonLimit

# Closing quotes are optional, so that an unclosed string is scanned once.
_TOML_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#.*"
)
_TOML_LONG_KEY = re.compile(rf"(?:\.[\w \t-]*+){{{MAX_NESTING}}}")
_YAML_CHARS_PER_VALUE = 256
_LONG_BASED_NUMBER = re.compile(r"\b0[xob][0-9a-fA-F_]{1000}")


def check_json_size(text: str, source: str, limit: JsonLimit) -> None:
    """A parsed value takes twenty times the three characters that it may take in the text."""
    if len(text) <= limit.collections:
        return
    if "\\" in text:
        text = text.replace("\\\\", "").replace('\\"', "")
    collections = commas = quotes = 0
    for start in range(0, len(text), MIB):
        pieces = text[start : start + MIB].split('"')
        outside_strings = "".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        collections += outside_strings.count("[") + outside_strings.count("{")
        commas += outside_strings.count(",")
        if collections > limit.collections:
            raise LimitError(
                f"{source}: more than the limit of {limit.collections:,} lists and objects."
            )
        if commas >= limit.values:
            raise LimitError(f"{source}: more than the limit of {limit.values:,} values.")


def check_toml_keys(text: str, source: str) -> None:
    """Each part of a dotted key is a level, and tomllib's memory is quadratic in the parts."""
    if _TOML_LONG_KEY.search(_TOML_STRING_OR_COMMENT.sub("", text)):
        raise too_deep(source)


def check_digits(text: str, source: str) -> None:
    """Python reads a hex, octal or binary number of any length, but then refuses to print it."""
    if _LONG_BASED_NUMBER.search(text):
        raise too_many_digits(source)


def check_yaml_expansion(events: Any, source: str) -> None:
    """Count the values that aliases stand for, without expanding them."""
    from ruamel.yaml import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent

    values = 0
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, CollectionStartEvent):
            open_collections.append((event.anchor, values))
            sizes[event.anchor] = MAX_YAML_VALUES  # An alias to an open collection never ends.
            values += 1
        elif isinstance(event, CollectionEndEvent):
            anchor, values_before = open_collections.pop()
            sizes[anchor] = values - values_before
        elif isinstance(event, AliasEvent):
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // _YAML_CHARS_PER_VALUE
            values += sizes[event.anchor]
        if len(open_collections) > MAX_NESTING:
            raise too_deep(source)
        if values > MAX_YAML_VALUES:
            raise LimitError(
                f"{source}: more than {MAX_YAML_VALUES:,} values once its aliases are expanded."
            )


def too_many_digits(source: str) -> LimitError:
    return LimitError(f"{source}: holds a number with thousands of digits.")


def too_deep(source: str) -> LimitError:
    return LimitError(f"{source}: nested deeper than the limit of {MAX_NESTING} levels.")
