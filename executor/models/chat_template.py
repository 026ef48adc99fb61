"""A model's chat template, which `transformers` finds and applies."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from pipeloom.executor.models.pretrained import PretrainedFiles
from pipeloom.executor.models.tokenizer import TOKENIZER_FILE
from pipeloom.simulator.base.errors import InputError

# The files from which `transformers` makes the tokenizer and its template.
TEMPLATE_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)


class ChatTemplate:
    def __init__(self, source: PretrainedFiles | None) -> None:
        if source is None or not source.find("tokenizer_config.json", "chat_template.jinja"):
            raise _no_template(source.name if source else "this model")
        if not source.find(TOKENIZER_FILE):
            raise InputError(f"{source.name} has no {TOKENIZER_FILE}.", "model")
        try:
            import transformers
        except ImportError:
            raise InputError(
                "a chat template needs transformers: pip install 'pipeloom[hf]'.", "model"
            ) from None
        try:
            with warnings.catch_warnings(action="ignore"):
                self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                    str(source.folder or source.name), trust_remote_code=False
                )
            self.tokenizer: tokenizers.Tokenizer = self._tokenizer.backend_tokenizer
        except Exception as error:  # The library raises nothing more specific.
            problem = f"{source.name}: transformers cannot load its tokenizer: {error}"
            raise InputError(problem, "model") from None
        if not self._tokenizer.chat_template:
            raise _no_template(source.name)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.end_tokens: frozenset[int] = frozenset({self._tokenizer.eos_token_id} - {None})

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        generation_prompt: bool,
        variables: Mapping[str, Any],
    ) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(messages),
                chat_template=None,  # So that no variable from a data file can replace it.
                tokenize=False,
                add_generation_prompt=generation_prompt,
                **variables,
            )
        except Exception as error:  # A template may raise anything.
            problem = str(error).rstrip(".")
            raise InputError(f"the chat template refuses these messages: {problem}.") from None
        return text

    def prompt_tokens(self, prompt: str, system: str | None) -> list[int]:
        """Return the tokens after which the model answers a user's one message."""
        turns = [("system", system), ("user", prompt)]
        messages = [{"role": role, "content": text} for role, text in turns if text is not None]
        text = self.render(messages, True, {})
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)


def _no_template(name: str) -> InputError:
    return InputError(
        f"{name} has no chat template, which messages need. Use a chat model, or a folder with a "
        "tokenizer and a chat_template.jinja; or give the text itself, as prompt and completion.",
        "model",
    )
