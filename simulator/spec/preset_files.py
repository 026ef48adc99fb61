"""Settings that are a preset's name, a file or its content, and that may start from a preset."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from pipeloom.simulator.base.documents import read_settings
from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.base.schema import Schema, input_errors, normal_key
from pipeloom.simulator.base.storage import check_format_version

T = TypeVar("T", bound=Schema)


@dataclass(frozen=True)
class PresetFiles(Generic[T]):
    key: str  # The scenario's key. The presets are the YAML files in the folder of its plural.
    schema: type[T]
    names: tuple[str, ...]
    example: str  # The preset that messages suggest as a base.
    format_version: int
    on_base: Callable[[T, dict[str, Any]], T]  # Applies a file's keys to its base.
    _loaded: dict[str, T] = field(default_factory=dict)

    def is_preset(self, name: str) -> bool:
        """Say whether `load(name)` leaves the user's files alone."""
        return _preset_spelling(name) in self.names

    def load(self, source: str | Mapping[str, Any]) -> T:
        """Return a preset, what a file describes, or what a file's content does."""
        if not isinstance(source, str):
            return self._from_document(source, self.key)
        if self.is_preset(source):
            return self._preset(_preset_spelling(source))
        if os.path.exists(os.path.expanduser(source)):  # noqa: PTH110, PTH111 - `Path` may raise.
            return self._from_document(read_settings(source), source)
        raise InputError(
            f"{self.key}: '{source[:200]}' is neither a preset nor a file. "
            f"{suggest(source, self.names)}",
            self.key,
        )

    def to_dict(self, value: T) -> dict[str, Any]:
        """Return a self-contained file's content."""
        header = {"format_version": self.format_version}
        return header | value.model_dump(mode="json", exclude_none=True)

    def _preset(self, name: str) -> T:
        if name not in self._loaded:
            path = Path(__file__).with_name(f"{self.key}s") / f"{name}.yaml"
            self._loaded[name] = self._from_document(read_settings(path), name)
        return self._loaded[name]

    def _from_document(self, document: object, source: str) -> T:
        with input_errors(source):
            if not isinstance(document, Mapping):
                raise InputError(
                    f"a {self.key} file is keys with values, such as 'base: {self.example}'.",
                    self.key,
                )
            header = {"format_version": self.format_version, "base": None}
            keys = {key: value for key, value in document.items() if normal_key(key) not in header}
            header |= {normal_key(key): document[key] for key in document.keys() - keys.keys()}
            check_format_version(header, self.format_version, f"{self.key} file")
            keys = self.schema.normal_keys(keys)
            if header["base"] is None:
                return self.schema.parse(keys)
            base = str(header["base"])
            if not self.is_preset(base):
                raise InputError(
                    f"base: unknown preset '{base[:80]}'. {suggest(base, self.names)}", self.key
                )
            return self.on_base(self._preset(_preset_spelling(base)), keys)


def _preset_spelling(name: str) -> str:
    return normal_key(name).replace("_", "-")
