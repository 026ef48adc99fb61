"""Turns text into a model's tokens and back: by its tokenizer.json, or else byte by byte."""

from collections.abc import Sequence
from typing import Protocol

import tokenizers

from pipeloom.executor.models.pretrained import PretrainedFiles, runnable_model, source_of
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.setup import Setup

TOKENIZER_FILE = "tokenizer.json"
BYTES = "bytes"  # The name of the tokenizer of a model that brings none.


class Tokenizer(Protocol):
    name: str
    end_tokens: frozenset[int]

    def encode(self, text: str) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


def find_tokenizer(setup: Setup) -> Tokenizer:
    vocab = runnable_model(setup).vocab
    source = source_of(setup)
    tokenizer = load_tokenizer(source)
    return _Pretrained(source, tokenizer, vocab) if source and tokenizer else _Bytes(vocab)


def load_tokenizer(source: PretrainedFiles | None) -> tokenizers.Tokenizer | None:
    path = source.find(TOKENIZER_FILE) if source else None
    if path is None:
        return None
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"{path}: cannot be read as a tokenizer: {error}.", "model") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class _Bytes:
    def __init__(self, vocab: int) -> None:
        self.name = BYTES
        self.end_tokens: frozenset[int] = frozenset()
        self._vocab = vocab

    def encode(self, text: str) -> list[int]:
        return check_vocab(list(text.encode(errors="replace")), self._vocab, self.name)

    def decode(self, tokens: Sequence[int]) -> str:
        # 0xFF is never valid UTF-8, so a token that is no byte shows as a replacement character.
        return bytes(min(token, 0xFF) for token in tokens).decode(errors="replace")


class _Pretrained:
    def __init__(
        self, source: PretrainedFiles, tokenizer: tokenizers.Tokenizer, vocab: int
    ) -> None:
        self.name = source.name
        self.end_tokens = _end_tokens(source)
        self._tokenizer = tokenizer
        self._vocab = vocab

    def encode(self, text: str) -> list[int]:
        return check_vocab(self._tokenizer.encode(text).ids, self._vocab, self.name)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens)))


def _end_tokens(source: PretrainedFiles) -> frozenset[int]:
    for filename in ("generation_config.json", "config.json"):
        listed = source.settings(filename).get("eos_token_id")
        if isinstance(listed, int | list):
            return frozenset(listed if isinstance(listed, list) else [listed])
    return frozenset()


def check_vocab(tokens: list[int], vocab: int, name: str) -> list[int]:
    if (largest := max(tokens, default=0)) >= vocab:
        raise InputError(
            f"the tokenizer ({name}) turns this text into token {largest}, "
            f"but the model's vocab is {vocab}. Use a model with a larger vocab.",
            "model.vocab",
        )
    return tokens
