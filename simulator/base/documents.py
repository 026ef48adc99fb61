"""YAML, JSON and TOML as plain dicts and lists. Duplicate keys and oversized input are refused."""

import io
import json
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.base.limits import (
    MAX_FILE_BYTES,
    MAX_HANDWRITTEN_BYTES,
    MAX_JSON,
    MAX_NESTING,
    MAX_SETTINGS_BYTES,
    JsonLimit,
)
from pipeloom.simulator.base.parser_limits import (
    check_digits,
    check_json_size,
    check_toml_keys,
    check_yaml_expansion,
    too_deep,
    too_many_digits,
)
from pipeloom.simulator.base.text import StrPath, check_size, read_text

_FORMATS = {".json": "json", ".toml": "toml", ".yaml": "yaml", ".yml": "yaml"}
_SURROGATE_ESCAPE = re.compile(r"\\(?:u|U0000)[dD][89a-fA-F]")


def read_document(path: StrPath, limit: JsonLimit = MAX_JSON) -> Any:
    return parse_document(read_document_text(path), str(path), limit)


def read_settings(path: StrPath) -> Any:
    """Like `read_document`, with the smaller size limit of a settings file."""
    text = read_document_text(path)
    check_size(len(text), MAX_SETTINGS_BYTES, str(path))
    return parse_document(text, str(path))


def read_document_text(path: StrPath) -> str:
    handwritten = format_of(path) in ("yaml", "toml")
    return read_text(path, MAX_HANDWRITTEN_BYTES if handwritten else MAX_FILE_BYTES)


def parse_document(text: str, name: str, limit: JsonLimit = MAX_JSON) -> Any:
    """Return a file's content. The name's ending picks the format; YAML is the fallback."""
    if not text or text.isspace():
        raise InputError(f"{name}: the file is empty. Give it keys with values.")
    named = format_of(name)
    if named == "toml":
        return parse_toml(text, name)
    if named == "json" or (len(text) > MAX_HANDWRITTEN_BYTES and text[0] in "{["):
        return parse_json(text, name, limit=limit)
    return parse_yaml(text, name)


def format_of(path: StrPath) -> str | None:
    return _FORMATS.get(Path(str(path).lower().removesuffix(".gz")).suffix)


@gc_paused()
def parse_json(
    text: str, source: str, machine_written: bool = False, limit: JsonLimit = MAX_JSON
) -> Any:
    """Duplicate keys are refused, unless the text is another program's output."""

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{source}: '{key}' is given twice. Keep one.", key)
        return mapping

    check_json_size(text, source, limit)
    try:
        document = json.loads(
            text, object_pairs_hook=None if machine_written else without_duplicates
        )
    except RecursionError:
        raise too_deep(source) from None
    except json.JSONDecodeError as error:
        problem = f"not valid JSON: {error.msg}{_excerpt(text, error.pos)}"
        raise InputError(f"{source}, line {error.lineno}: {problem}.") from None
    except InputError:
        raise
    except ValueError:
        raise too_many_digits(source) from None
    return _check_characters(_check_nesting(document, source), text, source)


def parse_toml(text: str, source: str) -> Any:
    check_size(len(text), MAX_HANDWRITTEN_BYTES, source)
    check_digits(text, source)
    check_toml_keys(text, source)
    try:
        return _check_nesting(tomllib.loads(text), source)
    except RecursionError:
        raise too_deep(source) from None
    except InputError:
        raise
    except ValueError as error:
        hint = " A key is given twice; keep one." if "overwrite" in str(error) else ""
        raise InputError(f"{source}: not valid TOML: {error}.{hint}") from None


def parse_yaml(text: str, source: str) -> Any:
    # Imported here because a scenario made of flags needs no parser.
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    check_size(len(text), MAX_HANDWRITTEN_BYTES, source)
    check_digits(text, source)
    try:
        check_yaml_expansion(YAML(typ="safe", pure=True).parse(text), source)
        document = _check_nesting(YAML(typ="safe", pure=True).load(text), source)
        return _check_characters(document, text, source)
    except MarkedYAMLError as error:
        problem = str(error.problem).split(" with value")[0]
        mark = error.problem_mark
        hint = ". Keep one" if "duplicate key" in problem else _excerpt(text, mark.index)
        problem = f"not valid YAML: {problem}{hint}"
        raise InputError(f"{source}, line {mark.line + 1}: {problem}.") from None
    except RecursionError:
        raise too_deep(source) from None
    except InputError:
        raise
    # A value that its tag cannot hold, such as `!!int x`, escapes the parser as a built-in error.
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise InputError(f"{source}: not valid YAML: {error}.") from None


def format_yaml(document: object, version: tuple[int, int] | None = None) -> str:
    """Return YAML in the mapping's own order, with each innermost collection on one line."""
    from ruamel.yaml import YAML

    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.default_flow_style, yaml.version = None, version
    yaml.dump(document, text)
    return text.getvalue()


def _excerpt(text: str, index: int) -> str:
    """Quote the place, with escapes, since a tab or a no-break space looks like a space."""
    return f", near {text[max(0, index - 24) : index + 12]!a}"


def _check_nesting(document: Any, source: str) -> Any:
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    if level:
        raise too_deep(source)
    return document


def _check_characters(document: Any, text: str, source: str) -> Any:
    """An escape can spell half of a surrogate pair, which no later message or file could hold."""
    if _SURROGATE_ESCAPE.search(text):
        try:
            json.dumps(document, ensure_ascii=False, default=str, skipkeys=True).encode()
        except UnicodeEncodeError as error:
            escape = ascii(error.object[error.start]).strip("'")
            raise InputError(f"{source}: {escape} is not a Unicode character.") from None
    return document
