"""Reads the words of a shell script's commands, without running any of it.

Variables, arrays, `${NAME:-default}` and `$((arithmetic))` are expanded. Whatever only a run would
tell, such as `$(a command)`, an unset variable or one set in an `if`, leaves a mark in the word.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import KIB, MAX_NESTING, MIB

MAX_SCRIPT_CHARS = 256 * KIB
_MAX_EXPANDED_CHARS = 4 * MIB  # `A=$A$A` doubles with every line.
_MAX_ARITHMETIC_CHARS = 200

_MARK = "\0"  # Put on both sides of the name that an unknown value hangs on.
_MARKED = re.compile(f"{_MARK}([^{_MARK}]*){_MARK}")
_BRACKETS = r"\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)"
_EXPANSION = rf"\${_BRACKETS}|`[^`]*+`|\$\{{(?:[^{{}}]|\{{[^{{}}]*+\}})*+\}}|\$(?:\w++|[@*])"
_DOUBLE_QUOTED = rf'"(?:\\.|{_EXPANSION}|[^"\\])*+"'
# Bars and brackets may stand inside a word, since layout strings get pasted without their quotes.
_WORD = rf"""(?:{_DOUBLE_QUOTED}|'[^']*+'|{_EXPANSION}|\\.|\([^()\s]*+\)|[^\s;()'"\\])++"""
_TOKEN = re.compile(
    rf"""\\[ \t]*+(?:\#[^\n]*+)?\n|\#[^\n]*+|(?P<array>[A-Za-z_]\w*+\+?=)\("""
    rf"""|(?P<end>[\n;)]|&&|\|\|?(?=\s))|(?P<word>{_WORD})|(?P<unclosed>['"])""",
    re.DOTALL,
)
_PART = re.compile(rf"{_DOUBLE_QUOTED}|'[^']*+'|{_EXPANSION}|\\.", re.DOTALL)
_PART_IN_QUOTES = re.compile(rf'{_EXPANSION}|\\[\n"$\\]')
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_REFERENCE = re.compile(r"(\w+)(?:\[[@*]\])?(?::?[-=](.*))?", re.DOTALL)
_ARITHMETIC = re.compile(r"(?:[A-Za-z_]\w*+|[0-9]++\b|[-+*/%()\s])++")

_OPENS, _CLOSES = ("if", "case", "for", "while", "until"), ("fi", "esac", "done")
_PREFIXES = ("export", "local", "declare", "readonly", "-a", "then", "else", "do", "{")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}


class Script(NamedTuple):
    commands: list[list[str]]
    variables: dict[str, str]  # As they stand at the end. An array is its words, joined.
    used: set[str]  # The variables that something else in the script expands.


def read_script(text: str, environment: Mapping[str, str]) -> Script:
    if len(text) > MAX_SCRIPT_CHARS:
        raise LimitError(f"the script is longer than the limit of {MAX_SCRIPT_CHARS // KIB} KiB.")
    reader = _Reader(environment)
    for words in _statements(text.replace("\r\n", "\n").replace(_MARK, "")):
        reader.take(words)
    return reader.script


def split_words(text: str) -> list[str]:
    """Split as the shell would on a second reading, as under `eval` or `sh -c`."""
    return [word.strip("'\"") for word in text.split() if word != "\\"]


def unknown_in(word: str) -> str | None:
    """Return what a word depends on that the script does not settle, such as `$TP`."""
    return match[1] if (match := _MARKED.search(word)) else None


def without_marks(word: str) -> str:
    return _MARKED.sub("", word)


def _statements(text: str) -> Iterator[list[str]]:
    """Yield each statement's unexpanded words. An array's first word is `NAME=(`."""
    words: list[str] = []
    for token in _TOKEN.finditer(text):
        in_array = bool(words) and words[0].endswith("=(")
        if token["unclosed"]:
            line = text.count("\n", 0, token.start()) + 1
            raise InputError(f"line {line}: the quote {token[0]} is never closed.")
        if token["word"]:
            words.append(token[0])
        elif token["array"] or (token["end"] and (token[0] == ")" or not in_array)):
            yield words
            words = [token[0]] if token["array"] else []
    yield words


class _Reader:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.script = Script([], dict(environment), set())
        self._open_branches = 0
        self._expanded_chars = 0

    def take(self, words: list[str]) -> None:
        if words and words[0].endswith("=("):
            name, appends = words[0].rstrip("+=("), "+" in words[0]
            self._assign(name, " " + self._line(words[1:]), appends)
            return
        for index, word in enumerate(words):
            if word in _OPENS + _CLOSES:
                self._open_branches = max(0, self._open_branches + (1 if word in _OPENS else -1))
                return
            if assignment := _ASSIGNMENT.fullmatch(word):
                self._assign(assignment[1], self._expand(assignment[3]), bool(assignment[2]))
            elif word not in _PREFIXES:
                self.script.commands.append(split_words(self._line(words[index:])))
                return

    def _assign(self, name: str, value: str, appends: bool) -> None:
        variables = self.script.variables
        before = variables.get(name, "")
        if self._open_branches:
            # `A="$A --more"` leaves the earlier words certain. `A=other` leaves none so.
            if before and value.startswith(before):
                value, appends = value.removeprefix(before), True
            words = value.split() if appends else before.split() + value.split()
            value = " " * appends + " ".join(word + _marked(f"${name}") for word in words)
        variables[name] = self._counted(before + value if appends else value)
        self.script.used.discard(name)

    def _line(self, words: list[str]) -> str:
        expanded: list[str] = []
        for before, word in zip(["", *words], words):
            text = self._expand(word)
            is_value = before.startswith("--") and not text.lstrip().startswith("-")
            # A quoted value stays one word, whatever it holds.
            expanded.append("_".join(text.split()) if is_value and word[0] in "'\"" else text)
        return " ".join(expanded)

    def _expand(self, word: str, parts: re.Pattern[str] = _PART, depth: int = 0) -> str:
        if depth > MAX_NESTING:
            raise LimitError(f"the script nests deeper than the limit of {MAX_NESTING}.")
        return parts.sub(lambda part: self._counted(self._part(part[0], depth + 1)), word)

    def _part(self, part: str, depth: int) -> str:
        if part[0] == "\\":
            return part[1].strip("\n")
        if part[0] == "'":
            return part[1:-1]
        if part[0] == '"':
            return self._expand(part[1:-1], _PART_IN_QUOTES, depth)
        if part.startswith("$(("):
            return self._arithmetic(self._expand(part[3:-2], depth=depth))
        reference = _REFERENCE.fullmatch(part[2:-1] if part[1] == "{" else part[1:])
        if part[0] == "`" or reference is None:
            return _marked(part)
        name, default = reference.groups()
        self.script.used.add(name)
        if default is not None and not self.script.variables.get(name):
            return self._expand(default, depth=depth)
        return self.script.variables.get(name, _marked(f"${name}"))

    def _arithmetic(self, text: str) -> str:
        def value(node: ast.expr) -> int:
            if isinstance(node, ast.BinOp):
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            number = ast.unparse(node)
            return int(self.script.variables.get(number, number)[:_MAX_ARITHMETIC_CHARS])

        if len(text) <= _MAX_ARITHMETIC_CHARS and _ARITHMETIC.fullmatch(text):
            try:
                return str(value(ast.parse(text.strip(), mode="eval").body))
            except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
                pass
        return _marked(unknown_in(text) or f"$(({text}))")

    def _counted(self, text: str) -> str:
        self._expanded_chars += len(text)
        if self._expanded_chars > _MAX_EXPANDED_CHARS:
            raise LimitError(f"the script expands past {_MAX_EXPANDED_CHARS // MIB} MiB.")
        return text


def _marked(name: str) -> str:
    return _MARK + "".join(name.split())[:60] + _MARK
