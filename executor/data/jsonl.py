"""Turns a line of JSON Lines into samples: `messages`, `prompt` with `completion`, or `text`."""

import json
import reprlib
from typing import Any

from pipeloom.executor.data.chat import chat_texts
from pipeloom.executor.data.encoder import Encoder, Message, Text
from pipeloom.simulator.base.errors import InputError, suggest

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


def texts_of_line(line: str, encoder: Encoder) -> list[Text]:
    """Return no sample for a line in which nothing counts. Any other key is left unread."""
    record = {key: value for key, value in _parse(line).items() if value is not None}
    if "messages" in record:
        texts = _conversation(record, _messages(record, "messages"), 0, encoder)
    elif "prompt" in record and "completion" in record:
        texts = _completion(record, encoder)
    elif "text" in record:
        texts = [Text(text)] if (text := _string(record, "text")).strip() else []
    else:
        raise InputError(
            "needs `messages`, `prompt` with `completion`, or `text`, but has "
            f"{', '.join(map(reprlib.repr, list(record)[:8])) or 'no key with a value'}."
        )
    try:
        for each in texts:
            each.content.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"holds {error.object[error.start]!a}, half of a character.") from None
    return texts


def _parse(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        raise InputError(f"{problem}. Each line should be one whole object.") from None
    except (ValueError, RecursionError):
        raise InputError("its JSON is nested too deeply, or has too long a number.") from None
    if not isinstance(record, dict):
        raise InputError(f"should be a JSON object, not {reprlib.repr(record)}.")
    return record


def _string(record: dict[str, Any], key: str) -> str:
    if not isinstance(value := record[key], str):
        raise InputError(f"`{key}` should be a string, not {reprlib.repr(value)}.")
    return value


def _completion(record: dict[str, Any], encoder: Encoder) -> list[Text]:
    if isinstance(record["prompt"], list):
        asked, answered = _messages(record, "prompt"), _messages(record, "completion")
        return _conversation(record, [*asked, *answered], len(asked), encoder)
    prompt, completion = _string(record, "prompt"), _string(record, "completion")
    whole = prompt + completion
    return [Text(whole, [(len(prompt), len(whole))])] if completion else []


def _conversation(
    record: dict[str, Any], messages: list[Message], first: int, encoder: Encoder
) -> list[Text]:
    variables = _embedded(record.get("chat_template_kwargs", {}), dict, "`chat_template_kwargs`")
    if record.get("tools"):
        variables = variables | {"tools": _embedded(record["tools"], list, "`tools`")}
    return chat_texts(encoder, messages, first, variables)


def _messages(record: dict[str, Any], key: str) -> list[Message]:
    if not isinstance(listed := record[key], list) or not listed:
        raise InputError(f"`{key}` should be a list of messages, not {reprlib.repr(listed)}.")
    return [_message(each, f"message {number}") for number, each in enumerate(listed, 1)]


def _message(given: object, name: str) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InputError(f"{name} should have a `role` and a `content`: {reprlib.repr(given)}.")
    # Tables that are exported as JSON give every message every key, most of them null.
    message = {key: value for key, value in given.items() if value is not None}
    if (role := message["role"].strip().lower()) not in _ROLES:
        raise InputError(f"{name} has the role {reprlib.repr(role)}. {suggest(role, _ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"the `weight` of {name} should be 0 or 1.")
    if calls := message.pop("tool_calls", None):
        listed = _embedded(calls, list, f"the `tool_calls` of {name}")
        message = {"content": ""} | message | {"tool_calls": [_call(c, name) for c in listed]}
    return message | {"role": role, "content": _content(message.get("content"), name)}


def _content(content: object, name: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if all(isinstance(part, str) for part in parts):
            return "".join(map(str, parts))
    raise InputError(f"the `content` of {name} should be text, not {reprlib.repr(content)}.")


def _call(call: object, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict)):
        raise InputError(f"a tool call of {name} should be an object.")
    if not isinstance(function.get("name"), str):
        raise InputError(f"a tool call of {name} has no `name`.")
    arguments = _embedded(function.get("arguments") or {}, dict, f"the `arguments` in {name}")
    return call | {"function": function | {"arguments": arguments}}


def _embedded(value: Any, kind: type, name: str) -> Any:
    """OpenAI's format keeps some values as JSON in a string, where templates take the value."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise InputError(f"{name} should be a JSON {'list' if kind is list else 'object'}.")
    return value
