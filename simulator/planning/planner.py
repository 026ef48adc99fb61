"""From a scenario to a plan, and from a plan back to its costs."""

from dataclasses import replace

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
from pipeloom.simulator.spec.transformers_limits import setup_as_run


def make_plan(scenario: Scenario) -> Plan:
    """Return the plan for a scenario, or raise `InputError` with what is wrong with it."""
    return lower(make_draft(resolve(scenario)))


def plan_as_run(source: Scenario | Plan) -> Plan:
    """Return the plan for the model as the executor runs it. A finished one keeps its stages."""
    if isinstance(source, Scenario):
        return lower(make_draft(setup_as_run(resolve(source))))
    if (setup := setup_as_run(source.setup)) is source.setup:
        return source
    # Its cuts and its end-of-step collectives may be of what is left out.
    return lower(add_pairs(draft_of(replace(source, setup=setup, pairs={}, bound=None))))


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
