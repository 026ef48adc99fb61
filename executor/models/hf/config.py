"""From a plan's model to a config and a class of `transformers`. No remote code is ever run."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn

from pipeloom.executor.models.export import config_of
from pipeloom.simulator.base.documents import read_settings
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.models.lookup import config_path, model_origin
from pipeloom.simulator.spec.setup import Setup

Keys = dict[str, Any]  # The content of a config.json.

# By these a config could name code or kernels to download.
_NAMES_CODE = re.compile(r"auto_map|custom_pipelines|fusion_config|.*_implementation(_internal)?")
_DROPOUT = re.compile(r".*(dropout(_prob|_rate)?|pdrop|layerdrop)")


def read_config(setup: Setup) -> Keys:
    """Return the config of the setup's language model, as it would be saved."""
    assert setup.model is not None
    if setup.model_name is None or model_origin(setup.model_name) == "preset":
        return _language_model(config_of(setup.model))
    return config_at(setup.model_name)


def config_at(name: str) -> Keys:
    """Like `read_config`, for a config.json, its folder or a Hugging Face id."""
    keys = dict(read_settings(config_path(name)))
    if keys.get("quantization_config"):
        raise InputError(
            f"model: '{name}' has quantized weights, which cannot be trained. Choose the "
            "unquantized model.",
            "model",
        )
    keys = _without_code(keys)
    stated = str(keys.get("model_type") or "").strip()
    keys["model_type"] = stated or ("gpt2" if "n_embd" in keys else "llama")
    return _language_model(keys)


def dropout_keys(keys: Keys) -> list[str]:
    """Name the config's dropout rates, which are left out as they are in the built-in model."""
    return [key for key, rate in keys.items() if _DROPOUT.fullmatch(key) and rate]


def build_model(keys: Keys, flash_attention: bool, device: str = "meta") -> Any:
    """Return the whole model in fp32 and in training mode."""
    with quietly(), torch.device(device):
        config = _parse(keys)
        for key in dropout_keys(config.to_dict()):
            setattr(config, key, 0.0)
        config.use_cache = False
        # torch's fused attention cannot cap the scores, and some families do not say so.
        fuses = flash_attention and not getattr(config, "attn_logit_softcapping", None)
        auto: Any = transformers.AutoModelForCausalLM
        model: nn.Module = auto.from_config(
            config,
            dtype=torch.float32,
            attn_implementation=None if fuses else "eager",
            trust_remote_code=False,
        )
    return model.to(device).train()  # Some ways to make a tensor ignore the default device.


@contextmanager
def quietly() -> Iterator[None]:
    """Keep the library's advice and progress bars, which every rank would repeat, off stderr."""
    logging: Any = transformers.utils.logging
    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()


def _without_code(keys: Mapping[str, Any]) -> Keys:
    return {
        key: _without_code(value) if isinstance(value, Mapping) else value
        for key, value in keys.items()
        if not _NAMES_CODE.fullmatch(str(key))
    }


def _language_model(keys: Keys) -> Keys:
    """Fill in the class's defaults, and leave out the towers of a multimodal model."""
    with quietly():
        whole = _parse(keys)
        config = whole.get_text_config(decoder=True)
        classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if type(config) not in classes:
            raise InputError(
                f"model: transformers {transformers.__version__} has no causal language model of "
                f"model_type '{config.model_type}'.",
                "model",
            )
        if config is not whole and "tie_word_embeddings" in keys:
            config.tie_word_embeddings = keys["tie_word_embeddings"]
        config.architectures = [classes[type(config)].__name__]
        return _without_code(json.loads(config.to_json_string()))


def _parse(keys: Keys) -> Any:
    model_type = str(keys["model_type"])
    if model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"model: transformers {transformers.__version__} does not implement model_type "
            f"'{model_type}', and Pipeloom never runs code that comes with a model.",
            "model",
        )
    try:
        kind: Any = transformers.CONFIG_MAPPING[model_type]
        return kind.from_dict(kind._decode_special_floats(keys))  # A copy, with its infinities.
    except Exception as error:  # Each config class checks its keys in its own way.
        raise InputError(f"model: transformers refuses its config: {error}", "model") from None
