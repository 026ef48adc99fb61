"""Commands in processes of their own, and the ranks that those start."""

import os
import signal
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeloom.cli.main import main
from tests.ranks import _context  # Its fork server has torch imported, which saves seconds.

PATIENCE_S = 120


def wait_until(condition, seconds=PATIENCE_S):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def children_of(pid):
    return [other for other, (_, parent) in _processes().items() if parent == pid]


def is_alive(pid):
    return _processes().get(pid, "Z")[0] != "Z"


def _processes():
    """Return each process's state and parent."""
    found = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            state, parent = file.read_text().rpartition(")")[2].split()[:2]
            found[int(file.parent.name)] = state, int(parent)
    return found


class Command:
    """`program` with these words, as the leader of a new process group."""

    def __init__(self, folder, words, env, program):
        folder.mkdir(exist_ok=True)
        self._files = folder / "stdout", folder / "stderr"
        for file in self._files:
            file.write_text("")
        arguments = ([*map(str, words)], self._files, env, program)
        self.process = _context.Process(target=_main, args=arguments)
        self.process.start()

    @property
    def out(self):
        return self._files[0].read_text()

    @property
    def err(self):
        return self._files[1].read_text()

    def ranks_once_training(self):
        wait_until(lambda: "step 1/" in self.err or not self.process.is_alive())
        assert "step 1/" in self.err, self.err
        return children_of(self.process.pid)

    def wait(self, seconds=PATIENCE_S):
        self.process.join(seconds)
        return self.process.exitcode


@contextmanager
def command(folder, *words, env=None, program=main):
    started = Command(folder, words, env or {}, program)
    try:
        yield started
    finally:
        started.process.kill()
        started.process.join()


def _main(words, files, env, program=main):
    os.environ.update({name: str(value) for name, value in env.items()})
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    program(words)
