"""Notes as comments of a shell script or a Python module."""

from collections.abc import Iterable


def comments(notes: Iterable[str]) -> list[str]:
    """A note may quote a file's name, whose line breaks must not end the comment."""
    return [f"# {line}" for note in notes for line in note.splitlines()]
