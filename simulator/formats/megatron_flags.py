"""A run's Megatron flags, wherever they were written, and what reading them has found."""

import re
from collections.abc import Iterable

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.formats.shell_words import unknown_in, without_marks

VOCAB_MULTIPLE = 128  # Megatron pads each tensor-parallel peer's vocabulary to a multiple of this.


class UndecidedError(InputError):
    """A flag that matters depends on something that its file does not settle."""


class Flags:
    """Remembers which flags were read, so that the rest can be accounted for."""

    def __init__(self, words: Iterable[str], lenient: bool = False) -> None:
        """If `lenient`, an undecided flag counts as absent, with a note."""
        self.gpus: int | None = None
        self.gpus_per_node: int | None = None
        self.notes: list[str] = []
        self.unpriced: list[str] = []  # Each is a feature, with its flags in brackets.
        self.asked: set[str] = set()
        self.values: dict[str, list[str]] = {}
        self._lenient = lenient
        self._conditional: dict[str, str] = {}  # The variable that each depends on.
        self._repeated: set[str] = set()
        values: list[str] = []
        for word in words:
            if not word.startswith("--"):
                values.append(word)
                continue
            typed, _, value = word.partition("=")
            name = without_marks(typed).replace("_", "-")[:80]
            if name in self.values:
                self._repeated.add(name)
            self._conditional.pop(name, None)
            if variable := unknown_in(typed):
                self._conditional[name] = variable
            values = self.values[name] = [value.strip("'\"")] if value else []

    def unread(self) -> list[str]:
        return [name for name in self.values if name not in self.asked]

    def peek(self, name: str) -> str:
        """Return a flag's value as far as it is known, without counting the flag as read."""
        return "".join(self.values.get(name, [])[:1])

    def has(self, *names: str) -> bool:
        """Read flags that take no value, and say whether any is given."""
        found = {name: self._read(name) for name in names}
        for name, values in found.items():
            if values and values[0].lower() in ("false", "0"):
                raise InputError(f"{name} takes no value. To turn it off, leave it out.")
        return any(values is not None for values in found.values())

    def text(self, name: str) -> str | None:
        values = self._read(name)
        if values is None:
            return None
        if not values:
            raise InputError(f"{name} needs a value.")
        if variable := unknown_in(values[0]):
            self._undecided(name, variable)
            return None
        if name in self._repeated:
            self._repeated.remove(name)
            self.notes.append(f"{name} is given more than once; the last, {values[0]}, counts.")
        return values[0]

    def texts(self, name: str) -> list[str]:
        """Read a flag that takes several values."""
        if self.text(name) is None:
            return []
        return [word for word in self.values[name] if not unknown_in(word)]

    def choice(self, name: str, *choices: str) -> str | None:
        value = self.text(name)
        if value is not None and value not in choices:
            self.cannot_price(f"other values than {', '.join(choices)}", f"{name} {value[:40]}")
            return None
        return value

    def count(self, name: str, least: int = 1) -> int | None:
        value = self.text(name)
        if value is not None and not (re.fullmatch("[0-9]{1,9}", value) and int(value) >= least):
            raise InputError(f"{name} should be a whole number from {least}, not '{value[:40]}'.")
        return None if value is None else int(value)

    def amount(self, name: str, default: float) -> float:
        value = self.text(name)
        try:
            return default if value is None else float(value)
        except ValueError:
            raise InputError(f"{name} should be a number, not '{str(value)[:40]}'.") from None

    def cannot_price(self, feature: str, flags: str) -> None:
        self.unpriced.append(f"{feature} ({flags})")

    def _read(self, name: str) -> list[str] | None:
        self.asked.add(name)
        if name in self._conditional:
            self._undecided(name, self._conditional[name])
            return None
        return self.values.get(name)

    def _undecided(self, name: str, variable: str) -> None:
        cause = (
            f"{name} depends on {variable}, which the file does not set, or sets only in a branch"
        )
        if not self._lenient:
            raise UndecidedError(
                f"{cause}. Set it at the top, paste the command as `bash -x` prints it, or add "
                "--approximate."
            )
        self.notes.append(f"{cause}. It is priced as if absent.")
