"""Locks a run's folder against other runs. The OS frees the lock however its holders end.

The process that starts a run takes the lock exclusively, then shares it with its ranks. So the
folder stays locked until the last process that could write to it is gone.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.storage import writing

_LOCK_FILE = ".pipeloom.lock"  # NFS locks only files that are open for writing, so not the folder.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextmanager
def lock_folder(folder: Path, key: str) -> Iterator[bool]:
    """Lock a folder, or refuse the flag `key`. Yield False if its file system has no locks.

    A folder that had to be made is removed again if it stays empty.
    """
    made = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    file = folder / _LOCK_FILE
    while True:
        with ExitStack() as stack:
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                stream = stack.enter_context(file.open("a+b"))
                try:
                    locked = _lock(stream, shared=False) and _lock(stream, shared=True)
                except BlockingIOError:
                    raise InputError(
                        f"{folder} is in use by another run, which holds its lock. Wait for that "
                        f"run to end, or give another --{key}.",
                        key,
                    ) from None
            if not _is_still_at(stream, file):  # The previous run removed it meanwhile.
                continue
            stack.callback(_remove, stream, file, made)
            yield locked
            return


@contextmanager
def share_lock(folder: Path) -> Iterator[None]:
    """Hold a lock that this run has already taken, in another of its processes."""
    with ExitStack() as stack:
        with writing(folder), suppress(FileNotFoundError):  # This node may not see the folder.
            _lock(stack.enter_context((folder / _LOCK_FILE).open("rb")), shared=True)
        yield


def holds_only_a_lock(folder: str) -> bool:
    with suppress(OSError):
        return [entry.name for entry in Path(folder).iterdir()] == [_LOCK_FILE]
    return False


def _lock(stream: BinaryIO, *, shared: bool) -> bool:
    import fcntl  # Windows has none, and the simulator needs no lock.

    try:
        fcntl.flock(stream, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


def _is_still_at(stream: BinaryIO, file: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(stream.fileno()), file.stat())
    return False


def _remove(stream: BinaryIO, file: Path, made: list[Path]) -> None:
    with suppress(OSError):
        _lock(stream, shared=False)  # Raises while a rank is left, whose lock must stay in place.
        if _is_still_at(stream, file):
            file.unlink()
        for folder in made:
            folder.rmdir()
