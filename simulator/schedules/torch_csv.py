"""torch.distributed.pipelining's schedule CSV: one row per rank, one action per cell."""

import csv
import re

from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.base.limits import MAX_JOBS, MAX_RANKS
from pipeloom.simulator.base.schema import input_errors
from pipeloom.simulator.base.text import StrPath, read_text
from pipeloom.simulator.schedules.jobs import Job, JobLists

_OVERLAPPED = re.compile(r"\((.*)\)OVERLAP_F_B")
_TRANSFER = re.compile(r"[0-9]+(SEND|RECV)_[FB][0-9]+")
# torch's lowering adds these for FSDP. They neither compute nor pass between pipeline ranks.
_SHARDING = re.compile(r"[0-9]+(UNSHARD|RESHARD|REDUCE_GRAD)")
# A semicolon parts cells too, except inside an overlapped pair's brackets.
_OTHER_DELIMITER = re.compile(r"(\([^()\n]{0,80}\))|[;\t]")
_LINE = re.compile(r".+\n?|\n")
_MOST_LINES = 100_000  # Blank ones too.


def is_csv_name(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith((".csv", ".tsv"))


def read_csv_jobs(path: StrPath) -> list[list[Job]]:
    """Return each rank's jobs. Transfers in a lowered file are left to our own lowering."""
    return jobs_in(read_csv_actions(path))


def jobs_in(rows: list[list[Job | str]]) -> list[list[Job]]:
    return [[action for action in row if isinstance(action, Job)] for row in rows]


def read_csv_actions(path: StrPath) -> list[list[Job | str]]:
    """Return each rank's jobs, with its transfers between them as text."""
    return parse_csv(read_text(path), str(path))


@gc_paused()
def parse_csv(text: str, source: str) -> list[list[Job | str]]:
    _check_size(text, source)
    text = re.sub(r"\Asep=.(?=\n)", "", text)  # Excel's hint at the delimiter.
    text = _OTHER_DELIMITER.sub(lambda match: match[1] or ",", text)
    reader = csv.reader(_LINE.findall(text), skipinitialspace=True)
    rows = []
    try:
        for cells in filter(any, reader):
            with input_errors(f"{source}, line {reader.line_num}"):
                if row := [action for cell in filter(None, cells) for action in _parse_cell(cell)]:
                    rows.append(row)
                if len(rows) > MAX_RANKS:
                    raise LimitError(f"more rows than the limit of {MAX_RANKS} ranks.")
    except csv.Error as error:
        raise InputError(f"{source}, line {reader.line_num}: not valid CSV: {error}.") from None
    return rows


def format_csv(jobs: JobLists) -> str:
    """Return the compute-only form, which torch lowers by itself."""
    return "".join(",".join(map(str, listed)) + "\n" for listed in jobs)


def order_refusal(jobs: JobLists) -> str | None:
    """Return why torch's runtime would get this job order wrong, or None."""
    last = max(job.stage for listed in jobs for job in listed)
    forwards = [job for listed in jobs for job in listed if job[:2] == (last, "F")]
    for due, job in enumerate(forwards):
        if job.micro_batch != due:
            return (
                f"the last stage runs {job} before {Job(last, 'F', due)}. torch files losses in "
                "the order that it computes them, so its gradients would be wrong."
            )
    return None


def _check_size(text: str, source: str) -> None:
    """Count before parsing, which takes seconds for each million cells."""
    jobs = sum(map(text.count, "FBIWfbiw")) - text.count("_")  # Transfers have a `_F` or `_B`.
    # A lowered file has up to two transfers per job, and blank cells where a rank idles.
    if max(jobs, text.count("(")) > MAX_JOBS or sum(map(text.count, ",;\t\n")) > 4 * MAX_JOBS:
        raise LimitError(f"{source}: more cells than the limit of {MAX_JOBS:,} jobs allows.")
    if text.count("\n") > _MOST_LINES:
        raise LimitError(f"{source}: more lines than the limit of {_MOST_LINES:,}.")


def _parse_cell(cell: str) -> list[Job | str]:
    text = cell.strip().upper()
    if not text or _SHARDING.fullmatch(text):
        return []
    if _TRANSFER.fullmatch(text):
        return [text]
    if overlapped := _OVERLAPPED.fullmatch(text):
        return [Job.parse(part) for part in overlapped[1].split(";")]
    return [Job.parse(cell)]
