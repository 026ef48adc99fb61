"""Prompts as tokens, checked before any of them is run."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.models.model import Model


def encode_prompts(
    prompts: Sequence[str | Sequence[int]], encode_text: Callable[[str], list[int]]
) -> list[list[int]]:
    def encode(number: int, prompt: str | Sequence[int]) -> list[int]:
        if not isinstance(prompt, str):
            return [*map(operator.index, prompt)]
        try:
            prompt.encode()
        except UnicodeEncodeError:  # Python keeps an argument's stray bytes as lone surrogates.
            raise InputError(f"prompt {number} is not valid Unicode text.", "prompt") from None
        return encode_text(prompt)

    with suppress(TypeError):
        if not isinstance(prompts, str):
            return [encode(*numbered) for numbered in enumerate(prompts, 1)]
    raise InputError("prompts should be a list of texts, or of lists of token ids.", "prompt")


def check_prompts(prompts: Sequence[Sequence[int]], max_new_tokens: int, model: Model) -> None:
    if not prompts:
        raise InputError("there are no prompts. Give at least one.", "prompt")
    for number, prompt in enumerate(prompts, 1):
        name = f"prompt {number} of {len(prompts)}"
        if not prompt:
            raise InputError(f"{name} is empty. The model needs at least one token.", "prompt")
        if not 0 <= min(prompt) <= max(prompt) < model.vocab:
            raise InputError(f"{name} has a token outside 0 to {model.vocab - 1}.", "prompt")
        if len(prompt) + max_new_tokens > model.context:
            room = model.context - len(prompt)
            fix = f"Shorten it, or ask for at most {room:,}" if room > 0 else "Shorten it"
            raise InputError(
                f"{name} is too long: its {len(prompt):,} tokens and {max_new_tokens:,} new ones "
                f"are more than the model's context of {model.context:,}. {fix}.",
                "prompt",
            )
