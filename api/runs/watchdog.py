"""Runs the command in its arguments, and kills it the moment that the server is gone."""

import os
import signal
import subprocess
import sys
import threading

from pipeloom.api.subprocesses import kill_own_group


def _watch_server() -> None:
    os.read(0, 1)  # The server never writes, so this returns only when it exits.
    kill_own_group()


def main() -> None:
    run = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It is sent to the group, and meant for the run.
    threading.Thread(target=_watch_server, daemon=True).start()
    code = run.wait()
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main()
