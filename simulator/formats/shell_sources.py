"""Finds the files that a script reads with `source`."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from pipeloom.simulator.formats.shell_words import MARK

# These set up a shell or a Python environment, and hold no run's settings.
_ENVIRONMENT = re.compile(
    r"(.*/)?(activate|\.?(ba|z)shrc|\.(bash_)?profile|conda\.sh|mamba\.sh|setvars\.sh|setup-env\.sh"
    r"|set_env\.sh)|/etc/.*|.*/init/(ba)?sh"
)


class Sources(NamedTuple):
    folder: Path | None = None  # The script's. Without it, no file is read.
    within: Path | None = None

    def find(self, word: str, beside: Path | None) -> Path | None:
        """Look where the path leads. Its start may be unknown, as in `$(dirname $0)/common.sh`."""
        if self.folder is None:
            return None
        tail = word.rpartition(MARK)[2]
        name = tail.lstrip("/") if tail != word else word
        folders = [beside or self.folder, self.folder, *([] if self.within else [Path()])]
        paths = [folder / name for folder in folders]
        if name.startswith("~"):
            paths = [Path(os.path.expanduser(name))]  # noqa: PTH111 - `Path`'s may raise.
        if name.startswith(("/", "~")):  # A path of the cluster, whose files were copied here.
            paths.append(self.folder / Path(name).name)
        for path in map(os.path.realpath, paths):
            allowed = not self.within or Path(path).is_relative_to(self.within.resolve())
            if allowed and os.path.isfile(path):  # noqa: PTH113 - `Path`'s raises on a long name.
                return Path(path)
        return None


def sets_up_environment(word: str) -> bool:
    return _ENVIRONMENT.fullmatch(word[-200:]) is not None
