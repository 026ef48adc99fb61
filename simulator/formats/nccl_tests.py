"""The output of NVIDIA's nccl-tests, as text or JSON. Only times and host counts are kept."""

import re
from collections.abc import Iterator
from math import isfinite
from typing import Any, NamedTuple

from pipeloom.simulator.base.documents import parse_json
from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import MAX_AMOUNT
from pipeloom.simulator.costs.link_fit import LinkSample

_RANK_LINE = re.compile(r"#\s+Rank\s+\d+\s[^#\n]*?\bon\s+(\S{1,255})\s+device")
_HEADER_OR_ROW = re.compile(r"^[^\S\n]*+(?:#[^\S\n]++size|\d++)(?!\S).{0,1000}", re.MULTILINE)
_MOST_ROWS = 10_000
_MOST_LINES = 100_000  # Headers and rows, timed or not.


class LinkTest(NamedTuple):
    samples: list[LinkSample]
    nodes: int


class _Row(NamedTuple):
    size_bytes: float
    us: float
    algbw: float
    busbw: float
    wrong: float


def parse_nccl_tests(text: str, source: str) -> LinkTest:
    try:
        if text.lstrip().startswith("{"):
            hosts, rows = _from_json(parse_json(text, source))
        else:
            hosts, rows = _RANK_LINE.findall(text), list(_text_rows(text, source))
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{source}: not nccl-tests output: no {error} where expected.") from None
    if any(row.wrong for row in rows):
        raise InputError(f"{source}: nccl-tests found wrong values, so its times are not used.")
    rows = [row for row in rows if 1 <= row.size_bytes < MAX_AMOUNT and 1e-3 < row.us < MAX_AMOUNT]
    if not 2 <= len(rows) <= _MOST_ROWS:
        raise InputError(
            f"{source}: found {len(rows)} timed sizes, and needs 2 to {_MOST_ROWS:,}. Save the "
            "whole output of a run such as `all_reduce_perf -b 8 -e 1G -f 2`."
        )
    if len(hosts) < 2:
        raise InputError(
            f"{source}: its 'Rank' lines list {len(hosts)} GPUs. They are needed to tell links "
            "inside a node from those between nodes, and a link needs two."
        )
    kind = _kind(max(rows), len(hosts), "sendrecv" in text.lower())
    samples = [LinkSample(kind, len(hosts), int(row.size_bytes), row.us) for row in rows]
    return LinkTest(samples, len(set(hosts)))


def _kind(largest: _Row, ranks: int, says_sendrecv: bool) -> Any:
    """Older versions do not name their test, but each kind has its own busbw / algbw."""
    share = 1 - 1 / ranks
    ratios = {"all_reduce": 2 * share, "all_gather": share, "message": 1.0}
    ratio = largest.busbw / largest.algbw if largest.algbw else ratios["all_reduce"]
    if says_sendrecv and abs(ratio - 1) < 0.01:
        return "message"
    return min(ratios, key=lambda kind: abs(ratios[kind] - ratio))


def _text_rows(text: str, source: str) -> Iterator[_Row]:
    """Go by the header, and take the first of its two sets of columns: out of place."""
    header: list[str] = []
    for count, line in enumerate(_HEADER_OR_ROW.finditer(text)):
        if count > _MOST_LINES:
            raise LimitError(f"{source}: more rows than the limit of {_MOST_LINES:,}.")
        words = line[0].split()
        if words[:2] == ["#", "size"]:
            header = [word.replace("cputime", "time") for word in words[1:]]
        elif header:
            # Some versions leave `redop` blank where there is none, so count from the right.
            named = dict(zip(header[::-1], words[::-1])) | {"size": words[0]}
            try:
                times = [float(named[key]) for key in ("size", "time", "algbw", "busbw")]
                wrong = float(named.get("#wrong", "0").replace("N/A", "0"))
            except (KeyError, ValueError):
                number = text.count("\n", 0, line.start()) + 1
                raise InputError(f"{source}, line {number}: does not fit the header.") from None
            yield _checked(*times, wrong)


def _from_json(document: dict[str, Any]) -> tuple[list[str], list[_Row]]:
    hosts = [str(device["hostname"]) for device in document["config"]["devices"]]
    rows = [
        _checked(row["size"], run["time"], run["alg_bw"], run["bus_bw"], run.get("nwrong") or 0)
        for row in document["results"]
        for run in [row.get("out_of_place") or row["in_place"]]
    ]
    return hosts, rows


def _checked(*values: float) -> _Row:
    if not all(isfinite(value) and value >= 0 for value in values):
        raise ValueError("finite figure")
    return _Row(*values)
