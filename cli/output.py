"""Terminal output: results go to stdout, progress and logs to stderr."""

import json
import sys
from collections.abc import Sequence
from typing import Any, Literal

from rich import box
from rich.console import Console
from rich.table import Table

_PIPED_WIDTH = 120

input_notes: list[str] = []  # On the running command's input file. Its JSON lists them too.


def add_input_notes(notes: Sequence[str]) -> None:
    for note in notes:
        if note not in input_notes:
            input_notes.append(note)
            log(note)


def with_input_notes(document: dict[str, Any]) -> dict[str, Any]:
    notes = list(dict.fromkeys([*input_notes, *document.get("notes", ())]))
    return document | {"notes": notes} if input_notes else document


def print_json(document: object) -> None:
    noted = with_input_notes(document) if isinstance(document, dict) else document
    print(json.dumps(noted, allow_nan=False))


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
