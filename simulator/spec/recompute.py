"""Which parts and which layers are recomputed: how that is typed, and what a model allows."""

import re
from typing import Literal, get_args

from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.base.schema import normal_key
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.models.experts import ExpertMlp
from pipeloom.simulator.spec.models.model import Model

Recompute = Literal["none", "selective", "full"]
RecomputedPart = Literal["attention", "mlp", "experts", "norms"]
LayerCounts = int | tuple[int, ...]

_PARTS: tuple[RecomputedPart, ...] = get_args(RecomputedPart)
# Other numbers of the same words, and Megatron's names.
_SPELLINGS = {
    "attn": "attention",
    "core_attn": "attention",
    "mlps": "mlp",
    "expert": "experts",
    "moe": "experts",
    "norm": "norms",
    "layernorm": "norms",
}


def _items(text: str) -> list[str]:
    return re.findall(r"""[^\s,/+\[\]"']+""", text)


def read_recompute(value: object) -> object:
    """Return a word as it is, and parts in their one order, given as a list or as "mlp,norms"."""
    typed = _items(value) if isinstance(value, str) else value
    if not isinstance(typed, list | tuple) or not all(isinstance(word, str) for word in typed):
        return value
    words = [_SPELLINGS.get(word, word) for word in map(normal_key, typed)]
    whole = get_args(Recompute)
    if len(words) == 1 and words[0] in whole:
        return words[0]
    for word in words:
        if word in whole:
            raise InputError(f"{word} stands alone. The parts of a list are {', '.join(_PARTS)}.")
        if word not in _PARTS:
            raise InputError(f"unknown value '{word[:80]}'. {suggest(word, whole + _PARTS)}")
    if not words:
        return value if isinstance(value, str) and "[" not in value else "none"
    return tuple(part for part in _PARTS if part in words)


def read_layer_counts(value: object) -> object:
    """Read "2,1,0" as a list."""
    is_list = isinstance(value, str) and re.search(r"[\s,/\[]", value.strip())
    return re.split(r"[\s,/]+", str(value).strip("[] ")) if is_list else value


def check_recompute(
    recompute: Recompute | tuple[RecomputedPart, ...], counts: LayerCounts | None, model: Model
) -> None:
    if counts is not None and recompute != "full":
        raise InputError(
            "recompute_layers applies only with recompute: full. Set that, or remove it.",
            "recompute_layers",
        )
    most = max(counts) if isinstance(counts, tuple) else counts or 0
    if most > model.layers:
        raise InputError(
            f"recompute_layers {most} is more than the model's {model.layers} layers.",
            "recompute_layers",
        )
    routed = {isinstance(layer.mlp, ExpertMlp) for layer in model.layer_specs.distinct}
    for part, other, has_it in (
        ("experts", "mlp", True in routed),
        ("mlp", "experts", False in routed),
    ):
        if isinstance(recompute, tuple) and part in recompute and not has_it:
            lacks = "experts" if part == "experts" else "dense MLP"
            raise InputError(
                f"recompute lists {part}, but this model has no {lacks}. Use {other}.", "recompute"
            )


def recomputed_layers(counts: LayerCounts | None, stage: Stage) -> int:
    """Return to how many of the stage's layers `recompute` applies. They are its first ones."""
    if counts is None:
        return len(stage.layers)
    return min(len(stage.layers), counts[stage.number] if isinstance(counts, tuple) else counts)
