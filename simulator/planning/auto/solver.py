"""Runs CP-SAT, which finds orders that the heuristic misses, and proves the best one."""

from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import NamedTuple

from ortools.sat.python.cp_model import FEASIBLE, OPTIMAL, CpModel, CpSolver

from pipeloom.simulator.planning.auto.encoding import Encoding
from pipeloom.simulator.planning.auto.problem import Problem
from pipeloom.simulator.schedules.jobs import JobLists


class Solved(NamedTuple):
    jobs: JobLists
    lower_bound_ms: float


def solve(
    problem: Problem, jobs: JobLists, step_ms: float, lower_ms: float, deadline_s: float
) -> Solved:
    """Improve on an order that takes `step_ms`, until `monotonic()` reaches `deadline_s`."""
    encoding = Encoding(problem, lower_ms, step_ms)
    model = encoding.model
    # A hint works best when it gives every variable, so the solver fills in the order's times.
    if start := _run(encoding.held_to(jobs), deadline_s):
        for index, value in enumerate(start.response_proto.solution):
            model.add_hint(model.get_int_var_from_proto_index(index), value)
    if solver := _run(model, deadline_s):
        return Solved(encoding.order(solver), solver.best_objective_bound * encoding.time.size)
    return Solved(jobs, lower_ms)


def _run(model: CpModel, deadline_s: float) -> CpSolver | None:
    """Return the solver that holds a solution, if there was time to find one."""
    solver = CpSolver()
    parameters = solver.parameters
    parameters.max_time_in_seconds = max(deadline_s - monotonic(), 0.0)
    parameters.num_workers = 1  # Several would race, and give another order each time.
    # On these models, each of the following costs more than it finds.
    parameters.linearization_level = 0
    parameters.cp_model_probing_level = 0
    parameters.symmetry_level = 0
    parameters.use_precedences_in_disjunctive_constraint = False
    # The solver's own handler would replace the process's. In a thread, Ctrl-C still gets through.
    parameters.catch_sigint_signal = False
    with ThreadPoolExecutor(1) as thread:
        try:
            status = thread.submit(solver.solve, model).result()
        finally:
            solver.stop_search()
    return solver if status in (OPTIMAL, FEASIBLE) else None
