"""Tells what a data file holds, so that structured data is never taken for plain text."""

import csv
import io
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from pipeloom.executor.data.files import DataFile

Format = Literal["text", "jsonl", "npy", "bin", "megatron"]

_HEAD_BYTES = 1 << 16
_HEAD_LINES = 20
_TITLE_ROWS = 5
_CONVERT = "Convert it to JSON Lines with `messages`, `prompt` and `completion`, or `text`"
_SIGNATURES = {
    b"PAR1": f"a Parquet file. {_CONVERT}",
    b"ARROW1": f"an Arrow file. {_CONVERT}",
    b"\xff\xff\xff\xff": f"an Arrow stream. {_CONVERT}",
    b"SQLite format": f"an SQLite database. {_CONVERT}",
    b"PK\x03\x04": f"a zip archive, such as a spreadsheet or torch's tensors. {_CONVERT}",
    b"%PDF-": "a PDF file. Extract its text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
    b"\x93NUMPY": "a NumPy array. Give it unpacked, with a name that ends in .npy",
}
_BY_SUFFIX = {".json": "JSON", ".csv": "CSV", ".tsv": "TSV", ".yaml": "YAML", ".yml": "YAML"}
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_OBJECT_LINE = re.compile(r"""\s*\{\s*(["']).*?\1\s*:.*""")
_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:|\s*(\[\s*)+("[^\n]*"|\d+)\s*,\s*["\d]')
_COLUMN_NAME = re.compile(r"([^\W\d][\w.-]*( [\w.:-]+){0,2})?")
_KNOWN_COLUMNS = {"text", "messages", "prompt", "completion", "instruction", "question", "answer"}


def with_megatron_suffix(path: Path) -> Path:
    """Megatron names a dataset by what its .bin and .idx have in common. Return the .bin."""
    prefix = path.with_suffix("") if path.suffix == ".idx" else path
    tokens = Path(f"{prefix}.bin")
    with suppress(OSError):
        if (prefix != path or not path.exists()) and tokens.is_file():
            return tokens
    return path


def format_of(file: DataFile, raw: bool) -> Format:
    """With `raw`, the name alone decides between text and tokens, and nothing is refused."""
    suffix = file.name.suffix.lower()
    if suffix == ".npy":
        return "npy"
    if raw:
        return "bin" if suffix == ".bin" else "text"
    if suffix == ".bin":
        return _format_of_bin(file)
    head = file.head(_HEAD_BYTES)
    _check_signature(file, head)
    text = head.decode(json.detect_encoding(head), errors="replace")
    if "\0" in text:
        raise file.error("holds binary data, not text. Tokens go in a .npy or .bin file.")
    suffix = Path(file.name.name.lower().removesuffix(".gz")).suffix
    lines = [line for line in re.split(r"[\r\n]+", text) if line.strip()][:_HEAD_LINES]
    objects = [line for line in lines if _OBJECT_LINE.fullmatch(line)]
    is_one_value = len(lines) == 1 or not (lines and lines[0].rstrip().endswith("]"))
    if is_one_value and text.lstrip().startswith("[") and _JSON_START.match(text):
        raise file.error(
            "holds a JSON list. Give JSON Lines, which `jq -c '.[]'` makes of it: one object a "
            "line, with `messages`, `prompt` and `completion`, or `text`."
        )
    # A title or a comment above the objects is then refused as a bad line.
    if suffix in _JSON_LINES_SUFFIXES or (objects and _are_json_lines(lines, objects)):
        return "jsonl"
    kind = "JSON" if _JSON_START.match(text) else "a table" if _is_table(text) else None
    if kind := _BY_SUFFIX.get(suffix, kind):
        raise file.error(
            f"holds {kind}, not plain text. {_CONVERT}, or add --raw-data to train on it as it is."
        )
    return "text"


def _format_of_bin(file: DataFile) -> Format:
    if file.name.with_suffix(".idx").exists():
        return "megatron"
    with file.reading(), file.path.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    if not head.startswith(b"\xff\xff\xff\xff"):  # Those are tokens of a 16-bit vocabulary too.
        _check_signature(file, head)
    return "jsonl" if re.match(rb'\{\s*"\w+"\s*:', head) else "bin"


def _check_signature(file: DataFile, head: bytes) -> None:
    for signature, what in _SIGNATURES.items():
        if head.startswith(signature):
            raise file.error(f"this is {what}.")


def _are_json_lines(lines: Sequence[str], objects: Sequence[str]) -> bool:
    return objects[0] == lines[0] or 2 * len(objects) >= len(lines)


def _is_table(text: str) -> bool:
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter)
        with suppress(csv.Error):
            rows = list(islice((row for row in reader if "".join(row).strip()), _HEAD_LINES))
            # A title may stand above the header, and then it takes more rows to be sure.
            starts = range(max(1, min(_TITLE_ROWS + 1, len(rows) - 3)))
            if len(rows) > 1 and any(_is_header(rows[at:], delimiter) for at in starts):
                return True
    return False


def _is_header(rows: Sequence[list[str]], delimiter: str) -> bool:
    """Whether the first row names columns, and the others have as many cells."""
    header, *body = rows
    names = [name.strip() for name in header]
    if len(_KNOWN_COLUMNS & {name.lower() for name in names}) > 1:
        return True
    whole = body[:-1] or body  # The last row may be cut short.
    if sum(map(bool, names)) < 2 or any(len(row) != len(header) for row in whole):
        return False
    if delimiter == "\t":  # Prose has no tabs inside its lines, so the names may be missing.
        return True
    # Prose has a space after a comma too, but hardly as many commas in every line.
    spelt = names if len(names) > 2 and len(whole) > 1 else header
    return header != body[0] and all(map(_COLUMN_NAME.fullmatch, spelt))
