"""Megatron's layout string: `Et*3|(tt|)*29,L` lists each stage's embedding, layers and loss."""

import re
from collections.abc import Sequence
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
    flat = _expand(_REPEATED_SYMBOL, _expand(_REPEATED_GROUP, re.sub(r"[,\\]", "", text)))
    if "m" in flat:
        raise InputError("the layout has multi-token prediction (m), which Pipeloom cannot price.")
    if stray := re.search(r"[^EtL|]", flat):
        raise InputError(
            f"the layout cannot be read at '{stray[0]}'. Write E, t, L and |, repeated as t*3 or "
            "(tt|)*3, without nesting."
        )
    if not re.fullmatch(r"E[t|]*L", flat):
        raise InputError("the layout must start with the embedding, E, and end with the loss, L.")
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
