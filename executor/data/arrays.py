"""Arrays that lie in files, so that their size costs no memory."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeloom.simulator.base.errors import InputError

_MAX_OPEN_MAPS = 256  # Each holds a file descriptor, and a corpus may have thousands of files.


@dataclass(frozen=True, eq=False)
class MappedArray:
    """It holds only the place, so each process maps the file for itself."""

    path: Path
    dtype: np.dtype[Any]
    length: int
    offset: int = 0
    fortran_shape: tuple[int, ...] | None = None  # Such an array is copied, to read it by rows.

    @property
    def values(self) -> NDArray[Any]:
        return _map(self)


@lru_cache(_MAX_OPEN_MAPS)
def _map(array: MappedArray) -> NDArray[Any]:
    if not array.length:  # An empty file cannot be mapped.
        return np.empty(0, array.dtype)
    try:
        mapped = np.memmap(array.path, array.dtype, "r", array.offset, (array.length,))
    except (OSError, ValueError) as error:
        raise InputError(f"{array.path}: cannot be read: {error}.", "data") from None
    if array.fortran_shape:
        return mapped.reshape(array.fortran_shape, order="F").flatten()
    return np.asarray(mapped)  # A plain view is faster to slice.
