"""torchtitan's models, which it names by family and flavor. The sizes are those of its 0.4.0."""

from functools import cache
from typing import Any

from pipeloom.simulator.spec.models.model import InlineModel, Model
from pipeloom.simulator.spec.models.presets import preset_model

Flavor = tuple[str, str]

_SMALL_DEEPSEEK = {
    "shared_experts": 2,
    "dense_layers": 1,
    "heads": 16,
    "kv_heads": 16,
    **dict.fromkeys(("q_latent", "router_scale", "router_groups", "router_groups_per_token")),
    "mtp_layers": None,
}
_DEBUG = {"hidden": 256, "heads": 16, "vocab": 2048}
# A preset, and the keys in which the flavor differs from it.
FLAVORS: dict[Flavor, tuple[str, dict[str, Any]]] = {
    ("llama3", "debugmodel"): (
        "llama3.1-8b",
        _DEBUG | {"layers": 6, "kv_heads": 16, "head_dim": 16, "ffn_hidden": 768},
    ),
    **{("llama3", size): (f"llama3-{size.lower()}", {}) for size in ("1B", "3B")},
    **{("llama3", size): (f"llama3.1-{size.lower()}", {}) for size in ("8B", "70B", "405B")},
    ("qwen3", "debugmodel"): ("qwen3-0.6b", _DEBUG | {"layers": 8, "context": 4096}),
    **{
        ("qwen3", size): (f"qwen3-{size.lower()}", {})
        for size in ("0.6B", "1.7B", "4B", "8B", "14B", "32B", "30B-A3B", "235B-A22B")
    },
    ("deepseek_v3", "debugmodel"): (
        "deepseek-v3",
        _SMALL_DEEPSEEK
        | _DEBUG
        | {"layers": 6, "ffn_hidden": 1024, "expert_ffn_hidden": 256}
        | {"experts": 8, "experts_per_token": 3},
    ),
    ("deepseek_v3", "16B"): (
        "deepseek-v3",
        _SMALL_DEEPSEEK
        | {"layers": 27, "hidden": 2048, "vocab": 102400, "ffn_hidden": 10944}
        | {"experts": 64, "experts_per_token": 6, "expert_ffn_hidden": 1408},
    ),
    ("deepseek_v3", "236B"): ("deepseek-v2", {}),
    ("deepseek_v3", "671B"): ("deepseek-v3", {"mtp_layers": None}),
}
# Its first release alone had these.
RETIRED_FLAVORS = {("llama2", size): f"llama2-{size.lower()}" for size in ("7B", "13B", "70B")}
LONGEST_SEQUENCE = {"llama3": 131072, "qwen3": 40960, "deepseek_v3": 16384}

_FREE_IN_LLAMA = {"layers", "hidden", "heads", "kv_heads", "head_dim", "ffn_hidden", "vocab"}
_FREE_IN_LLAMA |= {"context", "norm_eps", "rope_theta", "rope_scaling", "tied_embeddings"}


@cache
def flavor_model(flavor: Flavor) -> Model:
    preset, changes = FLAVORS[flavor]
    keys = preset_model(preset).model_dump() | changes
    return InlineModel.parse(keys).complete(keys["context"])


@cache
def flavor_of(model: Model) -> Flavor | None:
    named = (flavor for flavor in FLAVORS if flavor[1] != "debugmodel")
    return next((it for it in named if {*flavor_model(it).differences(model)} <= {"context"}), None)


def beyond_llama(model: Model) -> list[str]:
    """Name what keeps torchtitan's Llama layers from making this model."""
    keys = [
        key for key in preset_model("llama3-8b").differences(model) if key not in _FREE_IN_LLAMA
    ]
    return keys + ["head_dim"] * (model.head_dim * model.heads != model.hidden)
