"""The forward step: a batch in, its logits out.

Every rank checks the arguments before it sends anything, so an error leaves the pipeline usable.
"""

from functools import partial

import torch
from torch import Tensor

from pipeloom.executor.inference.scheduler import ForwardPass, PassScheduler
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.models.model import Model


class KeyValueCache:
    """This rank's caches for a batch, one for each micro-batch. Made by `make_cache`."""

    def __init__(self, scheduler: PassScheduler, slices: list[slice], max_length: int) -> None:
        self.batch_size = slices[-1].stop
        self.max_length = max_length
        self._scheduler = scheduler
        self._caches = [
            scheduler.make_caches(rows.stop - rows.start, max_length) for rows in slices
        ]

    @property
    def length(self) -> int:
        """The tokens of each sequence that it holds, padding included."""
        return next(iter(self._caches[0].values())).length

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for caches in self._caches for cache in caches.values())

    def clear(self) -> None:
        """Empty the cache, so that it can take other sequences."""
        for caches in self._caches:
            for cache in caches.values():
                cache.clear()


def micro_batch_slices(batch: int, size: int) -> list[slice]:
    """Return the rows of each micro-batch. The last may have fewer."""
    return [slice(start, min(start + size, batch)) for start in range(0, batch, size)]


def forward_step(
    scheduler: PassScheduler,
    slices: list[slice],
    tokens: Tensor,
    positions: Tensor | None,
    mask: Tensor | None,
    cache: KeyValueCache | None,
) -> Tensor | None:
    tokens, device = tokens.to(scheduler.device, torch.long), scheduler.device
    positions = None if positions is None else positions.to(device, torch.long).expand_as(tokens)
    mask = None if mask is None else mask.to(device)
    logits: Tensor | None = None

    def keep(rows: slice, part: Tensor) -> None:
        nonlocal logits
        if len(slices) == 1:
            logits = part
            return
        if logits is None:
            logits = part.new_empty(len(tokens), *part.shape[1:])
        logits[rows] = part

    passes = (
        ForwardPass(
            f"micro-batch {number} of shape {list(tokens[rows].shape)}",
            tokens[rows],
            None if positions is None else positions[rows],
            None if mask is None else mask[rows],
            cache._caches[number] if cache else {},
            partial(keep, rows),
        )
        for number, rows in enumerate(slices)
    )
    scheduler.run(passes, max_lead=scheduler.depth)
    return logits


def check_step(
    scheduler: PassScheduler,
    model: Model,
    tokens: Tensor,
    positions: Tensor | None,
    mask: Tensor | None,
    cache: KeyValueCache | None,
) -> None:
    if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.numel() == 0:
        raise InputError(f"tokens should be a tensor of [batch, tokens], not {_described(tokens)}.")
    batch, length = tokens.shape
    if cache is not None:
        _check_room(scheduler, cache, batch, length)
    total = length + (cache.length if cache else 0)
    _check_shape("positions", positions, [(batch, length), (1, length)])
    _check_shape("mask", mask, [(batch, length), (batch, total)])
    _check_range("tokens", tokens, model.vocab)
    if mask is not None and not ((mask == 0) | (mask == 1)).all():
        raise InputError("mask should be 1 at tokens and 0 at padding, and nothing else.")
    if positions is not None:
        _check_range("positions", positions, model.context if model.learned_positions else None)
    elif model.learned_positions and total > model.context:
        raise InputError(
            f"{total} tokens are more than the model's {model.context} positions. If some of them "
            "are padding, give positions."
        )


def _check_room(scheduler: PassScheduler, cache: KeyValueCache, batch: int, length: int) -> None:
    if not isinstance(cache, KeyValueCache) or cache._scheduler is not scheduler:
        raise InputError("cache should come from this pipeline's make_cache.")
    if batch != cache.batch_size:
        raise InputError(f"this cache is for {cache.batch_size} sequences, not {batch}.")
    next(iter(cache._caches[0].values())).check_room(length)


def _check_shape(name: str, given: Tensor | None, allowed: list[tuple[int, int]]) -> None:
    if given is not None and (not isinstance(given, Tensor) or given.shape not in allowed):
        shapes = " or ".join(str(list(shape)) for shape in dict.fromkeys(allowed))
        raise InputError(f"{name} should be a tensor of shape {shapes}, not {_described(given)}.")


def _check_range(name: str, values: Tensor, stop: int | None) -> None:
    if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
        raise InputError(f"{name} should be whole numbers, not {values.dtype}.")
    lowest, highest = torch.stack(values.aminmax()).tolist()
    if lowest < 0 or (stop is not None and highest >= stop):
        allowed = "at least 0" if stop is None else f"from 0 to {stop - 1}"
        raise InputError(f"{name} should be {allowed}; one is {lowest if lowest < 0 else highest}.")


def _described(given: object) -> str:
    if isinstance(given, Tensor):
        return f"one of shape {list(given.shape)}"
    return f"a {type(given).__name__}"
