"""From a scenario to a plan, and from a plan back to its costs."""

from pipeloom.simulator.costs.pricing import price
from pipeloom.simulator.draft import Draft
from pipeloom.simulator.drafting import draft_schedule
from pipeloom.simulator.lowering import lower
from pipeloom.simulator.overlap.pairing import add_pairs, with_priced_pairs
from pipeloom.simulator.plan import Plan
from pipeloom.simulator.resolving import resolve
from pipeloom.simulator.scenario import Scenario
from pipeloom.simulator.schedules import AUTO
from pipeloom.simulator.setup import Setup


def make_plan(scenario: Scenario) -> Plan:
    """Return the plan for a scenario, or raise `InputError` with what is wrong with it."""
    return lower(make_draft(resolve(scenario)))


def make_draft(setup: Setup) -> Draft:
    """Return the job order for any schedule, with its overlapped pairs."""
    if setup.schedule == AUTO:
        from pipeloom.simulator.auto import draft_auto  # The solver takes long to import.

        return draft_auto(setup)
    return add_pairs(draft_schedule(setup))


def draft_of(plan: Plan) -> Draft:
    """Price a plan's jobs on its setup."""
    costs = price(plan.setup, plan.stages)
    draft = Draft(plan.setup, plan.stages, plan.jobs, costs, bound=plan.bound)
    return with_priced_pairs(draft, plan.pairs)
