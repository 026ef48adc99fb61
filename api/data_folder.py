"""The data folder, which holds the only files that a request can name.

Workers and runs start in it, so a relative name means the same to them as it does here.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.models.lookup import is_hub_id
from pipeloom.simulator.spec.models.presets import preset_name
from pipeloom.simulator.spec.scenario import Scenario


@dataclass(frozen=True)
class DataFolder:
    root: Path  # Absolute, without symbolic links.

    @property
    def database(self) -> Path:
        return self.root / "pipeloom.db"

    def run_dir(self, run_id: str) -> Path:
        return self.root / "runs" / run_id

    def locate(self, name: str, key: str) -> Path:
        """Resolve a name, whether or not the file exists. Refuse a path outside the folder."""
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

    def has_file(self, name: str, key: str) -> bool:
        return os.path.isfile(self.locate(name, key))  # noqa: PTH113 - `Path` raises on a long name.

    def locate_file(self, name: str, key: str) -> Path:
        if not self.has_file(name, key):
            raise InputError(
                f"{key}: the data folder has no file '{name[:200]}'. Upload it to /v1/files.", key
            )
        return self.locate(name, key)

    def check_scenario(self, scenario: Scenario) -> None:
        """Refuse a scenario that would have any file outside the folder read."""
        for key in ("model", "device", "framework", "schedule"):
            name = getattr(scenario, key)
            if isinstance(name, str) and os.path.isdir(path := self.locate(name, key)):  # noqa: PTH112
                for entry in path.iterdir():  # A model's config, weights or tokenizer may be links.
                    self.locate(str(Path(name, entry.name)), key)

    def check_model_to_run(self, scenario: Scenario) -> None:
        """A plan holds its model's sizes, but a run also reads the model's files."""
        name = scenario.model
        if not isinstance(name, str) or preset_name(name) or is_hub_id(name):
            return
        path = self.locate(name, "model")
        if path == self.root:  # Uploads would be its files, and a tokenizer's can name any path.
            raise InputError("model: give it a folder of its own inside the data folder.", "model")
        if not os.path.isdir(path):  # noqa: PTH112
            self.locate_file(name, "model")


@contextmanager
def lock_data_folder(path: Path) -> Iterator[DataFolder]:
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
