"""Trainers of models that the host could not hold."""

from unittest import mock

from pipeloom.executor.models import builder as building
from pipeloom.executor.training import preparing
from pipeloom.executor.training.request import Request
from pipeloom.executor.training.trainer import Trainer
from tests.fake_cuda import fake_world


def large_run(scenario):
    with mock.patch.object(preparing, "check_memory"):
        return preparing.prepare(scenario, Request(no_profile=True))


def large_trainer(run):
    with mock.patch.object(building, "seed_weights"):  # The host would draw them for real.
        return Trainer(fake_world(), run)
