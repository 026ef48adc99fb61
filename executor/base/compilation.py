"""`torch.compile` as a plan's `compile` applies it: whole graphs, and no fallback to eager."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

from pipeloom.simulator.base.errors import InputError

R = TypeVar("R")

BACKEND: str | Callable[..., Any] = "inductor"


@cache
def compiled(function: Callable[..., R]) -> Callable[..., R]:
    """Return `function` compiled, the same for every caller. It must hold no collective."""
    # Grad modes, dtypes and dimensions of 1 each take a graph, and soon add up to torch's limit.
    unlimited = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    whole = torch.compile(function, backend=BACKEND, fullgraph=True)
    patched: Callable[..., R] = torch._dynamo.config.patch(unlimited)(whole)
    return patched


def check_compiler(device: torch.device | str) -> None:
    """Refuse before the first step, where torch would fail inside it."""
    if torch.device(device).type != "cpu" or BACKEND != "inductor":
        return
    from torch._inductor import cpp_builder, exc  # Takes seconds, so only when it is needed.

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        raise InputError(
            "compile: true needs a C++ compiler on a CPU, and none works here. Install g++, name "
            "one in the environment variable CXX, or remove compile.",
            "compile",
        ) from None
