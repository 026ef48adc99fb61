"""Prices pipeline schedules without running them.

The names exported here are the public interface. The modules behind them are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pipeloom.simulator.base.errors import InputError, RunError
from pipeloom.simulator.engine.timeline import Timeline
from pipeloom.simulator.formats.scenario_file import load_scenario
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.plan.plan_file import load_plan, save_plan
from pipeloom.simulator.planning.planner import make_plan
from pipeloom.simulator.results.comparison import Comparison, compare
from pipeloom.simulator.results.result import Result, simulate
from pipeloom.simulator.spec.scenario import Scenario

if TYPE_CHECKING:
    from pipeloom.simulator.analysis import Analysis, analyze
    from pipeloom.simulator.calibration import Calibration, calibrate
    from pipeloom.simulator.formats.targets import Export, export
    from pipeloom.simulator.inference.result import InferenceResult, simulate_inference
    from pipeloom.simulator.results.difference import Diff, diff
    from pipeloom.simulator.searching import Search, search
    from pipeloom.simulator.sizing import Sizing, size

__all__ = [
    "Analysis",
    "Calibration",
    "Comparison",
    "Diff",
    "Export",
    "InferenceResult",
    "InputError",
    "Plan",
    "Result",
    "RunError",
    "Scenario",
    "Search",
    "Sizing",
    "Timeline",
    "analyze",
    "calibrate",
    "compare",
    "diff",
    "export",
    "load_plan",
    "load_scenario",
    "make_plan",
    "save_plan",
    "search",
    "simulate",
    "simulate_inference",
    "size",
]

# Loaded on first use, since they would add a quarter to the start of every command.
_LATER = {
    "analysis": ("Analysis", "analyze"),
    "calibration": ("Calibration", "calibrate"),
    "formats.targets": ("Export", "export"),
    "inference.result": ("InferenceResult", "simulate_inference"),
    "results.difference": ("Diff", "diff"),
    "searching": ("Search", "search"),
    "sizing": ("Sizing", "size"),
}

if not TYPE_CHECKING:  # Type checkers would take any misspelt name for one of these.

    def __getattr__(name: str) -> object:
        for module, names in _LATER.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
