"""A model's first values, from its files or from a seed. One layer is in memory at a time."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.modeling_utils import LoadStateDictConfig

from pipeloom.executor.models.hf.config import quietly
from pipeloom.executor.models.hf.structure import Structure, aliases
from pipeloom.executor.models.seeds import seed_at
from pipeloom.executor.models.weights import WeightFiles
from pipeloom.simulator.base.errors import InputError

_IN_MULTIMODAL = re.compile(r"^(language_model\.model|model\.language_model)\.|^language_model\.")
_QUANTIZED = re.compile(r"F[468]_?\w*(?<!F64)|[IU]8")


class FirstValues:
    """Gives a parameter or a persistent buffer by its name. `model` is whole, and on meta."""

    def __init__(self, model: Any, structure: Structure) -> None:
        self.model, self._structure = model, structure
        self._aliases = aliases(model)
        self._empty: dict[str, Tensor] = model.state_dict(keep_vars=True)
        repeated = {name for names in self._aliases.values() for name in names[1:]}
        self.blocks: dict[str, dict[str, Tensor]] = defaultdict(dict)  # Of meta tensors.
        for name, tensor in self._empty.items():
            if name not in repeated:
                self.blocks[structure.block_of(name)][name] = tensor
        self._latest: dict[str, Tensor] = {}

    def __call__(self, name: str) -> Tensor:
        if name not in self._latest:
            self._latest = {}
            self._latest = self._read(self._structure.block_of(name))
        return self._latest.pop(name)

    def _read(self, block: str) -> dict[str, Tensor]:
        raise NotImplementedError

    @contextmanager
    def _borrowing(self, block: str) -> Iterator[None]:
        """Afterwards the block is on the meta device again."""
        try:
            yield
        finally:
            for name, empty in self.blocks[block].items():
                set_tensor(self.model, self._aliases.get(name, [name]), empty)


class SeededValues(FirstValues):
    """The model's own initialization, seeded for each module, so that no layout changes it."""

    def __init__(self, model: Any, structure: Structure, seed: int) -> None:
        super().__init__(model, structure)
        self._seed = seed

    def _read(self, block: str) -> dict[str, Tensor]:
        values = {}
        with self._borrowing(block):
            for name, empty in self.blocks[block].items():
                values[name] = _unset_like(empty)
                set_tensor(self.model, self._aliases.get(name, [name]), _like(empty, values[name]))
            _initialize(self.model, values, self._seed)
        _check_initialized(values)
        return values


class StoredValues(FirstValues):
    """Read by the library's own loader, which renames tensors and joins those of the experts."""

    def __init__(self, model: Any, structure: Structure, files: WeightFiles) -> None:
        super().__init__(model, structure)
        self._files = files
        self._conversions: list[Any] = get_model_conversion_mapping(model)
        renamings = [each for each in self._conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in self._conversions if isinstance(each, WeightConverter)]
        prefix = model.base_model_prefix
        self._keys: dict[str, dict[str, str]] = defaultdict(dict)  # {block: {loaded as: stored as}}
        for stored in files.filenames:
            key = _IN_MULTIMODAL.sub(lambda found: "model." if found[1] else "", stored)
            name = rename_source_key(key, renamings, converters, prefix, self._empty)[0]
            self._keys[structure.block_of(name if name in self._empty else key)][key] = stored

    def check(self) -> None:
        """Refuse files that lack a tensor or disagree with the config."""
        for block in self.blocks:
            self._read(block, "meta")
        for names in self._aliases.values():
            stored = [key for name in names if len(names) > 1 for key in self._keys[name].values()]
            copies = (self._files.slice(key)[...] for key in stored[1:])
            if not all(torch.equal(copy, self._files.slice(stored[0])[...]) for copy in copies):
                raise self._files.error(
                    f"has different values in {' and '.join(stored)}, which its config.json ties. "
                    "Set tie_word_embeddings to false there"
                )

    def _read(self, block: str, device: str = "cpu") -> dict[str, Tensor]:
        # A tied weight may be stored under any of its names.
        found = next((name for name in self._aliases.get(block, ()) if self._keys[name]), block)
        tensors = {key: self._tensor(stored, device) for key, stored in self._keys[found].items()}
        loading = LoadStateDictConfig(
            dtype=torch.float32, device_map={"": device}, weight_mapping=self._conversions
        )
        wanted = {name: found if name == block else name for name in self.blocks[block]}
        with self._borrowing(block), quietly():
            info = convert_and_load_state_dict_in_model(self.model, tensors, loading)[0]
            self._check_loaded(info, wanted.values())
            get = self.model.get_parameter_or_buffer
            return {name: get(loaded).detach() for name, loaded in wanted.items()}

    def _tensor(self, stored: str, device: str) -> Any:
        tensor = self._files.slice(stored)
        if device != "meta":
            return tensor
        if stored.endswith("weight") and _QUANTIZED.fullmatch(tensor.get_dtype()):
            raise self._files.error(f"has '{stored}' quantized to {tensor.get_dtype()}")
        return torch.empty(tensor.get_shape(), device="meta")

    def _check_loaded(self, info: Any, names: Iterable[str]) -> None:
        for name, stored, expected in sorted(info.mismatched_keys):
            raise self._files.error(
                f"has '{name}' of shape {[*stored]}, but its config.json calls for {[*expected]}"
            )
        for name in sorted(info.conversion_errors):
            raise self._files.error(f"has tensors that do not make up '{name}'")
        for name in sorted(info.missing_keys & {*names}):
            raise self._files.error(f"has no tensor '{name}', which its config.json calls for")


def compute_buffers(model: Any) -> None:
    """Make the buffers that no file holds, such as rotary frequencies. Weights are on meta."""
    values = {name: _unset_like(buffer) for name, buffer in model.named_non_persistent_buffers()}
    for name, value in values.items():
        set_tensor(model, [name], value)
    _initialize(model, values, 0)
    _check_initialized(dict(model.named_non_persistent_buffers()))


def set_tensor(model: nn.Module, names: Iterable[str], value: Tensor) -> None:
    for name in names:
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, value)


def _unset_like(empty: Tensor) -> Tensor:
    return torch.full_like(empty, math.nan if empty.is_floating_point() else 0, device="cpu")


def _like(empty: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, empty.requires_grad) if isinstance(empty, nn.Parameter) else values


@torch.no_grad()
def _initialize(model: Any, names: Iterable[str], seed: int) -> None:
    """Initialize these tensors' modules, and then their parents, which may overrule them."""
    paths = {name.rsplit(".", up)[0] for name in names for up in range(1, name.count(".") + 1)}
    paths.add("")
    models = {path for path in paths if isinstance(model.get_submodule(path), PreTrainedModel)}
    with torch.random.fork_rng([]):
        for path in sorted(paths, reverse=True):
            owner = max((each for each in models if path.startswith(each)), key=len)
            torch.default_generator.manual_seed(seed_at(seed, path))
            model.get_submodule(owner)._init_weights(model.get_submodule(path))


def _check_initialized(values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        if value.isnan().any():
            raise InputError(f"model: transformers does not initialize its {name}.", "model")
