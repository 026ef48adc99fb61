"""Finds the architecture behind a preset's name, a path or a Hugging Face id."""

from pipeloom.simulator.errors import InputError
from pipeloom.simulator.models.spec import InlineModel, Model


def find_model(name: str) -> Model:
    if name == "tiny":
        return InlineModel(layers=4, hidden=128, heads=4, vocab=256).complete(256)
    raise InputError(f"model: unknown name '{name}'.", "model")
