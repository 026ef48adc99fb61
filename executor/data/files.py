"""Data files as streams: text in any Unicode encoding and with any line ending, gzipped or not."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pipeloom.simulator.base.errors import InputError, LimitError

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_CHARACTERS = 1 << 20  # A tokenizer needs about a hundred bytes for each.
_MAX_LINE_CHARACTERS = 1 << 25


class DataFile(NamedTuple):
    name: Path  # As the user gave it.
    path: Path  # Where it is read. That is a copy if `name` is a pipe.

    def error(self, problem: str, line: int | None = None) -> InputError:
        return InputError(f"{self.name}{f', line {line}' if line else ''}: {problem}", "data")

    def head(self, size: int) -> bytes:
        """Return the first bytes, unpacked."""
        with self.reading(), self.path.open("rb") as raw:
            return _unpacked(raw).read(size)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise self.error(f"a damaged gzip file: {error}.") from None
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}.") from None
        except UnicodeError:
            raise self.error("not Unicode text. Save it as UTF-8.") from None


class TextReader:
    """Reads a file once, a piece at a time."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self.bytes_read = 0  # Of the file as it is stored.

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield the lines that are not blank, with their numbers."""
        number = 0
        with self._opened() as (raw, text):
            while line := text.readline(_MAX_LINE_CHARACTERS):
                number, self.bytes_read = number + 1, raw.tell()
                if len(line) == _MAX_LINE_CHARACTERS:
                    problem = f"longer than the limit of {_MAX_LINE_CHARACTERS:,} characters."
                    raise LimitError(str(self.file.error(problem, number)), "data")
                self._check_decoded(line, number)
                # Files that were joined keep their byte-order marks.
                if line := line.removeprefix("\ufeff").strip():
                    yield number, line

    def chunks(self) -> Iterator[str]:
        """Yield the text, cut before a line break or a space, where a tokenizer would cut too."""
        line, rest = 1, ""
        with self._opened() as (raw, text):
            while rest := rest + text.read(_CHUNK_CHARACTERS + 1 - len(rest)):
                end, self.bytes_read = len(rest), raw.tell()
                if end > _CHUNK_CHARACTERS:
                    breaks = (rest.rfind(blank, 1, _CHUNK_CHARACTERS) for blank in "\n ")
                    end = next((index for index in breaks if index > 0), _CHUNK_CHARACTERS)
                chunk, rest = rest[:end], rest[end:]
                self._check_decoded(chunk, line)
                line += chunk.count("\n")
                yield chunk

    @contextmanager
    def _opened(self) -> Iterator[tuple[io.BufferedReader, io.TextIOWrapper]]:
        encoding = json.detect_encoding(self.file.head(4))
        # A stray byte is kept for `_check_decoded`, which knows its line.
        with (
            self.file.reading(),
            self.file.path.open("rb") as raw,
            io.TextIOWrapper(_unpacked(raw), encoding, "surrogateescape") as text,
        ):
            yield raw, text

    def _check_decoded(self, text: str, first_line: int) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            line = first_line + text.count("\n", 0, error.start)
            raise self.file.error("not Unicode text. Save it as UTF-8.", line) from None


def _unpacked(raw: io.BufferedReader) -> io.BufferedReader | gzip.GzipFile:
    return gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
