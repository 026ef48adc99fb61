"""What `search --for` leaves out, though the framework's `Limits` let it be exported."""

from collections.abc import Callable, Iterator

from pipeloom.simulator.spec.framework_limits import Limits
from pipeloom.simulator.spec.setup import Setup

Keys = tuple[str, ...]


def lacked_keys(limits: Limits, setup: Setup) -> list[Keys]:
    """Return the keys of each setting that the framework would not run as it is priced."""
    lacks = _LACKS.get(limits.framework.runtime)
    return [keys for keys, is_set in lacks(setup) if is_set] if lacks else []


def _megatron(setup: Setup) -> Iterator[tuple[Keys, bool]]:
    yield ("zero",), setup.zero == 2 and setup.pp > 1  # That is its distributed optimizer, or 1.


def _torch(setup: Setup) -> Iterator[tuple[Keys, bool]]:
    yield ("zero",), setup.zero == 3 and setup.pp > 1  # A pipeline keeps whole gradients.
    yield ("expert_tp",), setup.expert_tp not in (None, 1, setup.tp)
    yield ("ep_overlap",), setup.ep_overlap


_LACKS: dict[str | None, Callable[[Setup], Iterator[tuple[Keys, bool]]]] = {
    "megatron": _megatron,
    "torch": _torch,
}
