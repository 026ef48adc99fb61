"""A script's variables, and the expansion of its words.

A value that is unknown without running, such as `$(a command)` or an unset variable, marks its
word with the name of what it depends on.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from pipeloom.simulator.base.errors import LimitError
from pipeloom.simulator.base.limits import MAX_NESTING, MIB
from pipeloom.simulator.formats.shell_logic import arithmetic
from pipeloom.simulator.formats.shell_syntax import outermost

if TYPE_CHECKING:
    from tree_sitter import Node

MARK = "\0"  # Put on both sides of the name that an unknown value depends on.
EXPANDED = {"string", "raw_string", "expansion", "arithmetic_expansion", "command_substitution"}

_MAX_EXPANDED_CHARS = 4 * MIB  # `A=$A$A` doubles with every line.
_MARKED = re.compile(f"{MARK}([^{MARK}]*){MARK}")
# What the tree leaves as plain text: escapes, `$NAME` and backquotes.
_UNQUOTED = re.compile(r"\$(?:\w+|[@*#?!$])|`[^`]*`|\\.", re.DOTALL)
_QUOTED = re.compile(r'\$(?:\w+|[@*#?!$])|`[^`]*`|\\[\n"$`\\]')
_PARAMETER = re.compile(r"\$\{(\w+|[@*])(?:\[([^\]]*)\])?(?:(:?[-=+?])|(,,|\^\^)?\})")
_SUM = re.compile(r"(?:\$\(|`) *(?:expr ([^`]*)|echo ([^|]*)\| *bc *)[)`]")
_BRACED = re.compile(r"\$\{?(\w+)\}?")


def split_words(text: str) -> list[str]:
    """Split as the shell would on a second reading, as under `eval` or `sh -c`."""
    return [word.strip("'\"") for word in text.split() if word != "\\"]


def marked(name: str) -> str:
    return MARK + "".join(name.replace(MARK, "").split())[:60] + MARK


def unknown_in(word: str) -> str | None:
    """Return what a word depends on that the script does not set, such as `$TP`."""
    return match[1] if (match := _MARKED.search(word)) else None


def without_marks(word: str) -> str:
    return _MARKED.sub("", word)


class Variables:
    """An array is its words, joined. Changes can be undone, to evaluate another branch."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.values = dict(environment)
        self.used: set[str] = set()  # Those that something expands after their last assignment.
        self._earlier: list[dict[str, str | None]] = []
        self._expanded_chars = 0

    def read(self, name: str) -> str:
        self.used.add(name)
        return self.counted(self.values.get(name, marked(f"${name}")))

    def assign(self, name: str, value: str | None) -> None:
        if self._earlier:
            self._earlier[-1].setdefault(name, self.values.get(name))
        self._store(name, value)
        self.used.discard(name)

    def begin(self) -> None:
        self._earlier.append({})

    def undo(self) -> dict[str, str | None]:
        """Take back the changes since `begin`, and return them."""
        earlier = self._earlier.pop()
        changes = {name: self.values.get(name) for name in earlier}
        for name, value in earlier.items():
            self._store(name, value)
        return changes

    def merge(self, branches: Sequence[Mapping[str, str | None]]) -> None:
        """Apply the changes of branches of which one runs. Where they differ, mark the words."""
        for name in dict.fromkeys(name for branch in branches for name in branch):
            values = [branch.get(name, self.values.get(name)) for branch in branches]
            if len(set(values)) == 1:
                self.assign(name, values[0])
                continue
            options = [dict.fromkeys(_with_values(self.counted(value or ""))) for value in values]
            words = [
                word if MARK in word or all(o in each for each in options) else word + mark
                for mark in [marked(f"${name}")]
                for o in dict.fromkeys(option for each in options for option in each)
                for word in o.split()
            ]
            self.assign(name, " ".join(words))

    def counted(self, text: str) -> str:
        self._expanded_chars += len(text) + 1
        if self._expanded_chars > _MAX_EXPANDED_CHARS:
            raise LimitError(f"the script expands past {_MAX_EXPANDED_CHARS // MIB} MiB.")
        return text

    def _store(self, name: str, value: str | None) -> None:
        if value is None:
            self.values.pop(name, None)
        else:
            self.values[name] = self.counted(value)


def _with_values(text: str) -> list[str]:
    """Split before each flag, so that a flag stays with its values."""
    return re.split(r" (?=--)", " ".join(text.split()))


class Expander:
    """Expands the nodes of one file's syntax tree."""

    def __init__(self, text: str, variables: Variables) -> None:
        self.text = text
        self._variables = variables

    def typed(self, node: Node) -> str:
        return self.text[node.start_byte : node.end_byte]

    def words(self, nodes: Sequence[Node]) -> Iterator[tuple[str, str]]:
        """Yield each word expanded, and as it was typed. Nodes that touch are one word."""
        words: list[list[Node]] = []
        for node in (node for node in nodes if node.type != "comment"):
            if words and self.text[words[-1][-1].end_byte : node.start_byte] in ("", "\\\n"):
                words[-1].append(node)
            else:
                words.append([node])
        for parts in words:
            start, end = parts[0].start_byte, parts[-1].end_byte
            yield self.expand(parts, start, end), self.text[start:end]

    def line(self, nodes: Sequence[Node]) -> str:
        expanded, before = [], ""
        for text, typed in self.words(nodes):
            is_value = before.startswith("--") and not text.lstrip().startswith("-")
            # A quoted value stays one word, whatever it holds.
            is_whole = is_value and typed.startswith(("'", '"'))
            expanded.append("_".join(text.split()) if is_whole else text)
            before = typed
        return " ".join(expanded)

    def expand(
        self, nodes: Sequence[Node], start: int, end: int, depth: int = 0, quoted: bool = False
    ) -> str:
        """Expand the text from `start` to `end`, in which `nodes` lie."""
        if depth > MAX_NESTING:
            raise LimitError(f"the script nests deeper than the limit of {MAX_NESTING}.")
        plain, pieces = _QUOTED if quoted else _UNQUOTED, []
        for node in outermost(nodes, EXPANDED):
            # In a string, the grammar counts leading spaces as part of the node.
            typed = self.typed(node).lstrip()
            if node.end_byte <= start:  # In an array's subscript.
                continue
            pieces.append(plain.sub(self._plain, self.text[start : node.end_byte - len(typed)]))
            pieces.append(self._variables.counted(self._expansion(node, typed, depth + 1)))
            start = node.end_byte
        return "".join(pieces) + plain.sub(self._plain, self.text[start:end])

    def simple(self, text: str) -> str:
        """Expand text that the tree has no nodes for: `$NAME` and `${NAME}`, without quotes."""
        return _BRACED.sub(lambda m: self._variables.read(m[1]), re.sub(r"""["'\\]""", "", text))

    def _expansion(self, node: Node, typed: str, depth: int) -> str:
        parts, end = node.children, node.end_byte
        start = end - len(typed)
        if node.type == "raw_string":
            return typed[1:-1]
        if node.type == "string":
            return self.expand(parts, start + 1, end - 1, depth, quoted=True)
        if typed.startswith("$(("):
            return self._number(self.expand(parts, start + 3, end - 2, depth))
        if not (parameter := _PARAMETER.match(typed)):
            return self._output(typed)
        name, index, sign, case = parameter.groups()
        value = self._element(name, index)
        if not sign or "?" in sign:
            recased = value.lower() if case == ",," else value.upper()
            return recased if case and MARK not in value else value
        is_set = value != marked(f"${name}") and (value != "" or ":" not in sign)
        if "+" not in sign and is_set:
            return value
        other = self.expand(parts, start + parameter.end(), end - 1, depth)
        if "=" in sign:
            self._variables.assign(name, other)
        if "+" in sign and (cause := unknown_in(value)):
            return " ".join(word + marked(cause) for word in other.split())
        return other if "+" not in sign or is_set else ""

    def _element(self, name: str, index: str | None) -> str:
        if index in (None, "@", "*"):
            return self._variables.read(name)
        index = self.simple(index or "")
        if (element := f"{name}[{index}]") in self._variables.values:
            return self._variables.read(element)
        words = self._variables.read(name).split()
        if keyed := [word for word in words if word.startswith(f"[{index}]=")]:
            return keyed[-1].partition("]=")[2]
        at = arithmetic(index, self._variables.values)
        is_known = at is not None and 0 <= at < len(words) and MARK not in "".join(words)
        return words[at or 0] if is_known else marked(unknown_in(index) or f"${element}")

    def _plain(self, match: re.Match[str]) -> str:
        text = match[0]
        if text[0] == "\\":
            return text[1].strip("\n")
        return self._variables.read(text[1:]) if text[0] == "$" else self._output(text)

    def _output(self, command: str) -> str:
        """Of what commands print, only the sums of `expr` and `bc` are known."""
        if command.startswith("`#"):
            return ""
        found = _SUM.fullmatch(command)
        return self._number(self.simple(found[1] or found[2] or "")) if found else marked(command)

    def _number(self, text: str) -> str:
        number = arithmetic(text, self._variables.values)
        return marked(unknown_in(text) or f"$(({text}))") if number is None else str(number)
