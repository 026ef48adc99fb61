"""Prices pipeline schedules without running them.

The names exported here are the public interface. The modules behind them are not.
"""

from pipeloom.simulator.analysis import Analysis, analyze
from pipeloom.simulator.comparison import Comparison, compare
from pipeloom.simulator.errors import InputError, RunError
from pipeloom.simulator.formats.targets import Export, export
from pipeloom.simulator.inference.result import InferenceResult, simulate_inference
from pipeloom.simulator.plan import Plan
from pipeloom.simulator.plan_file import load_plan, save_plan
from pipeloom.simulator.planner import make_plan
from pipeloom.simulator.result import Result, simulate
from pipeloom.simulator.scenario import Scenario
from pipeloom.simulator.scenario_file import load_scenario
from pipeloom.simulator.searching import Search, search
from pipeloom.simulator.timeline import Timeline

__all__ = [
    "Analysis",
    "Comparison",
    "Export",
    "InferenceResult",
    "InputError",
    "Plan",
    "Result",
    "RunError",
    "Scenario",
    "Search",
    "Timeline",
    "analyze",
    "compare",
    "export",
    "load_plan",
    "load_scenario",
    "make_plan",
    "save_plan",
    "search",
    "simulate",
    "simulate_inference",
]
