"""Evaluates a shell script's syntax tree to the words of its commands, and runs none of them.

A condition that the script's own variables decide is followed. Of any other, every branch is
evaluated, and the values in which they differ are marked as unknown.
"""

from __future__ import annotations

import re
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeloom.simulator.base.errors import LimitError
from pipeloom.simulator.base.limits import KIB, MAX_NESTING
from pipeloom.simulator.base.schema import input_errors
from pipeloom.simulator.base.text import read_text
from pipeloom.simulator.formats.shell_logic import (
    Truth,
    any_of,
    arithmetic,
    evaluate_test,
    matches,
    negated,
)
from pipeloom.simulator.formats.shell_sources import Sources, sets_up_environment
from pipeloom.simulator.formats.shell_syntax import outermost, parse
from pipeloom.simulator.formats.shell_words import (
    EXPANDED,
    MARK,
    Expander,
    Variables,
    marked,
    without_marks,
)
from pipeloom.simulator.formats.shell_words import split_words as split_words
from pipeloom.simulator.formats.shell_words import unknown_in as unknown_in

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_SCRIPT_CHARS = 256 * KIB  # With the files that it reads.
_MAX_CPU_S = 5.0  # Loops and calls multiply the statements.

# The grammar's node types.
_BRANCHING = {"if", "case", "for", "while", "until"}  # The keywords.
_WORDS = {"word", "number", "concatenation", "command_name", *EXPANDED}
_EXPRESSIONS = {"binary_expression", "unary_expression", "parenthesized_expression"}

_COUNTER = re.compile(r"\s*(\w+)\s*(?:([-+*/]?)=(?!=)(.*)|([-+])\4)\s*", re.DOTALL)
_UNSET = re.compile(f"{MARK}(\\$(?:\\w+|[#@*])){MARK}")

# A step yields the steps inside it, and is sent their results. Statements nest too deeply to
# recurse: `a && b && c` does.
Step = Generator["Step", Any, Any]
Arm = tuple[Truth, Sequence["Node"]]  # A condition, and the statements that it guards.


class Script(NamedTuple):
    commands: list[list[str]]
    variables: dict[str, str]  # As they stand at the end. An array is its words, joined.
    used: set[str]  # The variables that something else in the script expands.
    unparsed_lines: list[int]  # Where the parser skipped text to recover from an error.
    missing: dict[str, bool]  # The files not found for `source`, and whether each is surely read.
    assumed: list[str]  # The variables that conditions took as empty.


def read_script(
    text: str,
    environment: Mapping[str, str],
    sources: Sources | None = None,
    assume_unset: bool = False,
) -> Script:
    """With `assume_unset`, conditions take the variables that the script does not set as empty."""
    evaluator = _Evaluator(environment, sources or Sources(), assume_unset)
    stack, result = [evaluator.program(text)], None
    deadline_s = time.thread_time() + _MAX_CPU_S
    while stack:
        if time.thread_time() > deadline_s:
            raise LimitError(f"the script takes over the limit of {_MAX_CPU_S:g} s to evaluate.")
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as finished:
            stack.pop()
            result = finished.value
    return evaluator.script


class _Evaluator:
    def __init__(self, environment: Mapping[str, str], sources: Sources, assume: bool) -> None:
        self._variables = variables = Variables(environment)
        self.script = Script([], variables.values, variables.used, [], {}, [])
        self._sources, self._assume = sources, assume
        self._words, self._folder = Expander("", variables), sources.folder
        self._functions: dict[str, tuple[Expander, Node]] = {}
        self._called: set[str] = set()
        self._left: str | None = None  # `exit` or `return`, until it has taken effect.
        self._chars = self._calls = self._undecided = 0

    def program(self, text: str) -> Step:
        self._words, root = self._parse(text)
        self.script.unparsed_lines.extend(
            error.start_point.row + 1 for error in outermost([root], {"ERROR"})
        )
        yield self._statement(root)
        # A pasted function may hold the launch, without the line that calls it.
        for words, body in [] if self._called else list(self._functions.values()):
            self._left = None
            yield self._apart(self._call(words, body, []))

    def _parse(self, text: str) -> tuple[Expander, Node]:
        self._chars += len(text)
        if self._chars > MAX_SCRIPT_CHARS:
            limit = MAX_SCRIPT_CHARS // KIB
            raise LimitError(f"the script is longer than the limit of {limit} KiB.")
        text = re.sub(r"[^\S\n]", " ", text.replace("\r\n", "\n").replace(MARK, ""))
        return Expander(text, self._variables), parse(text)

    def _block(self, nodes: Iterable[Node]) -> Step:
        """Return whether the last statement succeeds."""
        truth: Truth = None
        for node in nodes:
            if node.is_named and node.type != "comment" and not self._left:
                result = yield self._statement(node)
                truth = truth if node.type == "file_redirect" else result
        return truth

    def _statement(self, node: Node) -> Step:
        parts = node.children
        match node.type:
            case "variable_assignment":
                self._assignment(node)
                return True
            case "command" | "unset_command":
                return (yield self._command(parts))
            case "test_command" | "compound_statement" if parts[0].type == "((":
                return self._calculate(self._words.simple(self._words.typed(node)[2:-2]))
            case "test_command":
                return self._test(parts[1:-1], node)
            case "function_definition" if name := node.child_by_field_name("name"):
                self._functions[self._words.typed(name)] = self._words, parts[-1]
            case "subshell":
                yield self._apart(self._block(parts))
            case "file_redirect" if self.script.commands:  # It holds the later arguments too.
                self.script.commands[-1] += split_words(self._words.line(parts))
            case "ERROR" if all(child.type in _WORDS for child in node.named_children):
                yield self._command(parts)
            case other if other not in _WORDS:
                return (yield self._compound(node))
        return None

    def _compound(self, node: Node) -> Step:
        parts = node.children
        match node.type:
            case "negated_command":
                return negated((yield self._block(parts)))
            case "list":
                truth = yield self._block(parts[:1])
                goes_on = truth if any(part.type == "&&" for part in parts) else negated(truth)
                last = yield self._choose([(goes_on, parts[1:])])
                return last if goes_on else truth
            case "if_statement":
                yield self._if(parts)
            case "case_statement":
                yield self._choose(self._cases(node))
            case "for_statement":
                yield self._for(node)
            case "while_statement" | "c_style_for_statement":
                truth = yield self._block(node.children_by_field_name("condition")[-1:])
                skipped = truth is (parts[0].type == "until")
                yield self._choose([(False if skipped else None, parts[-1:])])
            case "ERROR":
                at = next((n for n, part in enumerate(parts) if part.type in _BRANCHING), None)
                yield self._block(parts[:at])
                yield self._choose([(None, [] if at is None else parts[at:])])
            case _:
                return (yield self._block(parts))
        return None

    def _choose(self, arms: Iterable[Arm]) -> Step:
        """Evaluate the first arm whose condition holds, or all that may be that one."""
        possible = []
        for truth, body in arms:
            possible += [] if truth is False else [body]
            if truth:
                break
        else:
            possible.append([])
        if len(possible) == 1 or self._left:
            return (yield self._block(possible[0]))
        outcomes = []
        self._undecided += 1
        for body in possible:
            outcomes.append((yield self._apart(self._block(body))))
        self._undecided -= 1
        # The run that is asked about has not left by `exit`.
        staying = [changes for changes, left in outcomes if left != "exit"]
        self._variables.merge(staying or [changes for changes, _ in outcomes])
        return None

    def _apart(self, step: Step) -> Step:
        """Return a step's changes to the variables, without making them, and how it left."""
        self._variables.begin()
        yield step
        left, self._left = self._left, None
        return self._variables.undo(), left

    def _if(self, parts: Sequence[Node]) -> Step:
        later = [part for part in parts if part.type in ("elif_clause", "else_clause")]
        arms: list[Arm] = []
        for clause in ([p for p in parts if p not in later], *(each.children for each in later)):
            then = next((at for at, part in enumerate(clause) if part.type == "then"), 0)
            truth = (yield self._block(clause[:then])) if then else True
            arms.append((truth, clause[then:]))
            if truth:
                break
        yield self._choose(arms)

    def _cases(self, node: Node) -> Iterator[Arm]:
        [word, *_] = [*self._known(node.children_by_field_name("value")), None]
        for item in (child for child in node.children if child.type == "case_item"):
            parts = item.children
            end = next((at for at, part in enumerate(parts) if part.type == ")"), 0)
            typed = self._words.text[item.start_byte : parts[end].start_byte].lstrip("(")
            patterns = [self._words.simple(each.strip()) for each in typed.split("|")]
            truths = (
                each == "*" or (None if word is None or MARK in each else matches(word, each))
                for each in patterns
            )
            yield any_of(truths), parts[end:]

    def _for(self, node: Node) -> Step:
        name, body = self._words.typed(node.children[1]), node.children[-1:]
        values = self._words.line(node.children_by_field_name("value"))
        jumps = re.search(r"\b(break|continue)\b", self._words.typed(body[0]))
        if jumps or not values or re.search(f"[{MARK}*?{{]", values):
            self._variables.assign(name, marked(f"${name}"))
            yield self._choose([(None, body)])
            return
        for value in values.split():
            self._variables.assign(name, value)
            yield self._block(body)

    def _command(self, parts: Sequence[Node]) -> Step:
        nodes = [part for part in parts if part.type != "variable_assignment"]
        words = split_words(self._words.line(nodes))
        for part in parts:
            if part.type == "variable_assignment":
                self._assignment(part)
        match words:
            case ["true" | ":" | "false" as name, *_]:
                return name != "false"
            case ["test", *_]:
                return self._test(nodes[1:], nodes[0].parent)
            case ["exit" | "return" as name, *status]:
                # A check that surely fails is for something that the user has yet to fill in.
                is_check = self.script.assumed or (
                    status not in ([], ["0"]) and not self._undecided
                )
                self._left = None if name == "exit" and is_check else name
            case ["source" | ".", path, *arguments]:
                yield self._source(path, arguments)
            case ["let", *sums]:
                self._calculate(" ".join(sums))
            case ["unset" | "read" as name, *names]:
                for each in names:
                    self._variables.assign(each, "" if name == "unset" else None)
            case ["shift", *_]:
                self._set_arguments([])
            case [name, *arguments] if name in self._functions:
                self._called.add(name)
                yield self._call(*self._functions[name], arguments)
            case _:
                self.script.commands.append(words)
        return None

    def _call(self, words: Expander, body: Node, arguments: Sequence[str]) -> Step:
        self._calls += 1
        if self._calls > MAX_NESTING:
            raise LimitError(f"the script's calls nest deeper than the limit of {MAX_NESTING}.")
        caller, self._words = self._words, words
        outer = self._set_arguments(arguments) if arguments else {}
        yield self._statement(body)
        for name, value in outer.items():
            self._variables.assign(name, value)
        self._words, self._left = caller, None if self._left == "return" else self._left
        self._calls -= 1

    def _set_arguments(self, arguments: Sequence[str]) -> dict[str, str | None]:
        """Set `$1` and its like, and return what they were."""
        given = {str(at): word for at, word in enumerate(arguments[:9], 1)}
        given |= dict.fromkeys("@*", " ".join(arguments)) if arguments else {}
        before = {name: self._variables.values.get(name) for name in "123456789@*"}
        for name in before:
            self._variables.assign(name, given.get(name))
        return before

    def _source(self, word: str, arguments: Sequence[str]) -> Step:
        name = word.replace(MARK, "")[-200:]
        if sets_up_environment(word):
            return
        if (path := self._sources.find(word, self._folder)) is None:
            self.script.missing[name] = self.script.missing.get(name) or not self._undecided
            return
        with input_errors(name):
            words, root = self._parse(read_text(path, 4 * MAX_SCRIPT_CHARS))
        folder, self._folder = self._folder, Path(path).parent
        yield self._call(words, root, arguments)
        self._folder = folder

    def _assignment(self, node: Node) -> None:
        target, sign, *parts = node.children
        name = self._words.simple(self._words.typed(target))
        if parts and parts[0].type == "array":
            value = " " + self._words.line(parts[0].children[1:-1])
        else:
            value = self._words.expand(parts, sign.end_byte, node.end_byte)
        before = self._variables.values.get(name, "") if sign.type == "+=" else ""
        self._variables.assign(name, before + value)

    def _calculate(self, text: str) -> Truth:
        if counter := _COUNTER.fullmatch(text[:1000]):
            name, sign, value, step = counter.groups()
            text = f"{name} {sign or step} ({value or 1})" if sign or step else value
        number = arithmetic(text, self._variables.values)
        if counter:
            self._variables.assign(name, marked(f"${name}") if number is None else str(number))
        return None if number is None else bool(number)

    def _test(self, nodes: Sequence[Node], test: Node | None) -> Truth:
        flat, stack = [], [*nodes][::-1]
        while stack:
            node = stack.pop()
            if node.type in _EXPRESSIONS:
                stack += reversed(node.children)
            else:
                flat.append(node)
        if test and test.parent and self._gives_default(flat, test.parent):
            return True
        return evaluate_test(self._known(flat), self._exists)

    def _gives_default(self, nodes: Sequence[Node], guarded: Node) -> bool:
        """`[ -z "$A" ] && A=1` is another way to write `${A:=1}`."""
        typed = " ".join(map(self._words.typed, nodes[:3]))
        found = re.fullmatch(r'-z "?\$\{?(\w+)(?::?-|\+x)?\}?"?', typed)
        if not found or found[1] in self._variables.values:
            return False
        assignments = outermost([guarded], {"variable_assignment"})
        return any(self._words.typed(each.children[0]) == found[1] for each in assignments)

    def _exists(self, word: str) -> bool:
        return self._sources.find(word, self._folder) is not None

    def _known(self, nodes: Sequence[Node]) -> list[str | None]:
        """Return a condition's words, with None for those that are unknown."""
        known: list[str | None] = []
        for word, _ in self._words.words(nodes):
            if self._assume and not without_marks(word):
                self.script.assumed.extend(_UNSET.findall(word))
                word = _UNSET.sub(lambda name: "0" * (name[1] == "$#"), word)
            is_path = known[-1:] in (["-f"], ["-e"], ["-r"])  # Its start may be unknown.
            known.append(None if MARK in word and not is_path else word)
        return known
