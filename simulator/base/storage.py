"""Atomic writes, and the format version of files that are read back."""

import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pipeloom.simulator.base.documents import format_of, format_yaml
from pipeloom.simulator.base.errors import DiskFullError, InputError
from pipeloom.simulator.base.text import StrPath

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def disk_full_error(error: BaseException, path: StrPath | None = None) -> DiskFullError | None:
    """Return the error to show if a full disk is behind `error`, however it was wrapped."""
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        name = path or error.filename or "a file"
        return DiskFullError(f"{name}: cannot be written: {error.strerror}.")
    return disk_full_error(error.__context__, path) if error.__context__ else None


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Turn a failure to write into an `InputError` that names `path`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if full := disk_full_error(error, path):
            raise full from None
        if isinstance(error, OSError):
            raise InputError(f"{path}: cannot be written: {error.strerror}.") from None
        raise


def write_atomically(path: StrPath, content: str | bytes) -> None:
    """Write a file so that a failure or a kill leaves the earlier one whole."""
    with replacing({path: content}):
        pass


@contextmanager
def replacing(contents: Mapping[StrPath, str | bytes]) -> Iterator[None]:
    """Write files under hidden names, run the block, and only then rename them into place."""
    with ExitStack() as stack:
        temporaries = []
        for path, content in contents.items():
            data = content.encode() if isinstance(content, str) else content
            with writing(path):
                target = Path(path).expanduser()
                if target.is_char_device() or target.is_fifo():  # /dev/stdout must not be replaced.
                    target.write_bytes(data)
                    continue
                target = target.resolve()
                temporary = target.parent / f".{target.name[:50]}.{secrets.token_hex(4)}"
                stack.callback(_remove, temporary)
                _write_temporary(temporary, target, data)
            temporaries.append((path, temporary, target))
        yield
        for path, temporary, target in temporaries:
            with writing(path):
                temporary.replace(target)


def _write_temporary(temporary: Path, target: Path, data: bytes) -> None:
    temporary.parent.mkdir(parents=True, exist_ok=True)
    with temporary.open("xb") as stream:
        with suppress(OSError):  # A private file stays private.
            shutil.copymode(target, temporary)
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


def _remove(temporary: Path) -> None:
    with suppress(OSError):
        temporary.unlink()


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def format_json(document: object) -> str:
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def write_json(path: StrPath, document: object) -> None:
    write_atomically(path, format_json(document))


def write_document(path: StrPath, document: object) -> None:
    """Write a file that people may edit: JSON if its name ends so, and otherwise YAML."""
    check_writable_format(path)
    if format_of(path) == "json":
        write_json(path, document)
    else:
        write_atomically(path, format_yaml(document))


def check_writable_format(path: StrPath) -> None:
    if format_of(path) == "toml":
        raise InputError(f"{path}: Pipeloom writes YAML or JSON, not TOML. Change the ending.")


def check_format_version(document: object, newest: int, what: str) -> int:
    """Return a stored document's version. `what` names its kind, such as "plan"."""
    version = document.get("format_version") if isinstance(document, Mapping) else None
    if type(version) is not int or version < 1:
        raise InputError(f"not a Pipeloom {what}: 'format_version' should be a whole number.")
    if version > newest:
        raise InputError(
            f"this {what} has format version {version}, and this Pipeloom reads up to {newest}. "
            "Upgrade Pipeloom to open it."
        )
    return version
