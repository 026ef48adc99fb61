"""SIGTERM and SIGUSR1 stop a run that saves at the end of a step, the same one on every rank.

A signalled rank tells the supervisor, which asks every rank for the step that it is in. A rank
that has answered begins no further step until the supervisor has announced the largest answer.
So the ranks exchange nothing until there is a signal.
"""

import signal
import threading
import time

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class SignalCounter:
    """Tells a second signal from a copy of the first, which a parent forwards within `copy_s`."""

    def __init__(self, copy_s: float) -> None:
        self._copy_s = copy_s
        self._first_s: float | None = None

    def is_second(self) -> bool:
        """Call this once for each signal."""
        now_s = time.monotonic()
        if self._first_s is None:
            self._first_s = now_s
        return now_s - self._first_s > self._copy_s


class StopAgreement:
    """One rank's part. The training loop calls `signal_after`, and the watchdog the others."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._step = 0  # The step under way, or 0 before the first.
        self._undecided = False
        self._last_step: int | None = None
        self._signal = 0

    def signal_after(self, step: int) -> int | None:
        """Return the signal that stops the run after `step`, or None to begin the next step."""
        with self._changed:
            self._changed.wait_for(lambda: not self._undecided)
            if self._last_step is not None and step >= self._last_step:
                return self._signal
            self._step = step + 1
            return None

    def propose(self) -> int:
        """Return the earliest step after which this rank can stop."""
        with self._changed:
            self._undecided = True
            return self._step

    def decide(self, last_step: int, number: int) -> None:
        with self._changed:
            self._undecided, self._last_step, self._signal = False, last_step, number
            self._changed.notify_all()
