"""The model families of Hugging Face: what their configs call each setting, and its default."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pipeloom.simulator.base.errors import InputError, UnpricedModelError, suggest

Config = Mapping[str, Any]

REQUIRED = ("layers", "hidden", "heads", "vocab")
_ABSENT = object()
_RECURRENT = "state-space, linear-attention or convolution layers"


class Family(NamedTuple):
    """A table of `hf_families.toml`, which describes these fields."""

    name: str
    defaults: dict[str, Any]
    sources: dict[str, list[str]]  # For each setting that is read, the config's names for it.

    def read(self, config: Config) -> dict[str, Any]:
        """Return the settings. As in `transformers`, a null unsets one that has a default."""
        settings = dict(self.defaults)
        for key, names in self.sources.items():
            given = [value for name in names if (value := _get(config, name)) is not _ABSENT]
            if given:
                settings[key] = next((value for value in given if value is not None), None)
        for key in REQUIRED:
            if settings.get(key) is None:
                raise InputError(
                    f"'{self.sources[key][0]}' is missing. Is this a language model's config?",
                    "model",
                )
        return {key: value for key, value in settings.items() if value is not None}


@cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def family_names() -> list[str]:
    return list(_tables()["families"])


def text_family_name(model_type: str) -> str | None:
    """Return the family of a multimodal model's language model, unless its config names another."""
    found = (name for name, types in _tables()["multimodal"].items() if model_type in types)
    return next(found, None)


def find_family(name: str) -> Family:
    tables = _tables()
    if name in tables["recurrent"]:
        raise recurrent_error(name)
    if name not in tables["families"]:
        raise UnpricedModelError(
            f"model_type '{name[:80]}' is not supported. {suggest(name, family_names())} "
            "To price a transformer of another type, give its sizes inline: "
            "{layers, hidden, heads, vocab}.",
            "model",
        )
    defaults = dict(tables["families"][name])
    if like := defaults.pop("like", None):
        defaults = tables["families"][like] | defaults
    own, fixed = defaults.pop("reads", {}), defaults.pop("fixed", ())
    known = {key: names for key, names in tables["optional"].items() if key in defaults}
    common = tables["common"] | known
    sources = common | {key: [source, *common.get(key, ())] for key, source in own.items()}
    return Family(name, defaults, {key: sources[key] for key in sources if key not in fixed})


def recurrent_error(name: str) -> InputError:
    return UnpricedModelError(
        f"model_type '{name}' has {_RECURRENT}, which cannot be priced.", "model"
    )


def _get(config: Config, path: str) -> object:
    """Look up a name such as `attn_config.kv_n_heads`."""
    value: object = config
    for name in path.split("."):
        value = value.get(name, _ABSENT) if isinstance(value, Mapping) else _ABSENT
    return value
