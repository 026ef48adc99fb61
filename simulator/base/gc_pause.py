"""Keeps Python's cycle collector out of code that only builds many small, acyclic records.

The collector would scan them again and again as they pile up, which makes linear work quadratic.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
