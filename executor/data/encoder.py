"""What the data needs of a model: its tokenizer and its chat template."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Message = Mapping[str, Any]


class Text(NamedTuple):
    """One sample before it is tokenized."""

    content: str
    counted: Sequence[tuple[int, int]] | None = None  # Ranges of characters. None stands for all.
    is_chat: bool = False  # A template has written its special tokens, so none is added.


class Encoded(NamedTuple):
    tokens: NDArray[np.int64]
    offsets: NDArray[np.int64] | None  # Each token's range of characters, if only some count.


class Encoder(Protocol):
    vocab: int

    @property
    def end_token(self) -> int | None: ...

    def fingerprint(self, with_template: bool) -> object:
        """Return JSON that changes whenever the same text could give other tokens."""

    def encode(self, texts: Sequence[Text]) -> list[Encoded]: ...

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text with its special tokens."""

    def render(
        self, messages: Sequence[Message], generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        """Apply the chat template. A conversation that it refuses raises `InputError`."""
