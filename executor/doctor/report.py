"""What the doctor was asked to check, and what it found."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_MOST_NAMED = 4


class Options(NamedTuple):
    checks: tuple[str, ...]
    seconds: float  # No check starts after this.
    timeout_s: float
    cpu_only: bool = False


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str
    advice: str | None = None  # What to do about a failure.
    judged: bool = True  # False where this machine cannot decide it. That is no failure.

    def to_dict(self) -> dict[str, Any]:
        return self._asdict()


def passed(name: str, detail: str) -> Check:
    return Check(name, True, detail)


def failed(name: str, detail: str, advice: str) -> Check:
    return Check(name, False, f"{detail} {advice}", advice)


def not_judged(name: str, detail: str) -> Check:
    return Check(name, True, detail, judged=False)


@dataclass
class Report:
    ranks: int
    backend: str | None = None  # None if the ranks never connected.
    checks: list[Check] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)  # What a crash or a hang has cut off.

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        """Return what `pipeloom doctor --json` prints."""
        return {
            "ok": self.ok,
            "backend": self.backend,
            "ranks": self.ranks,
            "checks": [check.to_dict() for check in self.checks],
            "not_run": self.not_run,
        }


def listing(items: Sequence[object], separator: str = ", ") -> str:
    """Name the first few, since a cluster may have hundreds."""
    more = len(items) - _MOST_NAMED
    return separator.join(map(str, items[:_MOST_NAMED])) + (f" and {more} more" if more > 0 else "")
