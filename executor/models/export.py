"""Writes whole weights as a Hugging Face folder, which `transformers` and Pipeloom both load."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from pipeloom.executor.models.names import is_gpt2, stored_parameters
from pipeloom.executor.models.pretrained import runnable_model, source_of
from pipeloom.executor.models.tokenizer import TOKENIZER_FILE
from pipeloom.executor.models.weights import INDEX_FILE, WEIGHTS_FILE
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.storage import format_json, write_json, writing
from pipeloom.simulator.base.text import StrPath
from pipeloom.simulator.spec.models.hf_config import model_from_config
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.setup import Setup

Config = dict[str, Any]

FILE_BYTES = 5 * 10**9  # One file's tensors are in memory at a time.
_COPIED = (
    TOKENIZER_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
_DRAFT = ".export-"
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def check_exportable(setup: Setup) -> None:
    """Refuse an inline architecture that no `transformers` class has."""
    _config(runnable_model(setup))


def export_model(setup: Setup, weights: Callable[[str], Tensor], folder: StrPath) -> None:
    """Write the model, with its tokenizer. `weights` returns a whole parameter, given its name."""
    model = runnable_model(setup)
    source = source_of(setup)
    original = source.settings("config.json") if source else {}
    config = _config(model) | {key: original.get(key) for key in _TOKEN_KEYS}
    target = Path(folder).expanduser()
    with writing(target):
        target.mkdir(parents=True, exist_ok=True)
        for stale in target.glob(f"{_DRAFT}*"):  # A killed run leaves one.
            shutil.rmtree(stale, ignore_errors=True)
        # A failure while writing leaves an earlier export whole.
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=target) as temporary:
            draft = Path(temporary)
            for name in _COPIED:
                if source and (path := source.find_optional(name)):
                    with writing(target / name):
                        shutil.copyfile(path, draft / name)
            dtype = _write_weights(_stored_tensors(model, weights), draft)
            with writing(target / "config.json"):
                (draft / "config.json").write_text(format_json(config | {"dtype": dtype}))
            _replace_files(draft, target)


def _stored_tensors(model: Model, weights: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, stored in stored_parameters(model).items():
        parts = weights(name).detach().split([shape[0] for shape in stored.shapes.values()])
        for key, part in zip(stored.shapes, parts):
            # A copy, since safetensors refuses tensors that share their memory.
            yield key, (part.t() if stored.transposed else part).contiguous().to("cpu", copy=True)


def _write_weights(tensors: Iterator[tuple[str, Tensor]], folder: Path) -> str:
    """Return the name of the weights' dtype."""
    filenames: dict[str, str] = {}
    total_bytes = 0
    for number, batch in enumerate(_by_file(tensors), 1):
        filename = f"model-{number:05}.safetensors"
        try:
            save_file(batch, folder / filename, metadata={"format": "pt"})
        except SafetensorError as error:
            raise InputError(f"{folder.parent / filename}: cannot be written: {error}.") from None
        filenames |= dict.fromkeys(batch, filename)
        total_bytes += sum(tensor.nbytes for tensor in batch.values())
        dtype = next(iter(batch.values())).dtype
        batch.clear()
    if number == 1:
        (folder / filename).rename(folder / WEIGHTS_FILE)
    else:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": filenames}
        write_json(folder / INDEX_FILE, index)
    return str(dtype).removeprefix("torch.")


def _by_file(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    batch: dict[str, Tensor] = {}
    size = 0
    for key, tensor in tensors:
        if batch and size + tensor.nbytes > FILE_BYTES:
            yield batch
            batch, size = {}, 0
        batch[key] = tensor
        size += tensor.nbytes
    yield batch


def _replace_files(draft: Path, target: Path) -> None:
    """An earlier model's weights or tokenizer must not be taken for this one's."""
    drafted = sorted(draft.iterdir(), key=lambda path: path.name == "config.json")  # It goes last.
    for path in drafted:  # A network file system may report a full disk only now.
        with writing(target / path.name), path.open("r+b") as file:
            os.fsync(file.fileno())
    for pattern in ("config.json", WEIGHTS_FILE, INDEX_FILE, "model-*.safetensors", *_COPIED):
        for stale in target.glob(pattern):
            stale.unlink()
    for path in drafted:
        path.replace(target / path.name)


def _config(model: Model) -> Config:
    """Return the first family's config that reads back as the same architecture."""
    unread = ("rope_theta", "rope_scaling") if is_gpt2(model) else ()
    nearest: list[str] | None = None
    for config in [_gpt2_config(model)] if is_gpt2(model) else _llama_configs(model):
        differing = [
            key for key in model_from_config(config).differences(model) if key not in unread
        ]
        if not differing:
            return config
        nearest = min(nearest or differing, differing, key=len)
    raise InputError(
        "this model cannot be exported: no transformers architecture has its "
        f"{', '.join(nearest or ())} together with its other settings.",
        "model",
    )


def _gpt2_config(model: Model) -> Config:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": model.layers,
        "n_embd": model.hidden,
        "n_head": model.heads,
        "n_inner": model.ffn_hidden,
        "n_positions": model.context,
        "vocab_size": model.vocab,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": model.norm_eps,
        "tie_word_embeddings": model.tied_embeddings,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), model.dropout),
    }


def _llama_configs(model: Model) -> Iterator[Config]:
    scaling = model.rope_scaling and {
        "rope_type": "llama3",
        "original_max_position_embeddings": model.rope_scaling.original_context,
        **model.rope_scaling.model_dump(exclude={"original_context"}),
    }
    shared = {
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "intermediate_size": model.ffn_hidden,
        "max_position_embeddings": model.context,
        "vocab_size": model.vocab,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_eps,
        "rope_theta": model.rope_theta,
        "rope_scaling": scaling,
        "tie_word_embeddings": model.tied_embeddings,
    }
    families: dict[str, Config] = {
        "Llama": {"attention_bias": model.qkv_bias, "mlp_bias": model.mlp_bias},
        "Mistral": {"sliding_window": model.sliding_window},
        "Qwen2": {},
        "Qwen3": {"attention_bias": model.qkv_bias},
    }
    for family, own in families.items():
        yield (
            {"model_type": family.lower(), "architectures": [f"{family}ForCausalLM"]} | shared | own
        )
