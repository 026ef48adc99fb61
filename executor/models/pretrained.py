"""The files of a pretrained model, in a folder or on Hugging Face."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from pipeloom.simulator.base.documents import read_document
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.models.lookup import hub_file, model_origin
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.runnable import check_runnable
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.transformers_limits import model_as_run, runs_through_transformers


class PretrainedFiles(NamedTuple):
    name: str
    folder: Path | None  # None on Hugging Face.

    def find(self, *filenames: str) -> Path | None:
        """Return one of these files, or None if the model has none. A failed download raises."""
        if self.folder is not None:
            return next((path for name in filenames if (path := self.folder / name).exists()), None)
        cached = {name: try_to_load_from_cache(self.name, name) for name in filenames}
        for known in cached.values():
            if isinstance(known, str):
                return Path(known)
        # The cache also remembers which files do not exist.
        downloads = (self._download(name) for name, known in cached.items() if known is None)
        return next(filter(None, downloads), None)

    def find_optional(self, filename: str) -> Path | None:
        """Return a file that is not worth failing for while Hugging Face is out of reach."""
        with suppress(InputError):
            return self.find(filename)
        return None

    def settings(self, filename: str) -> Mapping[str, Any]:
        """Return the keys of an optional JSON file."""
        path = self.find_optional(filename)
        document = read_document(path) if path else None
        return document if isinstance(document, Mapping) else {}

    def _download(self, filename: str) -> Path | None:
        try:
            return Path(hf_hub_download(self.name, filename))
        except Exception as error:
            offline = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not offline:
                return None
        return hub_file(self.name, filename)  # Tries once more, and explains a failure.


def source_of(setup: Setup) -> PretrainedFiles | None:
    """Return None for a preset, an inline model or a bare config.json."""
    if setup.model_name is None:
        return None
    origin = model_origin(setup.model_name)
    if origin == "folder":
        return PretrainedFiles(setup.model_name, Path(setup.model_name).expanduser())
    return PretrainedFiles(setup.model_name, None) if origin == "hub" else None


def runnable_model(setup: Setup) -> Model:
    """Return the setup's architecture, if the built-in transformer can run it as it is set up."""
    if setup.model is None:
        raise InputError("this plan has no model. Add `model` to its scenario.", "model")
    model = model_as_run(setup.model, setup.model_name)
    if runs_through_transformers(setup):
        what = "LoRA" if setup.lora_rank else f"'{setup.model_name}'"
        advice = " Merge the adapter with `run --export`, and use that folder." * bool(
            setup.lora_rank
        )
        lacking = ", ".join(
            ["LoRA"] if setup.lora_rank else model.priced_only or model.extended_keys
        )
        raise InputError(
            f"model: the built-in model does not implement {lacking}. {what} runs through "
            f"transformers, which only `pipeloom run` and transformers_model use.{advice}",
            "model",
        )
    model.check_runnable()
    check_runnable(setup)
    for layer in model.layer_specs.distinct:
        if (rotary := layer.attention.rotary) and rotary.dim % 2:
            message = f"model: rotary positions need an even head_dim, not {rotary.dim}."
            raise InputError(message, "model")
    return model
