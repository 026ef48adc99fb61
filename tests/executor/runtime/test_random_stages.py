"""Stages that do unusual things have the gradients, buffers and random streams of one process."""

import pytest

from tests import stage_parts
from tests.random_stages import Trial, check_trials, random_trial
from tests.ranks import run_on_ranks
from tests.stage_parts import DEFERRAL_PARTS, STATEFUL_PARTS, Jacobian
from tests.toy_stages import plan_of


def _each_alone(parts, parallel=False, **keys):
    """Stage 0 keeps several micro-batches in flight, and has them wait for W."""
    plan = plan_of(pp=2, micro_batches=3, schedule="ZBH2", **keys)
    return {
        part.__name__: Trial(plan, [[part]] * 2, arms_late=True, parallel=parallel)
        for part in parts
    }


def test_deferred_weight_gradients_are_invisible():
    run_on_ranks(2, check_trials, _each_alone(DEFERRAL_PARTS))


@pytest.mark.parametrize("schedule", ["1F1B", "ZBH1"])
def test_the_reduction_over_replicas_is_invisible(schedule):
    plan = plan_of(pp=1, dp=2, micro_batches=3, schedule=schedule)
    trials = {part.__name__: Trial(plan, [[part]], arms_late=True) for part in DEFERRAL_PARTS}
    run_on_ranks(2, check_trials, trials)


def test_the_tensor_parallel_layers_defer_as_invisibly():
    names = (
        "AsksForInputGradient BackwardToSomeInputs AsksForWeightGradients Checkpointed Hooked "
        "MasksAccumulated HooksAccumulators ScalesGradientInPlace ReusesActivation FunctionalCall"
    )
    parts = [getattr(stage_parts, name) for name in names.split()]
    run_on_ranks(2, check_trials, _each_alone(parts, parallel=True))


def test_recomputation_is_invisible():
    parts = [part for part in DEFERRAL_PARTS + STATEFUL_PARTS if part is not Jacobian]
    run_on_ranks(2, check_trials, _each_alone(parts, recompute="full"))


@pytest.mark.parametrize(("pp", "dp"), [(2, 1), (3, 1), (2, 2)])
def test_random_stages_under_random_plans(pp, dp):
    seeds = range(100 * pp + 10 * dp, 100 * pp + 10 * dp + 6)
    run_on_ranks(pp * dp, check_trials, {seed: random_trial(seed, pp, dp) for seed in seeds})
