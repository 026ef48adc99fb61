"""The bound, the heuristic and the solver, under costs that bring every rule into play."""

import random
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise, product
from math import inf
from time import monotonic

import pytest

from pipeloom.simulator import Scenario
from pipeloom.simulator.base.errors import PlanError
from pipeloom.simulator.costs.step import JobCost, RankCost, StageCost, StepCosts
from pipeloom.simulator.engine.memory import fits, held_gib, peak_memory_gib, usable_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.planning.auto.bounds import lower_bound_ms
from pipeloom.simulator.planning.auto.heuristic import climb
from pipeloom.simulator.planning.auto.placements import (
    find_placements,
    least_peak_gib,
    named_schedules,
    smallest_order,
)
from pipeloom.simulator.planning.auto.problem import make_problem
from pipeloom.simulator.planning.auto.solver import solve
from pipeloom.simulator.schedules.job_checks import check_jobs
from pipeloom.simulator.schedules.jobs import Job
from pipeloom.simulator.spec.resolver import resolve


def random_stage(dice, shortest):
    forward, first_half, second_half = (dice.choice([shortest, 2, 3, 5, 8]) for _ in range(3))
    whole = max(shortest, first_half + second_half - dice.choice([-1, 0, 0, 1, 2]))
    activation = dice.choice([0, 1, 2, 2])
    plain = dice.random() < 0.4
    jobs = {
        kind: JobCost(ms, workspace_gib=0 if plain else dice.choice([0, 0, 1, 2]))
        for kind, ms in zip("FIWB", (forward, first_half, second_half, whole))
    }
    return StageCost(jobs, activation, activation if plain else dice.choice([0, 1, 3]))


def random_case(seed, pp, virtual_stages, micro_batches, shortest=1):
    """Return a draft without jobs, for which some order fits."""
    dice = random.Random(seed)
    shape = {"pp": pp, "virtual_stages": virtual_stages, "micro_batches": micro_batches}
    setup = resolve(Scenario(schedule="Auto", dp=2, p2p_overlap=dice.random() < 0.7, **shape))
    draft = dice.choice(find_placements(setup))
    ranks = [stage.rank for stage in draft.stages]
    costs = StepCosts(
        stages=tuple(random_stage(dice, shortest) for _ in ranks),
        ranks=tuple(
            RankCost(dice.randrange(3), {"gradients": dice.choice([0, 4])}, {"weights": rank % 2})
            for rank in range(pp)
        ),
        transfer_ms=tuple(dice.choice([0, 1, 6]) * (a != b) for a, b in pairwise(ranks)),
        links_queue=dice.random() < 0.5,
    )
    draft = replace(draft, costs=costs)
    memory_gib = least_peak_gib(draft) + dice.choice([0, 1, 2, 3, 5, 8, 50])
    return replace(draft, setup=replace(setup, memory_gib=memory_gib))


def merges(chains):
    if not any(chains):
        yield []
    for index, chain in enumerate(chains):
        if chain:
            for rest in merges([*chains[:index], chain[1:], *chains[index + 1 :]]):
                yield [chain[0], *rest]


def every_order_of_rank(draft, rank):
    """Micro-batches in any order, and each backward whole or split."""
    own = [index for index, stage in enumerate(draft.stages) if stage.rank == rank]
    passes = list(product(own, range(draft.setup.micro_batches)))
    for kinds in product(("FB", "FIW"), repeat=len(passes)):
        chains = [[Job(s, kind, k) for kind in chain] for (s, k), chain in zip(passes, kinds)]
        for jobs in merges(chains):
            alone = replace(draft, jobs=[jobs] * draft.setup.pp)
            if max(held_gib(alone, rank))[0] <= usable_gib(draft):
                yield jobs


def fastest_by_brute_force(draft):
    orders = [list(every_order_of_rank(draft, rank)) for rank in range(draft.setup.pp)]
    # Renaming the micro-batches everywhere changes nothing, so the first job can be fixed.
    orders[0] = [jobs for jobs in orders[0] if jobs[0] == Job(0, "F", 0)]
    best_ms = inf
    for jobs in product(*orders):
        with suppress(PlanError):
            best_ms = min(best_ms, score(replace(draft, jobs=jobs)))
    return best_ms


def solved(draft):
    """Return the solver's order and bound, with no help from the counted bound."""
    slow = replace(draft, jobs=smallest_order(draft, draft.setup.micro_batches))
    problem = make_problem(draft, usable_gib(draft))
    jobs, bound_ms = solve(problem, slow.jobs, score(slow), 0, monotonic() + 60)
    check_jobs(jobs)
    return replace(draft, jobs=jobs), bound_ms


@pytest.mark.parametrize(("shape", "seeds"), [((2, 1, 2), 24), ((2, 2, 1), 8), ((1, 1, 3), 4)])
def test_the_solver_finds_what_brute_force_finds(shape, seeds):
    for seed in range(seeds):
        draft = random_case(seed, *shape)
        best_ms = fastest_by_brute_force(draft)
        found, bound_ms = solved(draft)
        assert fits(found), seed
        assert score(found) == best_ms == pytest.approx(bound_ms), seed
        assert lower_bound_ms(make_problem(draft, usable_gib(draft))) <= best_ms, seed


def test_bounds_hold_when_jobs_take_no_time():
    for seed in range(12):
        draft = random_case(seed, 2, 1, 2, shortest=0)
        found, bound_ms = solved(draft)
        counted_ms = lower_bound_ms(make_problem(draft, usable_gib(draft)))
        assert max(bound_ms, counted_ms) <= fastest_by_brute_force(draft) + 1e-6, seed
        assert bound_ms <= score(found) + 1e-6, seed


@pytest.mark.parametrize("shape", [(3, 1, 4), (2, 2, 3)])
def test_the_counted_bound_is_below_the_proved_optimum(shape):
    for seed in range(12):
        draft = random_case(seed, *shape)
        found, bound_ms = solved(draft)
        assert fits(found), seed
        assert lower_bound_ms(make_problem(draft, usable_gib(draft))) <= bound_ms + 1e-6, seed
        assert bound_ms <= score(found) + 1e-6, seed


def test_the_heuristic_times_its_orders_as_the_simulator_does_and_never_beats_the_bound():
    checked = 0
    for seed in range(120):
        dice = random.Random(-seed)
        shape = dice.randint(1, 4), dice.randint(1, 3), dice.randint(1, 9)
        draft = random_case(seed, *shape, shortest=seed % 2)
        problem = make_problem(draft, usable_gib(draft))
        orders = [each.jobs(draft.setup.shape) for each in named_schedules(draft)]
        for order in filter(None, islice(climb(problem), 6)):
            check_jobs(order.jobs)
            assert fits(replace(draft, jobs=order.jobs)), seed
            assert order.step_ms == score(replace(draft, jobs=order.jobs)), seed
            orders.append(order.jobs)
            checked += 1
        bound_ms = lower_bound_ms(problem)
        for candidate in (replace(draft, jobs=jobs) for jobs in orders):
            assert max(peak_memory_gib(candidate)) >= least_peak_gib(draft), seed
            assert not fits(candidate) or bound_ms <= score(candidate), seed
    assert checked > 120
