"""The output of NVIDIA's nccl-tests, as text or JSON. Only times and host counts are kept."""

import re
from math import isfinite
from pathlib import PurePath
from typing import Any, NamedTuple

from pipeloom.simulator.base.documents import parse_json
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import MAX_AMOUNT, MAX_GPUS
from pipeloom.simulator.costs.link_fit import LinkKind, LinkSample
from pipeloom.simulator.costs.link_tests import LinkTest, bus_share
from pipeloom.simulator.formats.nccl_log import PROGRAM, Row, Table, read_tables

_KINDS: dict[str, LinkKind] = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "sendrecv": "message",
}
_OTHER_PROGRAM = re.compile(r"(?:broadcast|reduce|gather|scatter|hypercube|alltoallv)_perf")
_USABLE = "all_reduce_perf, all_gather_perf, reduce_scatter_perf, alltoall_perf or sendrecv_perf"
_NO_SIZES = (
    "found 0 timed sizes. Save the whole output of a run such as `all_gather_perf -b 8 -e 4G -f 2`."
)
_LEAST_PRECISE_GB_S = 0.5  # Rates are printed with two decimals.


class NcclTests(NamedTuple):
    tests: list[LinkTest]
    notes: list[str]


def parse_nccl_tests(text: str, source: str) -> NcclTests:
    is_json = text.lstrip().startswith("{")
    tables = [_json_table(text, source)] if is_json else read_tables(text, source)
    if any(table.failed or any(row.wrong for row in table.rows) for table in tables):
        raise InputError(f"{source}: nccl-tests found wrong values, so its times are not used.")
    tests: list[LinkTest] = []
    notes, problems = [], []
    for number, table in enumerate(tables, 1):
        where = f"{source}, test {number}" if len(tables) > 1 else source
        try:
            test, doubts = _link_test(table, PurePath(source).name)
        except InputError as error:
            problems.append(f"{where}: {error}")
        else:
            tests.append(test)
            notes += [f"{where}: {doubt}" for doubt in doubts]
    if not tests:
        raise InputError(problems[0] if problems else f"{source}: {_NO_SIZES}")
    return NcclTests(tests, notes + [f"Left out {problem}" for problem in problems])


def _link_test(table: Table, file_name: str) -> tuple[LinkTest, list[str]]:
    timed = [(row, us) for row in table.rows if (us := _time_us(row))]
    ranks, nodes = len(table.hosts), len(set(table.hosts))
    if not timed:
        raise InputError(_NO_SIZES)
    if ranks < 2:
        raise InputError(
            f"its 'Rank' lines list {'one GPU' if ranks else 'no GPUs'}. They are needed to tell "
            "links inside a node from those between nodes, and a link needs two."
        )
    largest = max(timed, key=lambda each: each[0].size_bytes)[0]
    kinds = _possible_kinds(table, largest)
    named = [_kind_named(text) for text in (table.mentioned, file_name)]
    kind = next((each for each in named if each and each in kinds), kinds[0])
    doubts = []
    if kind not in named and "all_to_all" in kinds[1:] and 1 < nodes < ranks:
        doubts.append(
            "it does not name its test, and is read as an all-gather. If it is an all-to-all, put "
            "'alltoall' in the file's name."
        )
    if table.unfinished_rows:
        doubts.append(f"rows that were cut off are left out: {table.unfinished_rows}.")
    samples = [LinkSample(kind, ranks, int(row.size_bytes), us) for row, us in timed]
    return LinkTest(kind, ranks, nodes, samples), doubts


def _time_us(row: Row) -> float | None:
    us = row.us
    if us is None and row.algbw >= _LEAST_PRECISE_GB_S:
        us = row.size_bytes / row.algbw / 1e3
    return us if us and 1 <= row.size_bytes < MAX_AMOUNT and 1e-3 < us < MAX_AMOUNT else None


def _possible_kinds(table: Table, largest: Row) -> list[LinkKind]:
    """Older versions do not name their test, so go by its columns. The likeliest comes first."""
    program = PurePath(table.program).name
    if _OTHER_PROGRAM.match(program) or (largest.root >= 0 and not _kind_named(program)):
        name = program[:40] or "a broadcast, reduce, gather or scatter"
        raise InputError(f"no plan has the traffic of {name}. Run {_USABLE}.")
    if kind := _kind_named(program):
        return [kind]
    kinds: list[LinkKind] = ["all_reduce", "all_gather", "all_to_all", "message"]
    if largest.redop not in ("none", ""):
        kinds[1:3] = ["reduce_scatter"]
    if largest.algbw > 0 and isfinite(ratio := largest.busbw / largest.algbw):
        gaps = {kind: abs(bus_share(kind, len(table.hosts)) - ratio) for kind in kinds}
        kinds = [kind for kind in kinds if gaps[kind] <= min(gaps.values()) + 0.02]
    out_of_place, in_place = largest.checks
    if out_of_place:  # Only all-to-all and send/receive cannot be checked in place.
        kinds = [k for k in kinds if (k in ("all_to_all", "message")) != in_place] or kinds
    return kinds


def _kind_named(text: str) -> LinkKind | None:
    named = PROGRAM.search(text)
    return _KINDS.get(named[0].lower().replace("_", "")) if named else None


def _json_table(text: str, source: str) -> Table:
    document = parse_json(text, source)
    try:
        config = document["config"]
        devices = config["devices"]  # One for each process.
        per_process = int(config.get("ngpus", 1)) * int(config.get("nthreads", 1))
        if per_process * len(devices) > MAX_GPUS:
            raise ValueError("count of GPUs")
        hosts = [
            str(device["hostname"])
            for device in devices
            if device.get("group") == devices[0].get("group")
            for _ in range(per_process)
        ]
        program = str((document.get("args") or [""])[0])
        return Table(hosts, program, rows=list(map(_json_row, document["results"])))
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{source}: not nccl-tests output: no {error} where expected.") from None


def _json_row(row: dict[str, Any]) -> Row:
    run = row.get("out_of_place") or row["in_place"]
    return Row(
        float(row["size"]),
        None if "cpu_time" in run else float(run["time"]),
        float(run["alg_bw"]),
        float(run["bus_bw"]),
        float(run.get("nwrong") or 0),
        str(row.get("redop", "none")),
        int(row.get("root", -1)),
        (run.get("nwrong") is not None, row.get("in_place", run).get("nwrong") is not None),
    )
