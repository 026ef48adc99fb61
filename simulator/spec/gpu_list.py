"""A list of GPU counts, as a flag or a query parameter spells it."""

import re

from pipeloom.simulator.base.errors import InputError


def read_counts(text: str, called: str) -> list[int]:
    words = re.findall(r"[^\s,\[\]]+", text)
    if wrong := [word for word in words if not re.fullmatch(r"[0-9]{1,18}", word)]:
        raise InputError(f"{called} takes counts such as 16,32,64, not '{wrong[0][:80]}'.", "gpus")
    return list(map(int, words))
