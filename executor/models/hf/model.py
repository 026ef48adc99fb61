"""A plan's model as `transformers` implements it: its stages, its loss and its export."""

import hashlib
import json
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from pipeloom.executor.models.builder import DTYPES
from pipeloom.executor.models.hf.config import Keys, build_model, dropout_keys, read_config
from pipeloom.executor.models.hf.export import stored_tensors, write_adapter
from pipeloom.executor.models.hf.loading import cast_parameters, fill_buffers, fill_parameters
from pipeloom.executor.models.hf.loss import token_loss
from pipeloom.executor.models.hf.proof import Cut, prove_cut
from pipeloom.executor.models.hf.stage import PREFIX, TransformersStage, packing_error
from pipeloom.executor.models.hf.structure import aliases
from pipeloom.executor.models.hf.weights import FirstValues, SeededValues, StoredValues, set_tensor
from pipeloom.executor.models.model_folder import write_model
from pipeloom.executor.models.pretrained import source_of
from pipeloom.executor.models.weights import WeightFiles, find_weight_files
from pipeloom.executor.parallel.tensor.cross_entropy import counted_targets
from pipeloom.simulator.base.text import StrPath
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.stages import Stage

if TYPE_CHECKING:
    from pipeloom.executor.models.hf.lora import Adapters

_NOT_IN_DIGEST = {"transformers_version", "_name_or_path", "dtype"}


class TransformersModel:
    """Made by `transformers_model`. `build_stage`, `loss_fn`, `count` and `tied` are public."""

    loss_fn = staticmethod(token_loss)
    count = staticmethod(counted_targets)

    def __init__(self, plan: Plan, seed: int, config: Keys, cut: Cut) -> None:
        self.plan, self.seed, self.config, self.cut = plan, seed, config, cut

    @classmethod
    def checked(cls, plan: Plan, seed: int) -> Self:
        """Refuse what cannot be run, and download the weights."""
        config = read_config(plan.setup)
        model = cls(plan, seed, config, prove_cut(config, plan.setup.flash_attention, plan.stages))
        if isinstance(model._first, StoredValues):
            model._first.check()
        if model._adapters:
            model._adapters.add_to(model._on_meta())
        return model

    def build_stage(self, index: int, device: torch.device | str = "cpu") -> nn.Module:
        """Return one stage in the plan's dtype. Only its own weights are read."""
        return self.build_part(self.plan.stages[index], device)

    @property
    def tied(self) -> list[list[tuple[int, str]]]:
        """The copies of one weight in the first and the last stage."""
        last = len(self.plan.stages) - 1
        return [[(0, name), (last, name)] for name in sorted(self._tied) if last]

    def build_part(
        self,
        part: Stage,
        device: torch.device | str,
        *,
        initialize: bool = True,
        plain: bool = False,
        shared: dict[str, nn.Parameter] | None = None,
        unrounded: dict[Tensor, Tensor] | None = None,
    ) -> TransformersStage:
        """Without `initialize`, weights are left for the caller to load.

        `plain` leaves out `compile` and `zero`. Stages that are given one `shared` use one tensor
        for a tied weight. `unrounded` gets the fp32 values of the 16-bit weights that train.
        """
        setup, model = self.plan.setup, self._on_meta()
        if self._adapters:
            self._adapters.add_to(model)
        cast_parameters(model, DTYPES[setup.dtype])
        stage = TransformersStage(model, self.cut.structure, part)
        stage.isolates_samples = self.cut.isolates_samples
        fill_buffers(stage, self._first, device)
        shared = {} if shared is None else shared
        for first, names in aliases(stage).items():
            if first in shared:
                set_tensor(stage, names, shared[first])
        shapes = {name: parameter.shape for name, parameter in stage.named_parameters()}
        load = partial(self._first_value, shapes, initialize)
        if setup.zero > 1 and not plain:  # The pipeline loads each parameter as it shards it.
            vars(stage)["load_parameter"] = load
        else:
            fill_parameters(stage, load, device, unrounded)
        shared.update((name, stage.get_parameter(name)) for name in self._tied & shapes.keys())
        if setup.compile and not plain:
            stage.compile_layers(torch.device(device))
        return stage

    def export(self, weights: Callable[[str], Tensor], folder: StrPath, dtype: torch.dtype) -> None:
        """`weights` returns a whole tensor that has trained, by its name in a stage."""
        first, adapters = self._first, self._adapters

        def trained(name: str) -> Tensor:
            return weights(PREFIX + name)

        def value_of(name: str) -> Tensor:
            return adapters.merged(name, first(name), trained) if adapters else trained(name)

        shapes = {key: tensor.shape for key, tensor in stored_tensors(first)}
        tensors = stored_tensors(first, value_of)
        extras = partial(write_adapter, adapters, trained) if adapters else None
        source = source_of(self.plan.setup)
        write_model(folder, self.config, source, shapes, tensors, dtype, extras)

    def check_packs(self) -> None:
        if not self.cut.isolates_samples:
            raise packing_error(self.config["model_type"])

    @property
    def is_pretrained(self) -> bool:
        return self._files is not None

    @property
    def is_random(self) -> bool:
        return self.cut.structure.is_random or self.plan.setup.lora_dropout > 0

    @property
    def notes(self) -> list[str]:
        rates = dropout_keys(self.config)
        return [f"The config's dropout is not applied: {', '.join(rates)}."] if rates else []

    def digest(self) -> str:
        """Tell whether a checkpoint belongs to this model. Under LoRA it lacks the base weights."""
        config = {key: value for key, value in self.config.items() if key not in _NOT_IN_DIGEST}
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
        if self._adapters and self._files:
            for key in sorted(self._files.filenames):  # Training changes any matrix's first row.
                tensor = self._files.slice(key)
                row = tensor[:1] if tensor.get_shape() else tensor[...]
                digest.update(row.float().contiguous().numpy().tobytes())
        elif self._adapters:
            digest.update(str(self.seed).encode())
        return digest.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        """Each rank opens the files itself."""
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    @property
    def _tied(self) -> set[str]:
        return {PREFIX + name for name in self.cut.structure.before & self.cut.structure.after}

    @cached_property
    def _files(self) -> WeightFiles | None:
        return find_weight_files(self.plan.setup)

    @cached_property
    def _first(self) -> FirstValues:
        if self._files:
            return StoredValues(self._on_meta(), self.cut.structure, self._files)
        return SeededValues(self._on_meta(), self.cut.structure, self.seed)

    @cached_property
    def _adapters(self) -> "Adapters | None":
        if not self.plan.setup.lora_rank:
            return None
        from pipeloom.executor.models.hf.lora import Adapters  # Only LoRA needs `peft`.

        return Adapters(self.plan.setup, self._first.model, self.cut.structure, self.seed)

    def _on_meta(self) -> Any:
        return build_model(self.config, self.plan.setup.flash_attention)

    def _first_value(self, shapes: dict[str, torch.Size], initialize: bool, name: str) -> Tensor:
        if not initialize:
            return torch.zeros(shapes[name], device="cpu")
        if self._adapters and ".lora_" in name:
            return self._adapters.first_value(name, shapes[name])
        # A copy, since that tensor may be a view of the file.
        return self._first(name.removeprefix(PREFIX).replace(".base_layer.", ".")).clone()
