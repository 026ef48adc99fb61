"""LoRA through `peft`: which layers get adapters, their first values, and merging them."""

import math
from collections.abc import Callable
from typing import Any

import peft
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pipeloom.executor.models.hf.structure import Structure
from pipeloom.executor.models.seeds import seed_at
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.setup import Setup

A, B = ".lora_A.default.weight", ".lora_B.default.weight"  # After an adapted layer's path.
_ROUTERS = {"gate", "router", "shared_expert_gate"}


class Adapters:
    """`model` is whole, and has no adapters."""

    def __init__(self, setup: Setup, model: Any, structure: Structure, seed: int) -> None:
        assert setup.lora_rank
        self._setup, self._seed, self._rank = setup, seed, setup.lora_rank
        self._alpha = setup.lora_alpha or float(setup.lora_rank)
        linear = {
            path: module
            for path, module in model.get_submodule(structure.layers).named_modules(
                prefix=structure.layers
            )
            if isinstance(module, (nn.Linear, Conv1D)) and _ROUTERS.isdisjoint(path.split("."))
        }
        self.layers = _chosen(linear, setup.lora_targets)
        self._is_transposed = all(isinstance(each, Conv1D) for each in self.layers.values())
        # `peft` matches a name at a path's end. Short names read better, where they suffice.
        names = {path.rpartition(".")[2] for path in self.layers}
        matched = {path for path, _ in model.named_modules() if path.rpartition(".")[2] in names}
        # It would also take an MLP's short names for those of stacked experts.
        has_stacks = any(parameter.ndim > 2 for parameter in model.parameters())
        suffice = matched == self.layers.keys() and not has_stacks
        self._targets = sorted(names if suffice else self.layers)

    def config(self) -> Any:
        return peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=self._rank,
            lora_alpha=int(self._alpha) if self._alpha.is_integer() else self._alpha,  # type: ignore[arg-type]
            lora_dropout=self._setup.lora_dropout,
            target_modules=self._targets,
            fan_in_fan_out=self._is_transposed,
            base_model_name_or_path=self._setup.model_name,
        )

    def add_to(self, model: Any) -> None:
        """Freeze a whole model on the meta device, and add adapters without values."""
        with torch.device("meta"):
            peft.inject_adapter_in_model(self.config(), model)
        trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
        if extra := trained ^ {path + matrix for path in self.layers for matrix in (A, B)}:
            raise InputError(
                f"lora_targets: peft reads these names differently for this model, as in "
                f"{min(extra)}. Name the attention's layers alone.",
                "lora_targets",
            )

    def first_value(self, name: str, shape: torch.Size) -> Tensor:
        """As in `peft`: B is 0, and A is drawn like a linear layer's weight."""
        values = torch.zeros(shape, device="cpu")
        if name.endswith(A):
            generator = torch.Generator().manual_seed(seed_at(self._seed, name))
            nn.init.kaiming_uniform_(values, a=math.sqrt(5), generator=generator)
        return values

    def merged(self, name: str, base: Tensor, trained: Callable[[str], Tensor]) -> Tensor:
        """Return a tensor of the model, with its adapter's product added if it has one."""
        path, _, attribute = name.rpartition(".")
        if attribute != "weight" or path not in self.layers:
            return base
        change = (trained(path + B) @ trained(path + A)).cpu() * (self._alpha / self._rank)
        return base + (change.t() if isinstance(self.layers[path], Conv1D) else change)


def _chosen(linear: dict[str, Any], targets: tuple[str, ...] | None) -> dict[str, Any]:
    def matches(path: str, target: str) -> bool:
        return path.endswith(f".{target}")

    for target in targets or ():
        if not any(matches(path, target) for path in linear):
            known = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in linear))
            raise InputError(
                f"lora_targets: this model's layers have no linear layer '{target}'. "
                f"They have {known}.",
                "lora_targets",
            )
    if not linear:
        raise InputError("lora_rank: this model's layers have no linear layer.", "lora_rank")
    return {
        path: module
        for path, module in linear.items()
        if not targets or any(matches(path, target) for target in targets)
    }
