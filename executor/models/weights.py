"""Loads Hugging Face safetensors. A rank reads only its own layers, and its share of each."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from pipeloom.executor.models.experts.names import StackedSlice, in_common_spelling, stacked_place
from pipeloom.executor.models.names import STORED_HEAD, stored_parameters
from pipeloom.executor.models.pretrained import PretrainedFiles, runnable_model, source_of
from pipeloom.executor.parallel.tensor.sharding import Block, sharding_of
from pipeloom.simulator.base.documents import read_document
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.setup import Setup

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx")
_FLOATS = ("F64", "F32", "F16", "BF16")


class WeightFiles:
    """A pretrained model's tensors, in one file or in several with an index."""

    def __init__(self, source: PretrainedFiles, path: Path) -> None:
        self._source = source
        self._opened: dict[str, Any] = {}
        if path.name == INDEX_FILE:
            self.filenames = _read_index(path)
        else:
            self.filenames = dict.fromkeys(self._open(WEIGHTS_FILE).keys(), WEIGHTS_FILE)

    def slice(self, key: str) -> Any:
        """Return a stored tensor, which is read only where it is indexed."""
        filename = self.filenames[key]
        try:
            return self._open(filename).get_slice(key)
        except SafetensorError:
            raise self.error(f"lists '{key}' in {filename}, which lacks it") from None

    def _open(self, filename: str) -> Any:
        if filename not in self._opened:
            path = self._source.find(filename)
            if path is None:
                raise self.error(f"lacks {filename}, which {INDEX_FILE} lists")
            try:
                self._opened[filename] = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise self.error(f"has a {filename} that cannot be read ({error})") from None
        return self._opened[filename]

    def error(self, problem: str) -> InputError:
        return InputError(f"model: '{self._source.name}' {problem}.", "model")


class Weights:
    """The built-in model's parameters in those files."""

    def __init__(self, files: WeightFiles, model: Model) -> None:
        self._files = files
        self._tied = model.tied_embeddings
        self._parameters = stored_parameters(model)

    def check(self) -> None:
        """Refuse files that lack a tensor or disagree with the config. Reads only their headers."""
        for name, stored in self._parameters.items():
            for key in stored.shapes:
                self._slice(name, key)

    def load_into(self, stage: nn.Module) -> None:
        self.load_tensors([*stage.named_parameters(), *stage.named_buffers()])

    @torch.no_grad()
    def load_tensors(self, named: Iterable[tuple[str, Tensor]]) -> None:
        for name, parameter in named:
            sharding = sharding_of(parameter)
            dim = sharding.dim if sharding else 0
            for block in sharding.blocks if sharding else [Block(0, 0, len(parameter))]:
                if block.length:
                    target = parameter.narrow(dim, block.local_start, block.length)
                    self._read(name, dim, block.start, target)

    def _read(self, name: str, dim: int, start: int, target: Tensor) -> None:
        """Fill `target` with the parameter's indices along `dim`, from `start` on."""
        stored = self._parameters[name]
        # Several tensors are always joined along the dimension that is sharded.
        lengths = [shape[dim] for shape in stored.shapes.values()]
        stop = start + target.size(dim)
        for key, offset, length in zip(stored.shapes, accumulate(lengths, initial=0), lengths):
            first, last = max(start, offset), min(stop, offset + length)
            if first < last:
                tensor, run = self._slice(name, key), slice(first - offset, last - offset)
                part = tensor[run] if dim == stored.transposed else tensor[:, run]
                part = part.t() if stored.transposed else part
                target.narrow(dim, first - start, last - first).copy_(part)

    def _spelling(self, key: str) -> str | None:
        """Base models are saved without the first prefix, multimodal ones with one more."""
        for full in (key, in_common_spelling(key)):
            bare = full.partition(".")[2]
            for spelling in (full, bare, f"language_model.{full}", f"model.language_model.{bare}"):
                if spelling in self._files.filenames:
                    return spelling
        return None

    def _slice(self, name: str, key: str) -> Any:
        """Return one of the stored tensors that make up a parameter."""
        stored, spelling, place = self._parameters[name], self._spelling(key), None
        if spelling is None and self._tied and name == "embedding.weight":
            spelling = self._spelling(STORED_HEAD)
        if spelling is None and (place := stacked_place(key)):
            spelling = self._spelling(place.key)
        if spelling is None:
            raise self._files.error(f"has no tensor '{key}', which its config.json calls for")
        tensor = self._files.slice(spelling)
        if place:
            tensor = StackedSlice(tensor, place)
        expected = list(stored.shapes[key])[:: -1 if stored.transposed else 1]
        if tensor.get_shape() != expected:
            raise self._files.error(
                f"has '{spelling}' of shape {tensor.get_shape()}, "
                f"but its config.json calls for {expected}"
            )
        if tensor.get_dtype() not in _FLOATS:
            raise self._files.error(f"has '{spelling}' quantized to {tensor.get_dtype()}")
        return tensor


def find_weights(setup: Setup) -> Weights | None:
    files = find_weight_files(setup)
    return Weights(files, runnable_model(setup)) if files else None


def find_weight_files(setup: Setup) -> WeightFiles | None:
    """Return None for a model that has no weights of its own, such as a config.json's folder."""
    source = source_of(setup)
    if source is None:
        return None
    if path := source.find(WEIGHTS_FILE, INDEX_FILE):
        return WeightFiles(source, path)
    if source.folder and not any(
        file.suffix in _WEIGHT_ENDINGS for file in source.folder.iterdir()
    ):
        return None
    raise InputError(
        f"model: '{source.name}' has neither {WEIGHTS_FILE} nor {INDEX_FILE}. Convert its weights "
        "with save_pretrained, or give its config.json to start from seeded ones.",
        "model",
    )


def check_weights(setup: Setup) -> bool:
    """Refuse a model that cannot be built, and download it. Return whether it is pretrained."""
    runnable_model(setup)
    weights = find_weights(setup)
    if weights is not None:
        weights.check()
    return weights is not None


def _read_index(path: Path) -> dict[str, str]:
    index = read_document(path)
    filenames = index.get("weight_map") if isinstance(index, Mapping) else None
    if not isinstance(filenames, Mapping) or not all(
        isinstance(name, str) and Path(name).name == name for name in filenames.values()
    ):
        raise InputError(f"{path}: 'weight_map' should name a file beside it for each tensor.")
    return dict(filenames)
