"""Maps files that hold tokens already: NumPy's, raw ones, and Megatron's .bin with its .idx."""

import struct

import numpy as np

from pipeloom.executor.data.arrays import MappedArray
from pipeloom.executor.data.files import DataFile
from pipeloom.executor.data.formats import Format
from pipeloom.simulator.base.errors import InputError

# An .idx has this header: magic, version, dtype, sequences, documents. Then come an int32 length
# for each sequence, an int64 byte offset for each, and an int64 first sequence for each document.
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def map_token_file(file: DataFile, kind: Format, vocab: int) -> MappedArray:
    with file.reading():
        if kind == "megatron":
            return _map_megatron(file)
        raw_dtype = np.dtype("<u2" if vocab <= 1 << 16 else "<u4")
        try:
            if kind == "bin":
                tokens = np.memmap(file.path, raw_dtype, "r")
            else:
                tokens = np.lib.format.open_memmap(file.path, "r")
        except (ValueError, EOFError) as error:
            expected = f"raw {raw_dtype} tokens" if kind == "bin" else "a NumPy array"
            raise InputError(f"{file.name} should hold {expected}: {error}.", "data") from None
    if tokens.dtype.kind not in "iu":
        raise InputError(f"{file.name} should hold whole numbers, not {tokens.dtype}.", "data")
    order = tokens.shape if not tokens.flags.c_contiguous else None
    return MappedArray(file.path, tokens.dtype, tokens.size, tokens.offset, order)


def _map_megatron(file: DataFile) -> MappedArray:
    """The sequences lie one after another, so the index has only to give their type and end."""
    index = DataFile(*[file.name.with_suffix(".idx")] * 2)
    header = index.head(_INDEX_HEADER.size)
    if len(header) < _INDEX_HEADER.size or not header.startswith(_INDEX_MAGIC):
        raise index.error(
            f"not a Megatron index. Add --raw-data to read {file.name.name} without it."
        )
    _, version, code, sequences, documents = _INDEX_HEADER.unpack(header)
    if version != 1:
        raise index.error(f"has version {version} of Megatron's index, and only 1 can be read.")
    if code not in _INDEX_DTYPES:
        raise index.error(f"its dtype, number {code}, is not one of whole numbers.")
    dtype, offsets_at = np.dtype(_INDEX_DTYPES[code]), _INDEX_HEADER.size + 4 * sequences
    if index.path.stat().st_size < offsets_at + 8 * (sequences + documents):
        raise index.error(f"is cut short: it should list {sequences:,} sequences.")
    lengths = MappedArray(index.path, np.dtype("<i4"), sequences, _INDEX_HEADER.size).values
    offsets = MappedArray(index.path, np.dtype("<i8"), sequences, offsets_at).values
    expected = int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize if sequences else 0
    if (size := file.path.stat().st_size) != expected:
        raise file.error(
            f"has {size:,} bytes, but {index.name.name} describes {expected:,}. One of the two is "
            "cut short, or they do not belong together."
        )
    return MappedArray(file.path, dtype, size // dtype.itemsize)
