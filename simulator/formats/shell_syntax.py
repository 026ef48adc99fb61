"""Parses shell text with tree-sitter-bash, which is loaded on first use.

The parser sees a masked copy of the same length, so a node's text must be sliced from the original.
"""

import re
import time
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from pipeloom.simulator.base.errors import InputError, LimitError

if TYPE_CHECKING:
    from tree_sitter import Node

_MAX_PARSE_S = 3.0  # Of CPU time. Recovering from syntax errors can take quadratic time.
_MAX_PIPES = 1_000  # An unfinished pipeline takes quadratic memory, after the last read.
_CHUNK_BYTES = 256

# Each match is masked as plain word characters.
_PLAIN_TEXT = re.compile(
    # Pasted text that bash would refuse or split:
    r"(?<=[^\s$=(<>])\([^()\s$'\"`]++\)|\|++(?!\s)|(?<=[^\s|])\|(?!\|)"  # An unquoted layout.
    r"|(?<!<)<\w[^<>\n$'\"`]{0,200}+>"  # A placeholder, such as <path to data>.
    r"|(?<=\w )\([\w ,.]++\)"  # A remark (in brackets).
    r"|>(?= --)|```"  # A continuation prompt, and a Markdown fence.
    # Valid bash that the grammar misreads:
    r"|`(?:\\\n|[^`\n])*+`|`"  # `# a comment`, which would hide the next line.
    r"|\$[#?@*$!]|\$(?![({])"  # The last variable in $A$B/$C, which would lose its $.
    r"|[^\t\n -~]"  # Offsets count bytes.
)
_FLAG = re.compile(r"(?<!\S)--(?=\w)")  # The grammar may take it for an operator or an assignment.
_LOOSE_CONTINUATION = re.compile(r"(?<!\S)\\[ \t]*+#[^\n]*+\n|\\[ \t]++\n")
_UNOPENED = re.compile(r"\A((?:[^()\n]*+\n)*+ *+)\)")  # A paste that starts inside an array.
_HEREDOC = re.compile(r"(?<!<)<<-?(?= *+['\"\\]?[A-Za-z_])")  # Its body may be the job's script.


def parse(text: str) -> "Node":
    """Return the syntax tree. It may hold ERROR nodes, since a pasted fragment may be partial."""
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    source = _masked(text).encode() + b"\n"
    if source.replace(b"||", b"").count(b"|") > _MAX_PIPES:
        raise LimitError(f"the script has more pipes than the limit of {_MAX_PIPES:,}.")
    deadline_s = time.thread_time() + _MAX_PARSE_S

    def read(offset: int, _: object) -> bytes:
        return source[offset : offset + _CHUNK_BYTES] if time.thread_time() < deadline_s else b""

    root = Parser(Language(tree_sitter_bash.language())).parse(read).root_node
    if time.thread_time() >= deadline_s:
        raise LimitError(f"the script takes over {_MAX_PARSE_S:g} s to parse. Try `bash -n` on it.")
    _check_quotes(root, text)
    return root


def outermost(nodes: Iterable["Node"], types: Collection[str]) -> Iterator["Node"]:
    """Yield the nodes of these types in source order, without looking inside them."""
    stack = [*nodes][::-1]
    while stack:
        node = stack.pop()
        if node.type in types:
            yield node
        else:
            stack += reversed(node.children)


def _masked(text: str) -> str:
    text = _FLAG.sub("..", _PLAIN_TEXT.sub(lambda match: "_" * len(match[0]), text))
    text = _LOOSE_CONTINUATION.sub(lambda match: "\\\n".rjust(len(match[0])), text)
    text = _UNOPENED.sub(r"\1 ", text)
    return _HEREDOC.sub(lambda match: "<".ljust(len(match[0])), text)


def _check_quotes(root: "Node", text: str) -> None:
    stack = [root]
    while stack:
        node = stack.pop()
        if node.is_error or node.type == "string":
            for part in node.children or [node]:
                opens = text[part.start_byte : part.start_byte + 1]
                is_closed = node.type == "string" and not node.children[-1].is_missing
                if opens in ("'", '"') and part.type in ('"', "ERROR") and not is_closed:
                    line = text.count("\n", 0, part.start_byte) + 1
                    raise InputError(f"line {line}: the quote {opens} is never closed.")
        stack += [child for child in reversed(node.children) if child.has_error]
