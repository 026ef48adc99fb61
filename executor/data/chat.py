"""Finds what counts in a conversation: what the template adds for each of the assistant's turns.

A turn is always trained after the very text that would prompt it. Some templates rewrite a turn
once another follows, such as by removing its reasoning. That turn then gets a sample of its own.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from pipeloom.executor.data.encoder import Encoder, Message, Text
from pipeloom.simulator.base.errors import InputError

_Render = Callable[[Sequence[Message], bool], str]


def chat_texts(
    encoder: Encoder, messages: Sequence[Message], first: int, variables: Mapping[str, Any]
) -> list[Text]:
    """Return the samples of the assistant's turns from message `first` on. Most often it is one."""
    render = partial(encoder.render, variables=variables)
    samples: list[tuple[str, list[tuple[int, int]]]] = []
    for index in range(first, len(messages)):
        if messages[index]["role"] != "assistant" or messages[index].get("weight") == 0:
            continue
        text, start = _turn(render, messages[: index + 1])
        _check_rendered(messages[index], index, text[start:])
        earlier = samples.pop()[1] if samples and text.startswith(samples[-1][0]) else []
        samples.append((text, [*earlier, (start, len(text))]))
    return [Text(text, counted, is_chat=True) for text, counted in samples]


def _turn(render: _Render, messages: Sequence[Message]) -> tuple[str, int]:
    """Return the text that ends with the last message, and where that message's own part starts."""
    whole = render(messages, False)
    if len(messages) == 1:  # No template renders an empty conversation, so borrow a prompt.
        asked = [{"role": "user", "content": "?"}]
        prompt = render(asked, True)
        opening = prompt[_shared(prompt, render(asked, False)) :]
        if not opening or opening not in whole:
            raise InputError("this chat template cannot start with the assistant's turn.")
        return whole, whole.index(opening) + len(opening)
    prompt = render(messages[:-1], True)
    if whole.startswith(prompt):
        return whole, len(prompt)
    shared = _shared(prompt, whole)
    if shared >= _shared(prompt, render(messages[:-1], False)):
        # Only the generation prompt differs: it may open a reasoning block that this turn lacks.
        return whole, shared
    # The turn has changed earlier ones. It starts after the longest end of the prompt that is left.
    cut = bisect_left(range(len(prompt)), True, key=lambda at: prompt[at:] in whole)
    added = whole[whole.rindex(prompt[cut:]) + len(prompt) - cut :]
    return prompt + added, len(prompt)


def _shared(text: str, other: str) -> int:
    """Return how many characters the two begin with alike."""
    return bisect_left(range(len(text)), True, key=lambda at: not other.startswith(text[: at + 1]))


def _check_rendered(message: Message, index: int, added: str) -> None:
    names = [call["function"]["name"] for call in message.get("tool_calls") or ()]
    if not all(name in added for name in names):
        raise InputError(f"the chat template leaves out the tool_calls of message {index + 1}.")
    if not added:
        raise InputError(f"the chat template adds nothing for message {index + 1}.")
