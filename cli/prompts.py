"""Prompts from a file, and their continuations as they arrive."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TextIO

from pipeloom.simulator.base.documents import parse_json
from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import MAX_PROMPT_LINES
from pipeloom.simulator.base.text import read_text

_UNFINISHED_CHARACTER = "\ufffd"


def read_prompts(path: Path) -> list[str]:
    """Read one prompt a line; or JSON or JSON Lines, of strings or of objects with a `prompt`."""
    text, suffixes = read_text(path), {suffix.lower() for suffix in path.suffixes}
    if text.count("\n") > MAX_PROMPT_LINES:
        raise LimitError(f"{path}: more lines than the limit of {MAX_PROMPT_LINES:,}.")
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if ".jsonl" in suffixes:
        places = ((f"{path}, line {number}", line) for number, line in lines)
        prompts = [_prompt_in(parse_json(line, place), place) for place, line in places]
    elif ".json" in suffixes:
        entries = parse_json(text, str(path))
        if not isinstance(entries, list):
            raise InputError(f"{path}: should be a list of prompts.")
        prompts = [_prompt_in(entry, f"{path}, entry {n}") for n, entry in enumerate(entries, 1)]
    else:
        prompts = [line for _, line in lines]
    if not prompts:
        raise InputError(f"{path} holds no prompts.")
    return prompts


def _prompt_in(entry: object, place: str) -> str:
    prompt = entry.get("prompt") if isinstance(entry, dict) else entry
    if not isinstance(prompt, str):
        raise InputError(f'{place}: should be a string, or an object like {{"prompt": "..."}}.')
    return prompt


class Transcript:
    """Writes each prompt and its continuation. They are written in the prompts' order."""

    def __init__(
        self,
        out: TextIO,
        prompts: Sequence[str],
        decode: Callable[[Sequence[int]], str],
        end_tokens: Collection[int],
        max_new_tokens: int,
    ) -> None:
        self._out, self._prompts, self._decode = out, prompts, decode
        self._end_tokens, self._max_new_tokens = end_tokens, max_new_tokens
        self._tokens: list[list[int]] = [[] for _ in prompts]
        self._current = 0
        self._written = 0  # Characters of the current prompt, and of its continuation.

    def add(self, number: int, *tokens: int) -> None:
        self._tokens[number] += tokens
        while number == self._current < len(self._prompts) and self._tokens[number]:
            own = self._tokens[number]
            has_end = own[-1] in self._end_tokens
            is_done = has_end or len(own) == self._max_new_tokens
            new = self._decode(own[:-1] if has_end else own)
            # A character may take several tokens.
            new = f"{new}\n" if is_done else new.rstrip(_UNFINISHED_CHARACTER)
            text = ("\n" if number else "") + self._prompts[number] + new
            self._out.write(text[self._written :])
            self._out.flush()
            self._written = len(text)
            if not is_done:
                return
            number = self._current = number + 1
            self._written = 0
