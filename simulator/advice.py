"""What to tell a user beyond the figures: how to make a plan fit, and what had no effect."""

from typing import Any, NamedTuple

from pipeloom.simulator.draft import Draft

Changes = dict[str, Any]


class Remedy(NamedTuple):
    changes: Changes  # Scenario keys and their new values.
    step_ms: float
    gpus: int

    def __str__(self) -> str:
        return " and ".join(f"{key}: {str(value).lower()}" for key, value in self.changes.items())


def find_remedy(draft: Draft) -> Remedy | None:
    return None


def notes_on(draft: Draft) -> list[str]:
    return []
