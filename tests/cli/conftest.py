import json
from typing import NamedTuple

import pytest

from pipeloom.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def pipeloom(capsys):
    """Run a command in this process. A string is split at its spaces; a path is one word."""

    def run(*parts):
        words = [
            word for part in parts for word in (part.split() if isinstance(part, str) else [part])
        ]
        try:
            main(list(map(str, words)))
            status = 0
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run
