"""The folder in which tokenized data is kept, under a hash of all that went into it.

An entry is written under a hidden name and renamed once whole, so a reader never sees part of one.
Its lock only saves work: of the ranks or runs that start together, one writes and the others wait.
"""

import atexit
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeloom.executor.data.arrays import MappedArray
from pipeloom.executor.data.files import DataFile
from pipeloom.simulator.base.errors import DiskFullError
from pipeloom.simulator.base.storage import write_atomically, write_json, writing

CACHE_VARIABLE = "PIPELOOM_CACHE"
_FORMAT = 1  # Part of every key. Raise it when the same input would give another entry.
_FACTS = "entry.json"
_ALWAYS_HASHED_BYTES = 1 << 26
_SETTLED_NS = 3 * 10**9  # Above the coarsest file times.

Facts = dict[str, Any]
Append = Callable[[str, NDArray[Any]], None]


class Entry(NamedTuple):
    key: str
    arrays: Mapping[str, MappedArray]
    facts: Facts


def cached(
    inputs: object, dtypes: Mapping[str, np.dtype[Any]], write: Callable[[Append], Facts]
) -> Entry:
    """Return the entry for `inputs`. If there is none, `write` appends to each of its arrays."""
    folder = _cache_folder() / _hash([_FORMAT, inputs])
    if entry := _read(folder, dtypes):
        return entry
    try:
        with writing(folder.parent), _locked(folder):
            if not _read(folder, dtypes):
                _write(folder, dtypes, write)
    except DiskFullError as error:
        raise DiskFullError(f"{error} Free some space, or set {CACHE_VARIABLE}.") from None
    entry = _read(folder, dtypes)
    assert entry is not None
    return entry


def content_hash(file: DataFile) -> str:
    """A large file is read again only if its size, its inode or one of its times has changed."""
    with file.reading():
        status, signature = file.path.stat(), file_signature(file)
        memo = _cache_folder() / "hashes" / _hash(signature)
        with suppress(OSError):
            return memo.read_text()
        is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
        with file.path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if is_settled and status.st_size > _ALWAYS_HASHED_BYTES:
        write_atomically(memo, digest)
    return digest


def file_signature(file: DataFile) -> tuple[object, ...]:
    """Every write changes it, since no program can set a ctime back."""
    with file.reading():
        status = file.path.stat()
    times = status.st_mtime_ns, status.st_ctime_ns
    return str(file.path.resolve()), status.st_ino, status.st_size, *times


@cache
def scratch_folder() -> Path:
    """Return a folder that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="pipeloom-data-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).expanduser().absolute()
    with suppress(OSError, RuntimeError):  # A container may have no home to write to.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pipeloom"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return scratch_folder()


def _hash(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]


def _read(folder: Path, dtypes: Mapping[str, np.dtype[Any]]) -> Entry | None:
    """Return None also for an entry that has lost a file, or part of one."""
    with suppress(OSError, ValueError, LookupError):
        stored = json.loads((folder / _FACTS).read_text())
        sizes = {name: (folder / name).stat().st_size for name in dtypes}
        if sizes == stored["bytes"]:
            arrays = {
                name: MappedArray(folder / name, dtype, sizes[name] // dtype.itemsize)
                for name, dtype in dtypes.items()
            }
            return Entry(folder.name, arrays, stored["facts"])
    return None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("a") as lock:
        with suppress(OSError):  # Where the file system has no locks, each process writes.
            fcntl.flock(lock, fcntl.LOCK_EX)
            for killed in folder.parent.glob(f".{folder.name}-*"):
                shutil.rmtree(killed, ignore_errors=True)
        yield


def _write(
    folder: Path, dtypes: Mapping[str, np.dtype[Any]], write: Callable[[Append], Facts]
) -> None:
    draft = folder.with_name(f".{folder.name}-{os.urandom(4).hex()}")
    with ExitStack() as stack:
        draft.mkdir()
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        files: dict[str, BinaryIO] = {
            name: stack.enter_context((draft / name).open("wb")) for name in dtypes
        }

        def append(name: str, values: NDArray[Any]) -> None:
            files[name].write(values.astype(dtypes[name]).tobytes())

        facts = write(append)
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
        sizes = {name: file.tell() for name, file in files.items()}
        write_json(draft / _FACTS, {"bytes": sizes, "facts": facts})
        if not _read(folder, dtypes):  # Without locks, another process may have been faster.
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
