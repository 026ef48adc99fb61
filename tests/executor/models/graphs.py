"""A backend for `compile: true` that is cheaper than Inductor, which takes seconds a graph."""

from contextlib import contextmanager
from unittest import mock

import torch

from pipeloom.executor.base import compilation
from pipeloom.executor.models import compiled_steps


@contextmanager
def counted_graphs(backend="aot_eager"):
    """Compile afresh with a cheap backend, which counts the graphs that it is given."""
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend(backend)
    with mock.patch.object(compilation, "BACKEND", counter):
        try:
            yield counter
        finally:
            compilation.compiled.cache_clear()
            compiled_steps._compiled_chain.cache_clear()
            torch.compiler.reset()
