"""Text as people save it: any Unicode encoding, any line ending, gzipped or not."""

import gzip
import io
import json
import zlib
from os import PathLike
from pathlib import Path

from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import MAX_FILE_BYTES, MAX_UNPACKED_BYTES, MIB

StrPath = str | PathLike[str]

_GZIP_MAGIC = b"\x1f\x8b"


def read_text(path: StrPath, max_bytes: int = MAX_FILE_BYTES) -> str:
    """Return a file's text with "\\n" line endings."""
    file = Path(path).expanduser()
    try:
        check_size(file.stat().st_size, max_bytes, str(path))
        with file.open("rb") as stream:
            data = stream.read(max_bytes + 1)  # A pipe has no size to check beforehand.
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    check_size(len(data), max_bytes, str(path))
    return decode(data, str(path))


def decode(data: bytes, source: str) -> str:
    """Return the text in `data`. Errors call it `source`."""
    if data.startswith(_GZIP_MAGIC):
        data = _unpack(data, source)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}, line {line}: not Unicode text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def check_size(size: int, max_bytes: int, source: str) -> None:
    if size > max_bytes:
        raise LimitError(f"{source}: larger than the limit of {max_bytes / MIB:g} MiB.")


def _unpack(data: bytes, source: str) -> bytes:
    try:
        # The first pass only counts, so that refusing a bomb takes no memory.
        with gzip.open(io.BytesIO(data)) as stream:
            while stream.read(MIB):
                check_size(stream.tell(), MAX_UNPACKED_BYTES, f"{source}, unpacked")
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{source}: a damaged gzip file: {error}.") from None
