"""The entry for torchrun: `torchrun ... -m pipeloom.executor run plan.json`."""

import os
import runpy
from contextlib import redirect_stdout
from pathlib import Path

from pipeloom.executor.launch import torchrun_rank


def _run_command_line() -> None:
    # Run by name, since the executor does not import the command line.
    runpy.run_module("pipeloom.cli", run_name="__main__")


if __name__ == "__main__":
    if torchrun_rank():  # Rank 0 alone answers, even when all of them refuse their input.
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
            _run_command_line()
    else:
        _run_command_line()
