"""The shell's arithmetic and tests, on words that are already expanded. None means unknown."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

Truth = bool | None

_MAX_CHARS = 200
_MAX_TEST_WORDS = 100
_ARITHMETIC = re.compile(r"(?:[A-Za-z_]\w*+|[0-9]++\b|[-+*/%()<>\s]|[=!]=|(?<=[<>])=|&&|\|\|)++")


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)  # The shell rounds toward zero.


_OPERATORS: dict[type, Callable[[Any, Any], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda a, b: a - b * _quotient(a, b),
    ast.Pow: lambda a, b: a ** range(64)[b],
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}


def arithmetic(text: str, variables: Mapping[str, str]) -> int | None:
    def value(node: ast.expr) -> int:
        match node:
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                result = int(_OPERATORS[type(sign)](value(left), value(right)))
                if result.bit_length() > 63:
                    raise OverflowError
                return result
            case ast.BoolOp(sign, operands):
                return int((all if isinstance(sign, ast.And) else any)(map(value, operands)))
        number = ast.unparse(node)
        return int(variables.get(number, number)[:_MAX_CHARS])

    if len(text) > _MAX_CHARS or not _ARITHMETIC.fullmatch(text):
        return None
    python = " ".join(text.replace("&&", " and ").replace("||", " or ").split())
    try:
        return value(ast.parse(python, mode="eval").body)
    except (SyntaxError, ValueError, LookupError, ArithmeticError):
        return None


def any_of(truths: Iterable[Truth]) -> Truth:
    found = set(truths)
    return True if True in found else None if None in found else False


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def matches(word: str, pattern: str) -> Truth:
    return fnmatchcase(word, pattern) if len(pattern) <= _MAX_CHARS else None


def evaluate_test(words: Sequence[str | None], exists: Callable[[str], bool]) -> Truth:
    """Evaluate what stands between the brackets of `[ ]` or `[[ ]]`."""
    if len(words) > _MAX_TEST_WORDS:
        return None
    for signs, is_or in ((("||", "-o"), True), (("&&", "-a"), False)):
        depth = 0
        for at, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in signs and not depth and 0 < at < len(words) - 1:
                sides = [evaluate_test(side, exists) for side in (words[:at], words[at + 1 :])]
                return any_of(sides) if is_or else negated(any_of(map(negated, sides)))
    match words:
        case ["!", _, *_]:
            return negated(evaluate_test(words[1:], exists))
        case ["(", *inner, ")"]:
            return evaluate_test(inner, exists)
    return _simple_test(words, exists)


def _simple_test(words: Sequence[str | None], exists: Callable[[str], bool]) -> Truth:
    match words:
        case [str(word)] | ["-n", str(word)]:
            return word != ""
        case ["-z", str(word)]:
            return word == ""
        case ["-f" | "-e" | "-r", str(path)]:  # The job's machine may have what this one lacks.
            return exists(path) or None
        case [str(left), "=" | "==", str(right)]:
            return matches(left, right)
        case [str(left), "!=", str(right)]:
            return negated(matches(left, right))
        case [str(left), str(sign), str(right)] if sign in _COMPARISONS:
            number = arithmetic(f"{left or 0} {_COMPARISONS[sign]} {right or 0}", {})
            return None if number is None else bool(number)
    return None
