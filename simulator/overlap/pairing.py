"""Chooses which backwards of a plan overlap with the next forward."""

from collections.abc import Mapping

from pipeloom.simulator.draft import Draft
from pipeloom.simulator.jobs import Job, Pair


def add_pairs(draft: Draft) -> Draft:
    return draft


def with_priced_pairs(draft: Draft, pairs: Mapping[Job, Pair]) -> Draft:
    return draft
