"""Makes a full disk behind stdout or stderr an error like that of any other file."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from pipeloom.simulator.base.errors import DiskFullError
from pipeloom.simulator.base.storage import disk_full_error


class _NamedStream:
    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name
        self.error: DiskFullError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._checked():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._checked():
            self._stream.flush()

    @contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = disk_full_error(error, self._name)
            if self.error is None:
                raise
            discard_output(self._stream)
            raise self.error from None


@contextmanager
def copy_of_stdout() -> Iterator[TextIO]:
    """Yield a stream that keeps going to stdout when that is redirected."""
    with os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding=sys.stdout.encoding) as copy:
        yield cast(TextIO, _NamedStream(copy, "stdout"))


def discard_output(stream: TextIO) -> None:
    """Python flushes its streams at exit, and a failure there would change the exit status."""
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def reporting_full_disk() -> Iterator[None]:
    """Raise `DiskFullError` if the disk fills up in the block, or when its output is flushed."""
    out, err = _NamedStream(sys.stdout, "stdout"), _NamedStream(sys.stderr, "stderr")
    with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
        try:
            yield
        except OSError as error:
            raise disk_full_error(error) or error from None
        finally:
            with suppress(DiskFullError):
                out.flush()
            if full := out.error or err.error:  # Even if a library has swallowed it.
                raise full


def print_last(line: str, stream: TextIO) -> None:
    """Print a failed command's message if that is possible. Its exit status stands either way."""
    try:
        print(line, file=stream, flush=True)
    except OSError:
        discard_output(stream)
