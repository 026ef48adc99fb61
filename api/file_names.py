"""The names that an uploaded file may have."""

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.device import is_device_preset
from pipeloom.simulator.spec.framework import framework_names
from pipeloom.simulator.spec.models.presets import preset_name

MAX_NAME_BYTES = 200
_OWN_NAMES = ("runs", "pipeloom.lock")
_DATABASE = "pipeloom.db"  # SQLite adds endings to it.
_MODULE_ENDINGS = (".py", ".pyc", ".pyd", ".pth", ".so")


def check_file_name(name: str) -> None:
    if fault := _fault(name):
        raise InputError(f"name: {name[:MAX_NAME_BYTES]!r} {fault}.", "name")


def _fault(name: str) -> str | None:
    folded = name.casefold()  # Some file systems ignore the case.
    if not name.isprintable() or not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        return f"should be printable text of 1 to {MAX_NAME_BYTES} bytes"
    if "/" in name or "\\" in name:
        return "is a path. Give the file's name alone, such as corpus.jsonl"
    if name.startswith((".", "~", "-")) or name != name.strip():
        return "may not start with '.', '~' or '-', nor start or end with a space"
    if folded in _OWN_NAMES or folded.startswith(_DATABASE):
        return "is one of the service's own names. Choose another"
    if folded.endswith(_MODULE_ENDINGS):
        return "is named as code for Python, and the service runs none"
    if preset_name(name) or is_device_preset(name) or folded in framework_names():
        return "is a preset, which a scenario would read instead. Add an ending, such as .json"
    return None
