"""The tokenizer and the chat template of a run's model, as its data uses them.

Each is loaded on its first use: tokens that come from a file or from the cache may need neither.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from typing import Any

import numpy as np
import tokenizers

from pipeloom.executor.checkpoints.manifest import file_sha256
from pipeloom.executor.data.encoder import Encoded, Message, Text
from pipeloom.executor.models.chat_template import TEMPLATE_FILES, ChatTemplate
from pipeloom.executor.models.pretrained import source_of
from pipeloom.executor.models.tokenizer import BYTES, TOKENIZER_FILE, check_vocab, load_tokenizer
from pipeloom.simulator.spec.setup import Setup

_BYTE_VOCAB = 256
_PARALLEL_CHARACTERS = 1 << 18  # Less is not worth the threads, which keep ranks from forking.


class ModelEncoder:
    def __init__(self, setup: Setup) -> None:
        self.vocab = setup.model.vocab if setup.model else _BYTE_VOCAB
        self._source = source_of(setup) if setup.model else None

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer | None:
        return load_tokenizer(self._source)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._source)

    @cached_property
    def end_token(self) -> int | None:
        """The tokenizer's own, or else the first that the model's config lists."""
        if self._source is None or self._tokenizer is None:
            return None
        named = self._source.settings("tokenizer_config.json").get("eos_token")
        named = named.get("content") if isinstance(named, dict) else named
        token = self._tokenizer.token_to_id(named) if isinstance(named, str) else None
        if token is None:
            listed = self._source.settings("config.json").get("eos_token_id")
            token = next(iter(listed), None) if isinstance(listed, list) else listed
        return token if isinstance(token, int) and token < self.vocab else None

    def fingerprint(self, with_template: bool) -> object:
        source, libraries = self._source, {}
        if source is None:
            return [BYTES, self.vocab]
        files = [source.find(TOKENIZER_FILE)]
        files += map(source.find_optional, TEMPLATE_FILES if with_template else ())
        for library in ("tokenizers", "transformers")[: 1 + with_template]:
            with suppress(metadata.PackageNotFoundError):
                libraries[library] = metadata.version(library)
        # The model's type picks the class of `transformers`' tokenizer.
        model_type = source.settings("config.json").get("model_type")
        hashes = [file and file_sha256(file) for file in files]
        return [*hashes, libraries, model_type, self.end_token, self.vocab]

    def encode(self, texts: Sequence[Text]) -> list[Encoded]:
        chats = [text for text in texts if text.is_chat]
        others = [text for text in texts if not text.is_chat]
        of_chats = iter(_encode(self._template.tokenizer, chats, False) if chats else ())
        plain = self._tokenizer
        of_others = iter(_encode(plain, others, True) if plain else map(_as_bytes, others))
        encoded = [next(of_chats if text.is_chat else of_others) for text in texts]
        name = self._source.name if self._source and plain else BYTES
        check_vocab([int(each.tokens.max(initial=0)) for each in encoded], self.vocab, name)
        return encoded

    def decode(self, tokens: Sequence[int]) -> str:
        if self._tokenizer is None:
            return bytes(min(token, 0xFF) for token in tokens).decode(errors="replace")
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def render(
        self, messages: Sequence[Message], generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        return self._template.render(messages, generation_prompt, variables)


def _encode(
    tokenizer: tokenizers.Tokenizer, texts: Sequence[Text], adds_special_tokens: bool
) -> list[Encoded]:
    contents = [text.content for text in texts]
    if len(contents) > 1 and sum(map(len, contents)) > _PARALLEL_CHARACTERS:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # Unset, it warns at each fork.
        encodings = tokenizer.encode_batch(contents, add_special_tokens=adds_special_tokens)
    else:
        encodings = [
            tokenizer.encode(own, add_special_tokens=adds_special_tokens) for own in contents
        ]
    return [
        Encoded(
            np.array(encoding.ids, np.int64),
            np.array(encoding.offsets, np.int64).reshape(-1, 2) if text.counted else None,
        )
        for text, encoding in zip(texts, encodings)
    ]


def _as_bytes(text: Text) -> Encoded:
    tokens = np.frombuffer(text.content.encode(), np.uint8).astype(np.int64)
    if not text.counted:
        return Encoded(tokens, None)
    ends = np.cumsum(tokens >> 6 != 0b10)  # In UTF-8, such a byte continues a character.
    return Encoded(tokens, np.stack([ends - 1, ends], axis=1))
