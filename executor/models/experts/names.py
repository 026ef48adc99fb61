"""Where Hugging Face stores an expert layer's weights.

The hub's checkpoints, and `save_pretrained`, have tensors for each expert. In memory `transformers`
stacks them, and it saves them so if asked.
"""

import re
from typing import Any, Literal, NamedTuple

from torch import Tensor

from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.modules import Module

Family = Literal["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v2", "deepseek_v3"]

STORED_CHOICE_BIAS = "mlp.gate.e_score_correction_bias"
_MIXTRAL = {
    ".mlp.": ".block_sparse_moe.",
    ".gate_proj.": ".w1.",
    ".down_proj.": ".w2.",
    ".up_proj.": ".w3.",
}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def family_of(model: Model) -> Family:
    """Return the only family that could have this model's attention and router."""
    if model.kv_latent:
        return "deepseek_v3" if model.router_scores == "sigmoid" else "deepseek_v2"
    if model.qk_norm:
        return "qwen3_moe"
    return "qwen2_moe" if model.shared_expert_gate else "mixtral"


def has_choice_bias(module: Module, model: Model) -> bool:
    return module.name == "router" and model.router_scores == "sigmoid"


def expert_layer_names(model: Model) -> dict[str, tuple[str, ...]]:
    """Return the stored modules that make up each of an expert layer's, in their rows' order."""
    family = family_of(model)
    experts = [f"mlp.experts.{number}" for number in range(model.experts or 0)]
    ups = ("gate_proj", "up_proj") if model.gated_mlp else ("up_proj",)
    shared = "mlp.shared_expert" if family == "qwen2_moe" else "mlp.shared_experts"
    names = {
        "router": ["mlp.gate"],
        "expert_up_proj": [f"{expert}.{part}" for expert in experts for part in ups],
        "expert_down_proj": [f"{expert}.down_proj" for expert in experts],
        "up_proj": [f"{shared}.{part}" for part in ups],
        "down_proj": [f"{shared}.down_proj"],
        "shared_gate": ["mlp.shared_expert_gate"],
    }
    renames = _MIXTRAL if family == "mixtral" else {}
    return {
        ours: tuple(_renamed(f".{name}.", renames).strip(".") for name in theirs)
        for ours, theirs in names.items()
    }


def in_common_spelling(key: str) -> str:
    """Return a tensor's name as all families but Mixtral's hub checkpoints have it."""
    return _renamed(key, {theirs: usual for usual, theirs in _MIXTRAL.items()})


class StackedPlace(NamedTuple):
    """Where one expert's matrix lies in a tensor of [experts, rows, columns]."""

    key: str
    expert: int
    section: int
    sections: int


def stacked_place(key: str) -> StackedPlace | None:
    if not (found := _ONE_EXPERT.fullmatch(in_common_spelling(key))):
        return None
    experts, number, part = found.groups()
    if part == "down":
        return StackedPlace(f"{experts}.down_proj", int(number), 0, 1)
    return StackedPlace(f"{experts}.gate_up_proj", int(number), int(part == "up"), 2)


class StackedSlice:
    """One expert's matrix, read as a safetensors slice is."""

    def __init__(self, stacked: Any, place: StackedPlace) -> None:
        self._stacked, self._place = stacked, place
        self.get_dtype = stacked.get_dtype

    def get_shape(self) -> list[int]:
        """That of the whole tensor, if it cannot hold this matrix."""
        shape: list[int] = self._stacked.get_shape()
        place = self._place
        if len(shape) != 3 or shape[0] <= place.expert or shape[1] % place.sections:
            return shape
        return [shape[1] // place.sections, shape[2]]

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Tensor:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        length, expert = self.get_shape()[0], self._place.expert
        start, stop = (self._place.section * length + at for at in rows.indices(length)[:2])
        part: Tensor = self._stacked[expert : expert + 1, start:stop, columns]
        return part[0]


def _renamed(key: str, renames: dict[str, str]) -> str:
    for old, new in renames.items():
        key = key.replace(old, new)
    return key
