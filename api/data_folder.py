"""The data folder is all of the disk that a request can name.

Workers and runs start in it, so a relative name means the same to them as it does here.
"""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pipeloom.simulator.errors import InputError
from pipeloom.simulator.files.documents import read_document
from pipeloom.simulator.files.schema import normal_key
from pipeloom.simulator.scenario import Scenario

_MOST_BASES = 8


@dataclass(frozen=True)
class DataFolder:
    root: Path  # Absolute, without symbolic links.

    @property
    def database(self) -> Path:
        return self.root / "pipeloom.db"

    def run_dir(self, run_id: str) -> Path:
        return self.root / "runs" / run_id

    def locate(self, name: str, key: str) -> Path:
        """Return where a name leads, whether or not anything is there. Refuse one that leads out."""
        try:
            path = Path(os.path.realpath(self.root / name))
        except ValueError:
            raise InputError(f"{key}: {name[:200]!r} cannot be a file's name.", key) from None
        if name.startswith("~") or not path.is_relative_to(self.root):
            raise InputError(
                f"{key}: '{name[:200]}' is outside the service's data folder. Copy it there, and "
                "give its path from that folder.",
                key,
            )
        return path

    def check_scenario(self, scenario: Scenario) -> None:
        """Refuse a scenario that would have any file outside the folder read."""
        self.locate(scenario.schedule, "schedule")
        self.check_model(scenario.model)
        self._check_device(scenario.device, "device", _MOST_BASES)

    def check_model(self, model: object) -> None:
        if isinstance(model, str) and os.path.isdir(folder := self.locate(model, "model")):  # noqa: PTH112
            for entry in folder.iterdir():  # Its config, weights and tokenizer may be links.
                self.locate(str(Path(model, entry.name)), "model")

    def _check_device(self, device: object, key: str, bases_left: int) -> None:
        beside = Path()
        if isinstance(device, str):
            file = self.locate(device, key)
            if not os.path.isfile(file):  # noqa: PTH113 - `Path.is_file` raises on a long name.
                return
            beside, device = Path(device).parent, read_document(file)
        if not isinstance(device, Mapping):
            return
        for base in (value for name, value in device.items() if normal_key(name) == "base"):
            if bases_left == 0:
                raise InputError(f"device: more than {_MOST_BASES} bases in a row.", key)
            if isinstance(base, str):
                self._check_device(str(beside / base.strip()), "device.base", bases_left - 1)
            self._check_device(base, "device.base", bases_left - 1)


@contextmanager
def claim(path: Path) -> Iterator[DataFolder]:
    """Create the folder if need be, and keep other servers out of it."""
    try:
        root = path.expanduser().resolve()
        root.mkdir(parents=True, exist_ok=True)
        lock = (root / "pipeloom.lock").open("a")
    except OSError as error:
        raise InputError(f"{path}: cannot be the data folder: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Freed however this process ends.
        except BlockingIOError:
            raise InputError(
                f"another `pipeloom serve` is using {root}. Stop it, or give another --data-dir."
            ) from None
        yield DataFolder(root)
