"""The errors that users see. Anything else that is raised is a bug."""

import signal
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Invalid input, with the cause in its message. Commands exit with status 2.

    `key` is the dotted scenario key that caused it, when there is one.
    """

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class LimitError(InputError):
    """The input is past one of the limits in `limits.py`."""


class UnpricedModelError(InputError):
    """The simulator does not know a config's family of models."""


class PlanError(InputError):
    """A job order or plan cannot run: a job is missing, or ranks would wait for each other."""


class DiskFullError(InputError):
    """A file could not be written for lack of space or quota. The message names the file."""


class RunError(RuntimeError):
    """A run or a verification failed. Commands exit with status 1."""


class StoppedError(RunError):
    """A signal has stopped the run. Commands exit as that signal would have made them."""

    def __init__(self, message: str, signal_number: int = signal.SIGTERM) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def exit_status(error: InputError | RunError) -> int:
    if isinstance(error, StoppedError):
        return 128 + error.signal_number
    return 2 if isinstance(error, InputError) else 1


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest choice, or lists them all when none is near."""
    by_spelling = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(word[:100].lower(), by_spelling, n=1):
        return f"Did you mean '{by_spelling[nearest[0]]}'?"
    return f"Choose from: {', '.join(by_spelling.values())}."
