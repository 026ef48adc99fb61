"""Shows on a miniature that a plan's stages give the uncut model's loss and gradients."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeloom.executor.models.hf.config import Keys, build_model, quietly
from pipeloom.executor.models.hf.loading import fill_buffers, fill_parameters
from pipeloom.executor.models.hf.loss import token_loss
from pipeloom.executor.models.hf.miniature import miniature_configs
from pipeloom.executor.models.hf.stage import PREFIX, TransformersStage
from pipeloom.executor.models.hf.structure import CannotCutError, Structure, find_structure
from pipeloom.executor.parallel.tensor.cross_entropy import IGNORED
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.schedules.stages import Stage

_TOKENS = 12
_SAMPLE_STARTS = (0, 5, _TOKENS)
_SMALL_MODEL = 2_000_000  # Parameters. Such a model is its own miniature.
_LARGEST_MINIATURE = 400_000_000
_NOISE = 0.02  # Weights that start at 0 or 1 would hide a path.
# Shares of a tensor's largest value: for the same ops on both sides, and for reordered sums.
_SAME, _ROUNDED = 1e-5, 1e-3


class Cut(NamedTuple):
    """What the proof has found. Ranks build their stages from it."""

    structure: Structure
    isolates_samples: bool  # Whether positions that restart keep packed samples apart.


def prove_cut(keys: Keys, flash_attention: bool, parts: Sequence[Stage]) -> Cut:
    """Refuse a model whose stages would compute anything else than the whole of it."""
    try:
        with torch.random.fork_rng([]), torch.enable_grad(), torch.device("cpu"), quietly():
            torch.default_generator.manual_seed(0)
            return _prove(keys, flash_attention, parts)
    except CannotCutError as error:
        reason = str(error)
    except InputError:
        raise
    except Exception as error:  # Whatever a forward raises on a cut that does not suit it.
        reason = f"a trial on a miniature of it failed with {_summary(error)}"
    raise InputError(
        f"model: model_type '{keys['model_type']}' cannot be cut into this plan's stages, since "
        f"{reason}.",
        "model",
    )


def _prove(keys: Keys, flash_attention: bool, parts: Sequence[Stage]) -> Cut:
    keys, whole, tokens = _miniature(keys, flash_attention)
    structure = find_structure(whole, parts[-1].layers.stop, tokens)
    stages = [TransformersStage(build_model(keys, flash_attention), structure, p) for p in parts]
    values = whole.state_dict()
    for stage in stages:
        fill_buffers(stage, values.__getitem__, "cpu")
        fill_parameters(stage, lambda name: values[name.removeprefix(PREFIX)], "cpu")
    _compare(whole, stages, tokens)
    whole.eval()
    with torch.no_grad():
        logits = whole(input_ids=tokens).logits
        start = _SAMPLE_STARTS[1]
        if not _agree(whole(input_ids=tokens[:, :start]).logits, logits[:, :start]):
            raise CannotCutError("its tokens attend to later ones: it is no causal model")
    return Cut(structure, _isolates_samples(whole, stages, tokens))


def _miniature(keys: Keys, flash_attention: bool) -> tuple[Keys, Any, Tensor]:
    """Return the smallest config that runs uncut, its model, and tokens for it."""
    is_small = build_model(keys, flash_attention).num_parameters() <= _SMALL_MODEL
    problem = "it is too large"
    for small in [keys] if is_small else [*miniature_configs(keys), keys]:
        try:
            if build_model(small, flash_attention).num_parameters() > _LARGEST_MINIATURE:
                continue
            whole = build_model(small, flash_attention, "cpu")
            for parameter in whole.parameters():
                parameter.data += _NOISE * torch.randn_like(parameter)
            tokens = torch.randint(whole.get_input_embeddings().num_embeddings, (2, _TOKENS))
            if whole(input_ids=tokens).logits.isfinite().all():
                return small, whole, tokens
            problem = "its logits are not finite"
        except Exception as error:  # A family's sizes may depend on each other in any way.
            problem = _summary(error)
    raise CannotCutError(f"no miniature of it runs, on which to check the cut ({problem})")


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200].rstrip('.')}"


def _compare(whole: Any, stages: Sequence[TransformersStage], tokens: Tensor) -> None:
    state = torch.get_rng_state()  # Both sides draw the same noise, if they draw any.
    expected = whole(input_ids=tokens, labels=tokens)
    expected.loss.backward()
    torch.set_rng_state(state)
    output = _through(stages, tokens)
    if not _agree(output if isinstance(output, Tensor) else output.logits, expected.logits, _SAME):
        raise CannotCutError("its layers depend on more than the hidden state that passes on")
    total, count = token_loss(output, torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=IGNORED))
    if not torch.isclose(total / count, expected.loss, rtol=1e-5):
        raise CannotCutError("its own loss is not the next token's cross-entropy and a router loss")
    (total / count).backward()
    grads = {name: torch.zeros_like(parameter) for name, parameter in whole.named_parameters()}
    for stage in stages:
        for name, parameter in stage.model.named_parameters():
            grads[name] += 0 if parameter.grad is None else parameter.grad
    largest = max(float(grad.abs().max()) for grad in grads.values() if grad.numel())
    for name, parameter in whole.named_parameters():
        # A gradient that is 0 but for rounding, such as a key's bias has, is no measure.
        if parameter.grad is not None and not _agree(
            grads[name], parameter.grad, least=1e-3 * largest
        ):
            raise CannotCutError(f"the stages would give {name} another gradient")


def _isolates_samples(whole: Any, stages: Sequence[TransformersStage], tokens: Tensor) -> bool:
    samples = [tokens[:, start:stop] for start, stop in pairwise(_SAMPLE_STARTS)]
    alone = torch.cat([whole(input_ids=sample).logits for sample in samples], 1)
    positions = torch.cat([torch.arange(sample.size(1)) for sample in samples]).expand_as(tokens)
    embedded: list[Tensor] = []
    embedding = stages[0].model.get_input_embeddings()
    try:
        with embedding.register_forward_hook(lambda _, args, output: embedded.append(output)):
            packed = _through([stage.eval() for stage in stages], tokens, positions)
    except (TypeError, ValueError, RuntimeError):  # It takes no positions, or others.
        return False
    # A weak path between the samples would pass for rounding, but its gradient is not 0.
    start = _SAMPLE_STARTS[1]
    [grad] = torch.autograd.grad(packed[:, start:].square().sum(), embedded[:1])
    return _agree(packed, alone) and not grad[:, :start].any()


def _through(
    stages: Sequence[TransformersStage], values: Any, positions: Tensor | None = None
) -> Any:
    for stage in stages:
        values = stage(*(values if isinstance(values, tuple) else (values,)), positions=positions)
    return values


def _agree(found: Tensor, expected: Tensor, share: float = _ROUNDED, least: float = 0.0) -> bool:
    scale = max(float(expected.detach().abs().max()), least) if expected.numel() else 0.0
    return torch.allclose(found, expected, rtol=0, atol=share * scale)
