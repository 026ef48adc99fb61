"""What `pipeloom run` shows of its data: the counts, and one sample as the model will see it."""

from rich.console import Console
from rich.text import Text

from pipeloom.executor.training.run_config import RunConfig

_OPEN, _CLOSE = "[[", "]]"


def print_data(run: RunConfig, log: Console) -> None:
    for title, report in (("Data", run.data.report), ("Validation", run.data.val_report)):
        if report:
            sentences = report.sentences(run.plan.setup.seq_len, run.settings.pack)
            log.print(f"{title}: {' '.join(sentences)}", soft_wrap=True)
    if run.data.report and (example := run.data.report.example):
        log.print(f"One sample, with what counts in the loss inside {_OPEN} {_CLOSE}:")
        parts = (
            (f"{_OPEN}{_printable(text)}{_CLOSE}", "green") if counts else _printable(text)
            for text, counts in example
        )
        log.print(Text.assemble(*parts), soft_wrap=True)


def _printable(text: str) -> str:
    """A sample's control characters must not reach the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
