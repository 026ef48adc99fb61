"""Files that Pipeloom writes: replaced whole or not at all, and versioned if they are read back."""

import json
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pipeloom.simulator.errors import InputError
from pipeloom.simulator.files.documents import format_of, format_yaml
from pipeloom.simulator.files.text import StrPath


def write_atomically(path: StrPath, content: str | bytes) -> None:
    """Write a file so that a failure or a kill leaves the earlier one whole."""
    data = content.encode() if isinstance(content, str) else content
    target = Path(path).expanduser()
    draft = None
    try:
        if target.is_char_device() or target.is_fifo():  # /dev/stdout must not be replaced.
            target.write_bytes(data)
            return
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.parent / f".{target.name}.{secrets.token_hex(4)}"
        with draft.open("xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}.") from None
    finally:
        if draft is not None:
            with suppress(OSError):
                draft.unlink()


def write_json(path: StrPath, document: object) -> None:
    write_atomically(path, json.dumps(document, indent=1, allow_nan=False) + "\n")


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
