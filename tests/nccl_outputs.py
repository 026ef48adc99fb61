"""Writes what nccl-tests would print for links with a known rate and latency."""

import json
from math import sqrt

SIZES = [8 * 64**power for power in range(6)]
SECRET = "hunter2"
PROGRAMS = {"all_to_all": "alltoall_perf", "message": "sendrecv_perf"}
_GPUS_PER_HOST = 8


def ring_us(kind, ranks, size, gb_s, latency_us):
    traffic_us = _bus_share(kind, ranks) * size / gb_s / 1e3
    if kind in PROGRAMS:
        return latency_us + traffic_us
    return (sqrt(latency_us) + sqrt(traffic_us)) ** 2


def as_text(kind="all_reduce", hosts=1, gb_s=200, latency_us=20, wrong=0, sizes=SIZES, named=False):
    """`gb_s` is the bus bandwidth."""
    lines = [f"# Collective test starting: {PROGRAMS.get(kind, kind + '_perf')}"] * named
    lines += ["# nThread 1 nGpus 1 minBytes 8 maxBytes 8589934592", "# Using devices"]
    lines += [
        f"#  Rank {rank:2} Group  0 Pid 4{rank} on {host} device  {rank % 8} [0x07] NVIDIA H100"
        for rank, host in enumerate(_hosts(hosts))
    ]
    lines += [
        "#  size count type redop root time algbw busbw #wrong time algbw busbw #wrong",
        "#   (B) (elements) (us) (GB/s) (GB/s) (us) (GB/s) (GB/s)",
        "node0:41:41 [0] NCCL INFO Bootstrap : Using eth0",
    ]
    redop = "none" if kind in ("all_gather", "all_to_all") else "sum"
    in_place = "N/A" if kind in PROGRAMS else wrong
    for size, us, algbw, busbw in _rows(kind, hosts, gb_s, latency_us, sizes):
        timed = f"{us:.2f} {algbw:.2f} {busbw:.2f} {wrong}"
        lines.append(f"{size:12} {size // 4} float {redop} -1 {timed} 9.99 0.01 0.01 {in_place}")
    return "\n".join([*lines, "# Avg bus bandwidth    : 80.1", ""])


def as_json(kind="all_reduce", hosts=1, gb_s=200, latency_us=20, wrong=0, per_process=1):
    results = [
        {"size": size, "out_of_place": {"time": us, "alg_bw": alg, "bus_bw": bus, "nwrong": wrong}}
        for size, us, alg, bus in _rows(kind, hosts, gb_s, latency_us, SIZES)
    ]
    devices = [{"hostname": host} for host in _hosts(hosts)[::per_process]]
    return json.dumps(
        {
            "args": [f"./build/{PROGRAMS.get(kind, kind + '_perf')}"],
            "env": [f"TOKEN={SECRET}"],
            "config": {"ngpus": per_process, "nthreads": 1, "devices": devices},
            "results": results,
        }
    )


def _hosts(count):
    return [f"node{host}" for host in range(count) for _ in range(_GPUS_PER_HOST)]


def _bus_share(kind, ranks):
    return 1 if kind == "message" else (2 if kind == "all_reduce" else 1) * (ranks - 1) / ranks


def _rows(kind, hosts, gb_s, latency_us, sizes):
    ranks = hosts * _GPUS_PER_HOST
    for size in sizes:
        us = ring_us(kind, ranks, size, gb_s, latency_us)
        yield size, us, size / us / 1e3, _bus_share(kind, ranks) * size / us / 1e3
