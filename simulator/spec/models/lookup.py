"""Finds the architecture behind a preset's name, a path or a Hugging Face id."""

import os
import re
from pathlib import Path
from typing import Literal

from pipeloom.simulator.base.documents import read_settings
from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.base.locks import holds_only_a_lock
from pipeloom.simulator.base.storage import disk_full_error
from pipeloom.simulator.spec.models.hf_config import model_from_config
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.presets import preset_model, preset_name, preset_names

_CONFIG = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_FILE_ENDINGS = (".json", ".yaml", ".yml", ".toml", ".gz")

Origin = Literal["preset", "file", "folder", "hub"]


def model_origin(name: str) -> Origin:
    """Say what `name` stands for. A preset comes first, then a path, then a Hugging Face id."""
    if preset_name(name):
        return "preset"
    path = os.path.expanduser(name)  # noqa: PTH111 - Unlike `Path`, `os.path` never raises.
    # `--model owner/name --export owner/name` makes that folder before the model is read.
    if os.path.exists(path) and not (is_hub_id(name) and holds_only_a_lock(path)):  # noqa: PTH110
        return "folder" if os.path.isdir(path) else "file"  # noqa: PTH112
    if is_hub_id(name):
        return "hub"
    if os.sep in name or name.lower().endswith(_FILE_ENDINGS):
        raise InputError(f"model: there is no file or folder '{name[:200]}'.", "model")
    raise InputError(
        f"model: unknown name '{name[:80]}'. {suggest(name, preset_names())} "
        "A Hugging Face id has the form owner/name.",
        "model",
    )


def is_hub_id(name: str) -> bool:
    """Say whether `name` has the form of a Hugging Face id. Looks at no file."""
    return bool(_HUB_ID.fullmatch(name)) and not name.lower().endswith(_FILE_ENDINGS)


def find_model(name: str) -> Model:
    """Return the architecture of a preset, a config.json, its folder, or a Hugging Face id."""
    if preset := preset_name(name):
        return preset_model(preset)
    if model_origin(name) == "hub":
        return hub_model(name)
    path = config_path(name)
    return model_from_config(read_settings(path), str(path))


def config_path(name: str) -> Path | str:
    """Return the config of a model that is no preset. A Hugging Face id's is fetched."""
    origin = model_origin(name)
    if origin == "hub":
        return hub_file(name, _CONFIG)
    return Path(name) / _CONFIG if origin == "folder" else name


def hub_model(hub_id: str) -> Model:
    """Return the architecture of a Hugging Face id, even if a local folder has the same name."""
    return model_from_config(read_settings(hub_file(hub_id, _CONFIG)), hub_id)


def hub_file(hub_id: str, filename: str) -> Path:
    """Return one file of a Hugging Face model, from the local cache if it is there."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(hub_id, filename)
        return Path(cached if isinstance(cached, str) else hf_hub_download(hub_id, filename))
    except errors.GatedRepoError:
        problem = "is gated. Accept its licence on huggingface.co and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder here nor a model on Hugging Face. Check its spelling"
    except errors.LocalEntryNotFoundError:
        problem = (
            "is not a folder here, and could not be fetched from Hugging Face. "
            "Check its spelling and the network"
        )
    except errors.EntryNotFoundError:
        problem = f"has no {filename} on Hugging Face. Choose a transformers model"
    # The client's transport, and so its errors, change between its releases.
    except Exception as error:
        if full := disk_full_error(error, f"{hub_id}'s {filename} in the Hugging Face cache"):
            raise full from None
        problem = f"could not be fetched from Hugging Face ({type(error).__name__}). Try again"
    raise InputError(
        f"model: '{hub_id}' {problem}, or give a preset or a local {_CONFIG}.", "model"
    )
