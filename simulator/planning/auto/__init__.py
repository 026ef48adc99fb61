"""Auto: the fastest job order for given costs under a memory cap."""

from pipeloom.simulator.planning.auto.driver import draft_auto

__all__ = ["draft_auto"]
