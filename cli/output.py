"""Terminal output: results go to stdout, progress and logs to stderr."""

import json
import sys
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Table

_PIPED_WIDTH = 120


def print_json(document: object) -> None:
    print(json.dumps(document, allow_nan=False))


def console(stream: Literal["stdout", "stderr"] = "stdout") -> Console:
    """Return a console that prints users' text as it is, never as markup."""
    width = None if getattr(sys, stream).isatty() else _PIPED_WIDTH
    return Console(
        stderr=stream == "stderr", width=width, markup=False, emoji=False, highlight=False
    )


def say(sentence: str, style: str | None = None) -> None:
    """Print a line that the terminal wraps, so that it stays whole in a pipe."""
    console().print(sentence, style=style, soft_wrap=True)


def log(sentence: str) -> None:
    console("stderr").print(sentence, soft_wrap=True)


def table(label: str, *figures: str) -> Table:
    """Return an empty table with a column of labels, then right-aligned figures."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    made.add_column(label)
    for heading in figures:
        made.add_column(heading, justify="right")
    return made
