"""Finds where a model can be cut: its list of layers, and the weights on either side of it."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class CannotCutError(Exception):
    """Its text completes "the model cannot be cut, since"."""


class Structure(NamedTuple):
    layers: str  # The path of the list of layers.
    output_length: int | None  # Of the tuple that a layer returns. None for a bare tensor.
    before: frozenset[str]  # The other weights that the first stage holds.
    after: frozenset[str]  # Those that the last one holds. A tied weight is in both.
    has_aux_loss: bool  # Whether the model adds a loss that its routers' logits give.
    is_random: bool  # Whether a training forward draws random numbers.

    def block_of(self, name: str) -> str:
        """Return the path of a tensor's layer, or its own name if it is in none."""
        if not name.startswith(f"{self.layers}."):
            return name
        return f"{self.layers}.{name.removeprefix(f'{self.layers}.').partition('.')[0]}"


def find_structure(model: Any, layer_count: int, tokens: Tensor) -> Structure:
    """Watch one forward of the whole model."""
    path = _layers_path(model, layer_count)
    layers = model.get_submodule(path)
    for names in aliases(model).values():
        if len(names) > 1 and any(name.startswith(f"{path}.") for name in names):
            raise CannotCutError(f"its layers share weights, such as {names[0]} and {names[1]}")
    seen: dict[str, Any] = {}

    def note_input(_: nn.Module, *arguments: Any) -> None:
        seen["input"] = hidden_argument(arguments)

    def detach_output(_: nn.Module, args: object, output: Any) -> Any:
        seen["output"] = output
        return with_hidden_result(output, hidden_result(output).detach().requires_grad_())

    random_state = torch.get_rng_state()
    with (
        layers[0].register_forward_pre_hook(note_input, with_kwargs=True),
        layers[-1].register_forward_hook(detach_output),
    ):
        result = model(input_ids=tokens)
    if len(seen) < 2:
        raise CannotCutError(f"its forward does not call each of {path}")
    outer = {n: p for n, p in model.named_parameters() if not n.startswith(f"{path}.")}
    if frozen := [name for name, parameter in outer.items() if not parameter.requires_grad]:
        raise CannotCutError(f"nothing shows which stage needs its fixed weight {frozen[0]}")
    before, after = _reached(seen["input"], outer), _reached(result.logits, outer)
    return Structure(
        path,
        None if isinstance(seen["output"], Tensor) else len(seen["output"]),
        before=frozenset(before | (outer.keys() - after)),  # Unused ones are kept for the export.
        after=frozenset(after),
        has_aux_loss=isinstance(getattr(result, "aux_loss", None), Tensor),
        is_random=not torch.equal(random_state, torch.get_rng_state()),
    )


def aliases(model: nn.Module) -> dict[str, list[str]]:
    """Return each parameter's names, by the first of them. Tied weights have several."""
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return {own[0]: own for own in names.values()}


def hidden_argument(arguments: Arguments) -> Tensor:
    args, kwargs = arguments
    hidden: Tensor = args[0] if args else kwargs["hidden_states"]
    return hidden


def with_hidden_argument(arguments: Arguments, hidden: Tensor) -> Arguments:
    args, kwargs = arguments
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})


def hidden_result(output: Any) -> Tensor:
    hidden: Tensor = output if isinstance(output, Tensor) else output[0]
    return hidden


def with_hidden_result(output: Any, hidden: Tensor) -> Any:
    return hidden if isinstance(output, Tensor) else (hidden, *output[1:])


def _layers_path(model: Any, count: int) -> str:
    """Prefer the list that `base_model_pp_plan` names, and else the one with the most weights."""
    planned = getattr(model.config, "base_model_pp_plan", None) or {}
    lists = {
        name: (name.partition(".")[2] in planned, sum(p.numel() for p in module.parameters()))
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == count and "." in name
    }
    if not lists:
        raise CannotCutError(f"it does not keep its {count} layers in one list")
    return str(max(lists, key=lists.__getitem__))


def _reached(tensor: Tensor, parameters: dict[str, Tensor]) -> set[str]:
    grads = torch.autograd.grad(
        tensor.sum(), [*parameters.values()], retain_graph=True, allow_unused=True
    )
    return {name for name, grad in zip(parameters, grads) if grad is not None}
