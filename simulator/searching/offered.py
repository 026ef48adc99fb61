"""Which forms of context, expert and sharded data parallelism each framework has.

`search --for` chooses only among these. `framework_limits` has the rules on schedules.
"""

from collections.abc import Callable, Iterator

from pipeloom.simulator.spec.framework_limits import Limits
from pipeloom.simulator.spec.setup import Setup

Keys = tuple[str, ...]


def lacked_keys(limits: Limits, setup: Setup) -> list[Keys]:
    """Return the keys of each setting, or combination of settings, that the framework lacks."""
    lacks = _LACKS.get(limits.framework.runtime)
    return [keys for keys, is_set in lacks(setup) if is_set] if lacks else []


def _megatron(setup: Setup) -> Iterator[tuple[Keys, bool]]:
    has_experts = bool(setup.model and setup.model.experts)
    yield ("zero",), setup.zero > 1  # Its FSDP is another runtime, which the export does not set.
    yield ("sequence_parallel",), has_experts and setup.tp > 1 and not setup.sequence_parallel
    yield ("ep_overlap", "recompute"), setup.ep_overlap and setup.recompute == "full"
    interleaves = setup.pp == 1 or setup.schedule != "1F1B"
    yield ("ep_overlap", "schedule"), setup.ep_overlap and not interleaves


def _torch(setup: Setup) -> Iterator[tuple[Keys, bool]]:
    yield ("cp_exchange",), setup.cp_exchange == "all_to_all"
    yield ("expert_tp",), setup.expert_tp not in (None, 1, setup.tp)
    yield ("ep_overlap",), setup.ep_overlap


def _paddle(setup: Setup) -> Iterator[tuple[Keys, bool]]:
    """Only what its export sets."""
    yield ("cp",), setup.cp > 1
    yield ("ep",), setup.ep > 1
    yield ("expert_tp",), setup.expert_tp not in (None, setup.tp)
    yield ("zero",), setup.zero > 1


_LACKS: dict[str | None, Callable[[Setup], Iterator[tuple[Keys, bool]]]] = {
    "megatron": _megatron,
    "torch": _torch,
    "paddle": _paddle,
}
