"""Megatron's layout string: `Et*3|(tt|)*29,L` lists each stage's embedding, layers and loss.

Also its patterns by layer, such as `[0]*3+[1]*58`.
"""

import ast
import re
from collections.abc import Callable, Sequence
from itertools import groupby

from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import MAX_LAYERS, MAX_STAGES

_MAX_SYMBOLS = MAX_LAYERS + MAX_STAGES + 2
_REPEATED_GROUP = re.compile(r"\(([^()]++)\)\*([0-9]++)")
_REPEATED_SYMBOL = re.compile(r"([A-Za-z|])\*([0-9]++)")


def format_layout(layer_split: Sequence[int]) -> str:
    """Return the layout of two or more stages."""
    first, *middle, last = (f"t*{count}" if count > 2 else "t" * count for count in layer_split)
    runs = [(stage, len(list(alike))) for stage, alike in groupby(middle)]
    body = "".join(f"({stage}|)*{n}," if n > 2 else f"{stage}|" * n for stage, n in runs)
    return f"E{first}|{body}{last}L"


def parse_layout(text: str) -> tuple[int, ...]:
    """Return each stage's number of layers."""
    # Scripts escape the bars and brackets, often once more than the shell removes.
    flat = _expand(_REPEATED_SYMBOL, _expand(_REPEATED_GROUP, re.sub(r"[,\\_'\"]", "", text)))
    if stray := re.search(r"[^EtmL|]", flat):
        raise InputError(
            f"the layout cannot be read at '{stray[0]}'. Write E, t, m, L and |, repeated as t*3 "
            "or (tt|)*3, without nesting."
        )
    if not re.fullmatch(r"E[t|]*+[m|]*+L", flat):
        raise InputError(
            "the layout must start with the embedding, E, and end with any multi-token "
            "prediction, m, and the loss, L."
        )
    return tuple(stage.count("t") for stage in flat.split("|"))


def _expand(pattern: re.Pattern[str], text: str) -> str:
    """Write out each repetition, counting its symbols before making them."""
    symbols = 0

    def repeat(match: re.Match[str]) -> str:
        nonlocal symbols
        times = int(match[2][:12])
        symbols += len(match[1]) * times
        if symbols > _MAX_SYMBOLS:
            raise LimitError(
                f"the layout is past the limit of {MAX_LAYERS:,} layers and {MAX_STAGES:,} stages."
            )
        return match[1] * times

    return pattern.sub(repeat, text)


def layers_in_pattern(
    flag: str, text: str, layers: int, every: Callable[[int, int], bool]
) -> tuple[int, ...]:
    """Return the layers that a list marks with 1, or for a number n, where `every(layer, n)`."""
    if layers > MAX_LAYERS:
        raise LimitError(f"{layers:,} layers are above the limit of {MAX_LAYERS:,}.")

    def value(node: ast.expr) -> int | list[int]:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.List(items):
                return [int(bool(value(item))) for item in items]
            case ast.BinOp(left, sign, right):
                match value(left), sign, value(right):
                    case list(first), ast.Add(), list(second):
                        return (first + second)[: layers + 1]
                    case (list(part), ast.Mult(), int(n)) | (int(n), ast.Mult(), list(part)):
                        return (part * min(n, layers // max(1, len(part)) + 1))[: layers + 1]
        raise ValueError

    try:
        pattern = value(ast.parse(re.sub(r"[\\_'\"]", "", text), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pattern = 0
    if isinstance(pattern, list) and len(pattern) == layers:
        return tuple(at for at in range(layers) if pattern[at])
    if isinstance(pattern, int) and pattern:
        return tuple(at for at in range(layers) if every(at, pattern))
    raise InputError(
        f"{flag} should be a number, or a list with a 0 or 1 for each of the {layers} layers, "
        f"such as [0]*1+[1]*{layers - 1}. It is '{text[:40]}'."
    )
