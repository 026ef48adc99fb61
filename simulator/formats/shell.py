"""Evaluates a shell script's syntax tree to the words of its commands, and runs none of them.

Variables, arrays, `${NAME:-default}` and `$((arithmetic))` are expanded. A value that is unknown
without running, such as `$(a command)`, an unset variable or one set in an `if`, marks its word.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from pipeloom.simulator.base.errors import LimitError
from pipeloom.simulator.base.limits import KIB, MAX_NESTING, MIB
from pipeloom.simulator.formats.shell_syntax import outermost, parse

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_SCRIPT_CHARS = 256 * KIB
_MAX_EXPANDED_CHARS = 4 * MIB  # `A=$A$A` doubles with every line.
_MAX_ARITHMETIC_CHARS = 200

_MARK = "\0"  # Put on both sides of the name that an unknown value depends on.
_MARKED = re.compile(f"{_MARK}([^{_MARK}]*){_MARK}")

# The grammar's node types.
_BRANCHING = {"if", "case", "for", "while", "until"}  # The keywords.
_EXPANDED = {"string", "raw_string", "expansion", "arithmetic_expansion", "command_substitution"}
_WORDS = {"word", "number", "concatenation", "command_name", *_EXPANDED}

# What the tree leaves as plain text: escapes, `$NAME` and backquotes.
_UNQUOTED = re.compile(r"\$(?:\w+|[@*])|`[^`]*`|\\.", re.DOTALL)
_QUOTED = re.compile(r'\$(?:\w+|[@*])|`[^`]*`|\\[\n"$`\\]')
_PARAMETER = re.compile(r"\$\{(\w+)(?:\[[@*]\])?(?:(:?[-=])|\})")

_ARITHMETIC = re.compile(r"(?:[A-Za-z_]\w*+|[0-9]++\b|[-+*/%()\s])++")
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
    unparsed_lines: list[int]  # Where the parser skipped text to recover from an error.


def read_script(text: str, environment: Mapping[str, str]) -> Script:
    if len(text) > MAX_SCRIPT_CHARS:
        raise LimitError(f"the script is longer than the limit of {MAX_SCRIPT_CHARS // KIB} KiB.")
    text = re.sub(r"[^\S\n]", " ", text.replace("\r\n", "\n").replace(_MARK, ""))
    root = parse(text)
    unparsed = [error.start_point.row + 1 for error in outermost([root], {"ERROR"})]
    evaluator = _Evaluator(text, Script([], dict(environment), set(), unparsed))
    evaluator.walk(root)
    return evaluator.script


def split_words(text: str) -> list[str]:
    """Split as the shell would on a second reading, as under `eval` or `sh -c`."""
    return [word.strip("'\"") for word in text.split() if word != "\\"]


def unknown_in(word: str) -> str | None:
    """Return what a word depends on that the script does not set, such as `$TP`."""
    return match[1] if (match := _MARKED.search(word)) else None


def without_marks(word: str) -> str:
    return _MARKED.sub("", word)


class _Evaluator:
    def __init__(self, text: str, script: Script) -> None:
        self.script = script
        self._text = text
        self._expanded_chars = 0

    def walk(self, root: Node) -> None:
        """Evaluate the statements in order, with a stack, since `a && b && c` nests."""
        stack = [(root, False)]
        while stack:
            node, in_branch = stack.pop()
            inner = self._statement(node, in_branch)
            keywords = (child.end_byte for child in node.children if child.type in _BRANCHING)
            branch = 0 if in_branch else next(keywords, inf)  # Where the branch starts.
            stack += [(child, child.start_byte >= branch) for child in reversed(inner)]

    def _statement(self, node: Node, in_branch: bool) -> Sequence[Node]:
        """Evaluate a statement, and return the statements inside it that are to follow."""
        match node.type:
            case "variable_assignment":
                self._assignment(node, in_branch)
            case "command" | "test_command":
                self._command(node.children, in_branch)
            case "file_redirect" if self.script.commands:  # It holds the later arguments too.
                self.script.commands[-1] += split_words(self._line(node.children))
            case "ERROR" if all(child.type in _WORDS for child in node.named_children):
                self._command(node.children, in_branch)
            case other if other in _WORDS:  # Such as a loop's values.
                pass
            case _:
                conditions = set(node.children_by_field_name("condition"))
                return [child for child in node.named_children if child not in conditions]
        return ()

    def _command(self, parts: Sequence[Node], in_branch: bool) -> None:
        for part in parts:
            if part.type == "variable_assignment":
                self._assignment(part, in_branch)
        words = [part for part in parts if part.type != "variable_assignment"]
        self.script.commands.append(split_words(self._line(words)))

    def _assignment(self, node: Node, in_branch: bool) -> None:
        target, sign, *parts = node.children
        name, appends = self._text[target.start_byte : target.end_byte], sign.type == "+="
        if parts and parts[0].type == "array":
            value = " " + self._line(parts[0].children[1:-1])
        else:
            value = self._expand(parts, sign.end_byte, node.end_byte)
        before = self.script.variables.get(name, "")
        if in_branch:
            # `A="$A --more"` leaves the earlier words certain. `A=other` leaves none so.
            if before and value.startswith(before):
                value, appends = value.removeprefix(before), True
            words = value.split() if appends else before.split() + value.split()
            value = " " * appends + " ".join(word + _marked(f"${name}") for word in words)
        self.script.variables[name] = self._counted(before + value if appends else value)
        self.script.used.discard(name)

    def _line(self, nodes: Sequence[Node]) -> str:
        """Return the expanded words, joined. Nodes that touch are one word."""
        words: list[list[Node]] = []
        for node in (node for node in nodes if node.type != "comment"):
            if words and self._text[words[-1][-1].end_byte : node.start_byte] in ("", "\\\n"):
                words[-1].append(node)
            else:
                words.append([node])
        expanded, before = [], ""
        for parts in words:
            start, end = parts[0].start_byte, parts[-1].end_byte
            text, typed = self._expand(parts, start, end), self._text[start:end]
            is_value = before.startswith("--") and not text.lstrip().startswith("-")
            # A quoted value stays one word, whatever it holds.
            is_whole = is_value and typed.startswith(("'", '"'))
            expanded.append("_".join(text.split()) if is_whole else text)
            before = typed
        return " ".join(expanded)

    def _expand(
        self, nodes: Sequence[Node], start: int, end: int, depth: int = 0, quoted: bool = False
    ) -> str:
        """Expand the text from `start` to `end`, in which `nodes` lie."""
        if depth > MAX_NESTING:
            raise LimitError(f"the script nests deeper than the limit of {MAX_NESTING}.")
        plain, pieces = _QUOTED if quoted else _UNQUOTED, []
        for node in outermost(nodes, _EXPANDED):
            # In a string, the grammar counts leading spaces as part of the node.
            typed = self._text[node.start_byte : node.end_byte].lstrip()
            pieces.append(plain.sub(self._plain, self._text[start : node.end_byte - len(typed)]))
            pieces.append(self._counted(self._expansion(node, typed, depth + 1)))
            start = node.end_byte
        return "".join(pieces) + plain.sub(self._plain, self._text[start:end])

    def _expansion(self, node: Node, typed: str, depth: int) -> str:
        parts, end = node.children, node.end_byte
        start = end - len(typed)
        if node.type == "raw_string":
            return typed[1:-1]
        if node.type == "string":
            return self._expand(parts, start + 1, end - 1, depth, quoted=True)
        if typed.startswith("$(("):
            return self._arithmetic(self._expand(parts, start + 3, end - 2, depth))
        if not (parameter := _PARAMETER.match(typed)):
            return _marked(typed)
        value = self._variable(parameter[1])
        if parameter[2] and not self.script.variables.get(parameter[1]):
            return self._expand(parts, start + parameter.end(), end - 1, depth)
        return value

    def _plain(self, match: re.Match[str]) -> str:
        text = match[0]
        if text[0] == "\\":
            return text[1].strip("\n")
        return self._counted(self._variable(text[1:]) if text[0] == "$" else _marked(text))

    def _variable(self, name: str) -> str:
        self.script.used.add(name)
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
