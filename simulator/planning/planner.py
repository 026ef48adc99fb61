"""From a scenario to a plan, and from a plan back to its costs."""

from pipeloom.simulator.costs.prices import price
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.drafts import draft_schedule
from pipeloom.simulator.planning.lowering import lower
from pipeloom.simulator.planning.overlap.pairs import add_pairs, with_priced_pairs
from pipeloom.simulator.schedules import AUTO
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup


def make_plan(scenario: Scenario) -> Plan:
    """Return the plan for a scenario, or raise `InputError` with what is wrong with it."""
    return lower(make_draft(resolve(scenario)))


def make_draft(setup: Setup) -> Draft:
    """Return the job order for any schedule, with its overlapped pairs."""
    if setup.schedule == AUTO:
        from pipeloom.simulator.planning.auto import draft_auto  # The solver takes long to import.

        return draft_auto(setup)
    return add_pairs(draft_schedule(setup))


def draft_of(plan: Plan) -> Draft:
    """Price a plan's jobs on its setup."""
    costs = price(plan.setup, plan.stages)
    draft = Draft(plan.setup, plan.stages, plan.jobs, costs, bound=plan.bound)
    return with_priced_pairs(draft, plan.pairs)
