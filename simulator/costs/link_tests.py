"""A device's link constants, from benchmarks that time one kind of traffic at many sizes.

The rate comes from the largest size and the latency from the smallest. A fit over all sizes would
trade one for the other, and reach rates that the link does not have.
"""

from collections.abc import Sequence
from math import sqrt
from statistics import median
from typing import NamedTuple

from pipeloom.simulator.base.limits import MIB
from pipeloom.simulator.base.wording import amount
from pipeloom.simulator.costs.link_fit import LinkKind, LinkSample
from pipeloom.simulator.spec.device import Device

_MOST_LATENCY_BYTES = MIB
_LEAST_RATE_BYTES = 4 * MIB
_FULL_RATE_BYTES = 128 * MIB
_MOST_ABOVE_MEASURED = 1.05
_TOLERANCE = 1.02  # Of a stated rate, which is a round figure.


def bus_share(kind: LinkKind, ranks: int) -> float:
    """Return the bytes that each GPU sends, for each byte of the tensor."""
    return 1.0 if kind == "message" else (2 if kind == "all_reduce" else 1) * (1 - 1 / ranks)


class LinkTest(NamedTuple):
    kind: LinkKind
    ranks: int
    nodes: int
    samples: list[LinkSample]

    @property
    def name(self) -> str:
        return "send/receive" if self.kind == "message" else self.kind.replace("_", "-")

    @property
    def link_share(self) -> float:
        """The bytes on one GPU's link of the slowest tier, for each byte of the tensor."""
        if self.nodes == 1 or self.kind == "message":
            return bus_share(self.kind, self.ranks)
        if self.kind == "all_to_all":
            return 1 - 1 / self.nodes
        return bus_share(self.kind, self.ranks) * self.nodes / self.ranks  # A node pools its ports.

    def rate_text(self, gb_s: float) -> str:
        return f"{amount(gb_s)} GB/s" if self.nodes == 1 else f"{amount(8 * gb_s)} Gbit/s"


class Figures(NamedTuple):
    test: LinkTest
    gb_s: float | None
    latency_us: float | None


class MeasuredLinks(NamedTuple):
    figures: list[Figures]
    constants: dict[str, float]  # By the device file's keys.
    notes: list[str]


def measured_links(
    tests: Sequence[LinkTest], device: Device, inter_node_gbit_s: float | None = None
) -> MeasuredLinks:
    """`device` and `inter_node_gbit_s` state the rates that the hardware should not exceed."""
    links = MeasuredLinks([], {}, [])
    network_gb_s = (inter_node_gbit_s or device.inter_node_gbit_s) / 8
    for inside, tier, rate_key, unit, peak_gb_s in (
        (True, "intra_node", "intra_node_gb_s", 1, device.intra_node_gb_s),
        (False, "inter_node", "inter_node_gbit_s", 8, network_gb_s),
    ):
        figures = [_figures(test, peak_gb_s) for test in tests if (test.nodes == 1) == inside]
        if not figures:
            continue
        links.figures.extend(figures)
        where = "inside a node" if inside else "between nodes"
        rates, notes = _usable_rates(figures, peak_gb_s, device.name, where)
        links.notes.extend(notes)
        if rates:
            links.constants.update({rate_key: unit * median(rates), f"{tier}_efficiency": 1.0})
        if latencies := [each.latency_us for each in figures if each.latency_us]:
            links.constants[f"{tier}_latency_us"] = median(latencies)
        else:
            links.notes.append(
                f"The tests {where} have only large sizes, which show no latency, so the "
                "device's stays. To measure it, start at -b 8."
            )
    return links


def _usable_rates(
    figures: Sequence[Figures], peak_gb_s: float, device_name: str, where: str
) -> tuple[list[float], list[str]]:
    rated = [(test, gb_s) for test, gb_s, _ in figures if gb_s]
    has_other_kinds = any(test.kind != "all_reduce" for test, _ in rated)
    rates, notes = [], []
    for test, gb_s in rated:
        is_above = gb_s > _TOLERANCE * peak_gb_s
        is_left_out = is_above and test.kind == "all_reduce" and has_other_kinds
        if not is_left_out:
            rates.append(gb_s)
        if is_above:
            notes.append(
                f"Warning: the {test.name} {where} gives {test.rate_text(gb_s)} per GPU, above the "
                f"{test.rate_text(peak_gb_s)} that the link of {device_name} can carry. "
                + _explanation(test, is_left_out)
            )
    largest = max(sample.size_bytes for each in figures for sample in each.test.samples)
    if largest < _FULL_RATE_BYTES:
        outcome = "the link's rate may be higher" if rates else "the device's rate stays"
        notes.append(
            f"The tests {where} end at {largest:,} bytes, so {outcome}. To measure it, end at "
            "-e 1G or more."
        )
    return rates, list(dict.fromkeys(notes))


def _explanation(test: LinkTest, is_left_out: bool) -> str:
    if test.kind != "all_reduce":
        return "It is used as measured. Check that --device is the hardware that ran the test."
    cause = "A switch that does the sum, or a tree, moves fewer bytes than a ring. "
    if is_left_out:
        return cause + "The other tests are used."
    return cause + "It is used, but other traffic may be slower: add all_gather_perf's output."


def _figures(test: LinkTest, peak_gb_s: float) -> Figures:
    size = max(sample.size_bytes for sample in test.samples)
    us = median(sample.us for sample in test.samples if sample.size_bytes == size)
    has_rate = size >= _LEAST_RATE_BYTES
    small = sorted(
        sample[2:] for sample in test.samples if sample.size_bytes <= _MOST_LATENCY_BYTES
    )
    # A size shows the latency only if its bytes take a small part of its time.
    latencies = [
        _without(test, own_us, traffic_us)
        for own_size, own_us in small[:3]
        for traffic_us in [us * own_size / size if has_rate else 0.0]
        if traffic_us < own_us / 4
    ]
    latency_us = median(latencies) if latencies else None
    gb_s = seen_gb_s = test.link_share * size / us / 1e3
    if latency_us:
        traffic_us = max(_without(test, us, latency_us), us / _MOST_ABOVE_MEASURED)
        gb_s = seen_gb_s if seen_gb_s > peak_gb_s else min(seen_gb_s * us / traffic_us, peak_gb_s)
        if test.kind != "message":  # The device's figure is for one level of a tree of nodes.
            latency_us /= max(1, (test.nodes - 1).bit_length())
    return Figures(test, gb_s if has_rate else None, latency_us)


def _without(test: LinkTest, total_us: float, part_us: float) -> float:
    """Return the latency given the traffic's time, or the reverse, by the formulas of `Group`."""
    if test.kind in ("message", "all_to_all"):
        return total_us - part_us
    return max(0.0, sqrt(total_us) - sqrt(part_us)) ** 2
