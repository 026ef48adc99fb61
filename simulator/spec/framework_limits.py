"""What other training frameworks can run. The exports and `search --for` use this.

A framework either cannot run a setup at all, or runs the same jobs in the same order but sets a
switch its own way. The first is refused. The second is exported with a note, and search prices it
as the framework would run it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Never

from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.spec import megatron_limits, paddle_limits, torchtitan_limits
from pipeloom.simulator.spec.framework import Framework, load_framework
from pipeloom.simulator.spec.megatron_limits import MEGATRON_ROPE_SCALING as MEGATRON_ROPE_SCALING
from pipeloom.simulator.spec.setup import Setup

Obstacles = Callable[[Setup], Iterator[str]]
Switches = Callable[[Setup], Iterator[tuple[str, object, str]]]  # The fields of `Imposed`.


class Imposed(NamedTuple):
    """A scenario key whose value the framework decides."""

    key: str
    value: Any
    reason: str


class Limits(NamedTuple):
    """What a framework's file says that it runs, and what its runtime adds to that."""

    title: str
    framework: Framework
    obstacles: Obstacles
    switches: Switches
    older: "Limits | None" = None  # An earlier release, which ran more.

    def refusal(self, setup: Setup) -> str | None:
        """Return why the framework cannot run `setup`, or None if it can."""
        reason = self.order_refusal(setup) or next(self.obstacles(setup), None)
        if reason and self.older and not self.older.refusal(setup):
            name, _, version = self.older.title.lower().partition(" ")
            return (
                f"{reason} {self.older.title} ran it: export with --{name}-version {version}, or "
                f"search with --for {name}-{version}."
            )
        return reason

    def order_refusal(self, setup: Setup) -> str | None:
        """Return why it cannot run the jobs in the order of `setup`."""
        schedules, pairing = self.framework.schedules, self.framework.tp_pairing
        if schedules is not None and setup.schedule not in schedules:
            *others, last = schedules
            runs = f"{', '.join(others)} and {last}" if others else last
            return f"{self.title} has no {setup.schedule} schedule. It runs {runs}."
        pairs = setup.tp > 1 and setup.tp_overlap in ("paddle", "best")
        if pairs and pairing not in (setup.tp_overlap, "any"):
            return (
                f"{self.title} cannot run a backward's collectives under the next forward as "
                f"tp_overlap: {setup.tp_overlap} does. "
                f"Use {'weight_grad' if pairing == 'none' else pairing}."
            )
        return None

    def imposed(self, setup: Setup) -> list[Imposed]:
        """Return the switches that the framework would set otherwise than `setup` has them."""
        switches = map(Imposed._make, self.switches(setup))
        return [each for each in switches if getattr(setup, each.key) != each.value]


def _nothing(_: Setup) -> Iterator[Never]:
    return iter(())


_RUNTIMES: dict[str | None, tuple[Obstacles, Switches]] = {
    "megatron": (megatron_limits.obstacles, megatron_limits.switches),
    "torch": (_nothing, torchtitan_limits.pipelining_switches),
    "paddle": (paddle_limits.obstacles, paddle_limits.switches),
    None: (_nothing, _nothing),
}


def limits_of(framework: Framework) -> Limits:
    return Limits(framework.title or framework.name, framework, *_RUNTIMES[framework.runtime])


MEGATRON = limits_of(load_framework("megatron"))
TORCH = limits_of(load_framework("torchtitan"))._replace(
    title="torch"
)  # Any user of its pipelining.
TORCHTITAN = Limits(
    "torchtitan", TORCH.framework, torchtitan_limits.obstacles, torchtitan_limits.switches
)
_PADDLE = load_framework("paddle")
_LOST_IN_PADDLE_3 = {"schedules": ("FThenB", "1F1B", "Eager1F1B"), "tp_pairing": "paddle"}
PADDLE_2 = Limits(
    "Paddle 2.6", _PADDLE.model_copy(update=_LOST_IN_PADDLE_3), paddle_limits.obstacles, _nothing
)
PADDLE = limits_of(_PADDLE)._replace(older=PADDLE_2)
FRAMEWORKS = {
    "megatron": MEGATRON,
    "torch": TORCH,
    "torchtitan": TORCHTITAN,
    "paddle": PADDLE,
    "paddle-2.6": PADDLE_2,
}


def find_framework(name: str) -> Limits:
    try:
        return FRAMEWORKS[name.strip().lower()]
    except KeyError:
        raise InputError(
            f"unknown framework '{name[:80]}'. {suggest(name, FRAMEWORKS)}", "for"
        ) from None
