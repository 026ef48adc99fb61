"""The models that have a short name, such as `llama3-70b`."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from pipeloom.simulator.spec.models.model import InlineModel, Model


@cache
def _presets() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_name("presets.toml").read_text(encoding="utf-8"))


def preset_names() -> list[str]:
    return list(_presets())


def preset_name(name: str) -> str | None:
    """Return the preset that `name` spells in any letter case or punctuation, if there is one."""
    return next((preset for preset in _presets() if _bare(preset) == _bare(name)), None)


@cache
def preset_model(preset: str) -> Model:
    keys = _presets()[preset]
    return InlineModel.parse(keys).complete(keys["context"])


def _bare(name: str) -> str:
    """Drop the separators, but for one between two digits: `llama-33b` is not `llama3-3b`."""
    return re.sub(r"(?<!\d)-|-(?!\d)", "", re.sub(r"[-_ ]+", "-", name.lower()))
