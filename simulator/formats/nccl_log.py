"""Finds the tables in the text that nccl-tests prints, among whatever else its job printed."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeloom.simulator.base.errors import InputError, LimitError

_MOST_LINES = 100_000  # Without NCCL's debug lines.
_LINE = re.compile(r"^.{1,1000}", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Open MPI tags each piece of output, so a tag and its time may also stand inside a row.
_MPI_TAG = re.compile(
    r"(?:\[?[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]\d [\d:]{8} \d{4}\]?)?"
    r"(?:\[[^\[\]\s]{1,200}\]){0,2}<std(?:out|err)>:"
)
_LABEL = re.compile(r"^\s*+(?:\d++:|\[\d++\])(?=\s|$)")  # srun's, and MPICH's.
_DEBUG = re.compile(r":\d++:\d++ \[\d++\] ")  # Follows the host's name.
_DEBUG_TIME = re.compile(r"\[[\d :.T-]{8,40}\] $")
_STARTING = re.compile(r"Collective test starting:\s*+(\S+)")
_RANK = re.compile(
    r"#\s++Rank\s++(\d{1,9})\s++(?:Group\s++(\d{1,9})\s++)?Pid\s++\d++\s++on\s++(\S++)\s++device"
)
_HEADER = re.compile(r"#\s++size\s++count\s++type\s.*")
_ROW = re.compile(r"(?<![\w.])(\d{1,20})\s++\d++\s++(?:u?int|b?float|half|double|fp?8)\w*+(.*)")
_FIGURE = re.compile(r"-?\d++(?:\.\d*+)?(?:e[-+]?\d++)?|N/A")
_CHECKS = ("#wrong", "error")
_FAILED = re.compile(r"Out of bounds values\s*+:\s*+[1-9]")
PROGRAM = re.compile(r"all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|send_?recv", re.I)


class Row(NamedTuple):
    """The out-of-place figures of one size."""

    size_bytes: float
    us: float | None  # None under `-C 1`, which prints the host's time in its place.
    algbw: float
    busbw: float
    wrong: float
    redop: str
    root: int
    checks: tuple[bool, bool]  # Whether values were checked out of place, and in place.


@dataclass
class Table:
    hosts: list[str]  # By rank of one communicator.
    program: str = ""
    mentioned: str = ""  # A test that other text names, such as an echoed command.
    rows: list[Row] = field(default_factory=list)
    unfinished_rows: int = 0
    failed: bool = False


def read_tables(text: str, source: str) -> list[Table]:
    reader, count, number, position = _Reader(source), 0, 1, 0
    for match in _LINE.finditer(text):
        number, position = number + text.count("\n", position, match.start()), match.start()
        line = _own_text(match[0], reader.known_hosts)
        count += bool(line) or not _DEBUG.search(match[0])
        if count > _MOST_LINES:
            raise LimitError(f"{source}: more rows than the limit of {_MOST_LINES:,}.")
        if line:
            reader.read(line, number)
    reader.end_row()
    return reader.tables


def _own_text(line: str, hosts: Collection[str]) -> str:
    """Return what nccl-tests itself printed. A debug message may start right after a figure."""
    if debug := _DEBUG.search(line):
        line = line[: debug.start()]
        word = line.rpartition(" ")[2]
        suffixes = (word[start:] for start in range(min(len(word), 100)))
        line = line.removesuffix(next((each for each in suffixes if each in hosts), word))
        line = _DEBUG_TIME.sub("", line)
    if "<std" in line:
        line = _MPI_TAG.sub("", line)
    return _LABEL.sub("", _COLOUR.sub("", line)).strip()


class _Reader:
    def __init__(self, source: str) -> None:
        self.tables: list[Table] = []
        self.known_hosts: set[str] = set()
        self._source = source
        self._ranks: dict[int, tuple[int, str]] = {}  # Group and host.
        self._hosts: list[str] = []
        self._program = self._mentioned = ""
        self._header: list[str] = []
        self._row: list[str] = []  # Its size, and its words after the type.
        self._row_line = 0

    def read(self, line: str, number: int) -> None:
        if self._header and (row := _ROW.search(line)):
            self.end_row()
            self._row, self._row_line = [row[1], *row[2].split()], number
        elif self._row and all(map(_FIGURE.fullmatch, line.split())):
            self._row += line.split()  # The rest of a row that other output cut in two.
        elif rank := _RANK.search(line):
            self._add_rank(int(rank[1]), int(rank[2] or 0), rank[3])
        elif header := _HEADER.search(line):
            self._start_table(header[0].split()[1:])
        elif starting := _STARTING.search(line):
            self._program, self._ranks = starting[1], {}
        elif "Using devices" in line:
            self._ranks = {}
        elif self.tables and _FAILED.search(line):
            self.tables[-1].failed = True
        elif "concluded" not in line and "NCCL" not in line and (named := PROGRAM.findall(line)):
            self._mentioned = named[-1]

    def end_row(self) -> None:
        if not self._row:
            return
        (size, *words), self._row = self._row, []
        columns = self._header[self._header.index("algbw") - 1 :]
        # Some versions leave `redop` blank where there is none.
        redop = words.pop(0) if words and words[0].isalpha() else "none"
        root = words.pop(0) if words and "root" in self._header else "-1"
        if len(words) < 4 or "failure" in words:
            self.tables[-1].unfinished_rows += 1
            return
        checks = [word != "N/A" for name, word in zip(columns, words) if name in _CHECKS]
        try:
            us, algbw, busbw = map(float, words[:3])
            wrong = float(words[3].replace("N/A", "0")) if "#wrong" in columns else 0.0
            time = None if columns[0] == "cputime" else us
            checked = (any(checks[:1]), all(checks[1:]))
            row = Row(float(size), time, algbw, busbw, wrong, redop, int(root), checked)
        except ValueError:
            raise InputError(
                f"{self._source}, line {self._row_line}: does not fit the header."
            ) from None
        self.tables[-1].rows.append(row)

    def _add_rank(self, rank: int, group: int, host: str) -> None:
        if self._ranks.setdefault(rank, (group, host))[1] != host:
            raise InputError(
                f"{self._source}: rank {rank} is on two hosts, so each ran a test of its own. "
                "Build nccl-tests with MPI=1."
            )
        self.known_hosts.add(host)

    def _start_table(self, header: list[str]) -> None:
        self.end_row()
        self._header = header if "algbw" in header else []
        if self._ranks:
            if len(self._ranks) <= max(self._ranks):
                raise InputError(
                    f"{self._source}: its 'Rank' lines list {len(self._ranks)} of at least "
                    f"{max(self._ranks) + 1} GPUs. Give the whole output."
                )
            # Under NCCL_TESTS_SPLIT, each group of ranks runs the test by itself.
            first_group, _ = self._ranks[min(self._ranks)]
            self._hosts = [host for group, host in self._ranks.values() if group == first_group]
        self.tables.append(Table(self._hosts, self._program, self._mentioned))
        self._program, self._mentioned, self._ranks = "", "", {}
