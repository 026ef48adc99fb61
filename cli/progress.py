"""Progress on stderr: a bar on a terminal, and elsewhere a few lines."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars

from pipeloom.cli.output import console

_LOGGED_STEPS = 5


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float, str], None]]:
    """Yield a function that takes the fraction that is done, and a description of the work."""
    if sys.stderr.isatty():
        words = bars.TextColumn("{task.description}", markup=False)
        columns = bars.BarColumn(), bars.TaskProgressColumn(), words
        with bars.Progress(*columns, console=console("stderr"), transient=True) as bar:
            task = bar.add_task(title, total=1)
            yield lambda share, words: bar.update(task, completed=share, description=words)
        return
    logged = set()

    def log(share: float, words: str) -> None:
        if (step := int(share * _LOGGED_STEPS)) not in logged:
            logged.add(step)
            print(f"{title}: {share:.0%} of {words}", file=sys.stderr)

    yield log
