"""Trainers of models that the host could not hold."""

from unittest import mock

from pipeloom.executor.models import builder
from pipeloom.executor.training import resolver
from pipeloom.executor.training.trainer import Trainer
from pipeloom.simulator.spec.run_options import RunOptions
from tests.fake_cuda import fake_world


def large_run(scenario):
    with mock.patch.object(resolver, "check_memory"):
        return resolver.resolve_run(scenario, RunOptions(no_profile=True))


def large_trainer(run):
    # The host would draw them for real. A mock would keep its arguments alive.
    with mock.patch.object(builder, "seed_weights", lambda *_: None):
        return Trainer(fake_world(), run)
