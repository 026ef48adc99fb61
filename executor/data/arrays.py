"""Arrays that lie in files, so that their size costs no memory."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeloom.simulator.base.errors import InputError


@dataclass(frozen=True)
class MappedArray:
    """Only the place is pickled: each process maps the file for itself."""

    path: Path
    dtype: np.dtype[Any]
    length: int
    offset: int = 0
    fortran_shape: tuple[int, ...] | None = None  # Such an array is copied, to read it by rows.

    @cached_property
    def values(self) -> NDArray[Any]:
        if not self.length:  # An empty file cannot be mapped.
            return np.empty(0, self.dtype)
        try:
            mapped = np.memmap(self.path, self.dtype, "r", self.offset, (self.length,))
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path}: cannot be read: {error}.", "data") from None
        if self.fortran_shape:
            return mapped.reshape(self.fortran_shape, order="F").flatten()
        return np.asarray(mapped)  # A plain view is several times faster to slice.

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return MappedArray, (self.path, self.dtype, self.length, self.offset, self.fortran_shape)
