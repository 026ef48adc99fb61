"""One stage of a `transformers` model. It runs the model's own forward, on its own layers only.

So masks, positions, embedding scales and soft caps are the model's. Other stages' layers are
skipped, other stages' embedding and head read as zeros that take no memory, and hooks on two layers
put the received hidden state in and take the one to send out.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeloom.executor.models.hf.structure import (
    Arguments,
    Structure,
    aliases,
    hidden_argument,
    hidden_result,
    with_hidden_argument,
    with_hidden_result,
)
from pipeloom.executor.models.seeds import seed_at
from pipeloom.executor.runtime.passes.compiled_stages import compile_stage, hiding_wider_grads
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.schedules.stages import Stage

PREFIX = "model."  # What a stage puts before the names that its tensors have in `transformers`.


class LogitsAndAuxLoss(NamedTuple):
    logits: Tensor
    aux_loss: Tensor  # Already weighted. It adds to the mean loss of a token.


class Sampling(NamedTuple):
    """Makes random numbers depend on the seed, the sequences and the layer, not on the layout."""

    seed: int
    first_sequence: int  # The run's count of sequences before this replica's batch.
    micro_batch_size: int


class TransformersStage(nn.Module):
    """Takes [batch, tokens] ids or the previous stage's output. `model` is cut in place."""

    # Tells the pipeline to pass `micro_batch`, and to leave dtype and compile to this module.
    follows_plan = True

    def __init__(self, model: Any, structure: Structure, part: Stage) -> None:
        super().__init__()
        self.model, self.structure, self.part = model, structure, part
        self.sampling: Sampling | None = None  # Without it, torch's generator runs on.
        self.isolates_samples = True
        self._recomputed = range(0)
        self._stand_ins: list[str] = []
        # The next four hold only during a forward.
        self._received: Tensor | None = None
        self._sent: Tensor | None = None
        self._router_logits: tuple[Tensor, ...] = ()
        self._micro_batch = 0
        self._cut_layers()
        self._cut_ends()
        self._add_hooks()

    def forward(
        self,
        inputs: Tensor,
        *router_logits: Tensor,
        positions: Tensor | None = None,
        micro_batch: int = 0,
    ) -> Any:
        """The auxiliary loss needs every layer's `router_logits`, so they travel along."""
        tokens = self._tokens(inputs, positions)
        self._received, self._router_logits, self._micro_batch = inputs, router_logits, micro_batch
        packing = {} if positions is None else {"position_ids": positions}
        try:
            if self.part.has_head:
                return self._logits(self.model(input_ids=tokens, **packing, return_dict=True))
            self._body(input_ids=tokens, **packing, return_dict=True)
            return (self._sent, *self._router_logits) if self._router_logits else self._sent
        finally:
            self._received, self._sent, self._router_logits = None, None, ()

    def recompute_first(self, count: int) -> None:
        self._recomputed = self.part.layers[:count]

    def compile_layers(self, device: torch.device) -> None:
        for index, layer in self._own_layers():
            plain: Any = partial(type(layer).forward, layer)
            call = partial(hiding_wider_grads, layer, compile_stage(plain, device))
            layer.forward = partial(self._run_layer, index, call)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Stand-ins leave the meta device with the first `to`, and never take any memory."""
        for name in self._stand_ins:
            path, _, attribute = name.rpartition(".")
            owner = vars(self.model.get_submodule(path))
            old = owner[attribute]
            zero = old.new_zeros((), device="cpu" if old.is_meta else None)
            owner[attribute] = fn(zero).expand(old.shape)
        return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]

    @property
    def _body(self) -> Any:
        """The model without its head."""
        return self.model.get_submodule(self.structure.layers.partition(".")[0])

    @property
    def _layers(self) -> Any:
        return self.model.get_submodule(self.structure.layers)

    def _own_layers(self) -> Iterator[tuple[int, Any]]:
        return ((index, self._layers[index]) for index in self.part.layers)

    def _cut_layers(self) -> None:
        layers = self._layers
        for index, layer in enumerate(layers):
            if index in self.part.layers:
                layer.forward = partial(self._run_layer, index, partial(type(layer).forward, layer))
            else:
                layers[index] = _SkippedLayer(layer, self.structure.output_length)

    def _cut_ends(self) -> None:
        structure, part = self.structure, self.part
        held = {*(structure.before if part.has_embedding else ())}
        held.update(structure.after if part.has_head else ())
        foreign = (structure.before | structure.after) - held
        for first, names in aliases(self.model).items():
            for name in names if first in foreign else ():
                path, _, attribute = name.rpartition(".")
                owner = self.model.get_submodule(path)
                vars(owner)[attribute] = owner._parameters.pop(attribute).detach()
                self._stand_ins.append(name)

    def _add_hooks(self) -> None:
        """A boundary is the input of the layer after it, or the output of the last layer."""
        layers, part = self._layers, self.part
        if not part.has_embedding and part.layers.start < len(layers):
            layers[part.layers.start].register_forward_pre_hook(self._enter, with_kwargs=True)
        elif not part.has_embedding:
            layers[-1].register_forward_hook(self._enter_after)
        if not part.has_head and part.layers.stop < len(layers):
            layers[part.layers.stop].register_forward_pre_hook(self._leave, with_kwargs=True)
        elif not part.has_head:
            layers[-1].register_forward_hook(self._leave_after)
        if self.structure.has_aux_loss:
            self._body.register_forward_hook(self._join_router_logits)

    def _enter(self, layer: nn.Module, *arguments: Any) -> Arguments:
        assert self._received is not None
        return with_hidden_argument(arguments, self._received)

    def _enter_after(self, layer: nn.Module, args: object, output: Any) -> Any:
        assert self._received is not None
        return with_hidden_result(output, self._received)

    def _leave(self, layer: nn.Module, *arguments: Any) -> None:
        self._sent = hidden_argument(arguments)

    def _leave_after(self, layer: nn.Module, args: object, output: Any) -> None:
        self._sent = hidden_result(output)

    def _join_router_logits(self, body: nn.Module, args: object, output: Any) -> None:
        own = (logits for logits in output.router_logits or () if logits is not None)
        self._router_logits = output["router_logits"] = (*self._router_logits, *own)

    def _tokens(self, inputs: Tensor, positions: Tensor | None) -> Tensor:
        if positions is not None and not self.isolates_samples:
            raise packing_error(self.model.config.model_type)
        if not self.part.has_embedding:
            return inputs.new_zeros(inputs.shape[:2], dtype=torch.long)
        if inputs.ndim != 2 or inputs.is_floating_point():
            raise InputError(
                f"this stage takes ids of shape [batch, tokens], not {inputs.dtype} of shape "
                f"{list(inputs.shape)}."
            )
        return inputs

    def _logits(self, result: Any) -> Tensor | LogitsAndAuxLoss:
        if not (self.structure.has_aux_loss and self.training):
            logits: Tensor = result.logits
            return logits
        return LogitsAndAuxLoss(result.logits, result.aux_loss * aux_loss_weight(self.model))

    def _run_layer(self, index: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.sampling and self.training:
            seed, first, size = self.sampling
            call = partial(_seeded, seed_at(seed, first + self._micro_batch * size, index), call)
        if index not in self._recomputed or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        # Other keywords would be taken for `checkpoint`'s own.
        return checkpoint(partial(call, **kwargs), *args, use_reentrant=False)


class _SkippedLayer(nn.Module):
    """Hands its input on. Some forwards read a layer's attributes, so it answers for the layer."""

    def __init__(self, layer: nn.Module, output_length: int | None) -> None:
        super().__init__()
        vars(self)["_layer"] = layer  # Not a child, and still on the meta device.
        self._output_length = output_length

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._layer, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden, length = hidden_argument((args, kwargs)), self._output_length
        return hidden if length is None else (hidden, *[None] * (length - 1))


def aux_loss_weight(model: Any) -> float:
    return float(getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", 0.0)))


def packing_error(model_type: str) -> InputError:
    return InputError(
        f"--pack does not go with model_type '{model_type}': in transformers, its packed samples "
        "would not give the losses that they give alone. Train without packing.",
        "pack",
    )


def _seeded(seed: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    device = hidden_argument((args, kwargs)).device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)
        return call(*args, **kwargs)
