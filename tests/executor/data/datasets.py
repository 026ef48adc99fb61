"""Resolves a run as far as its data, without any rank."""

from pipeloom.executor.training.resolver import resolve_run
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.training.runs import GPT, scenario

BYTES = GPT | {"vocab": 256}


def resolved(data, model=BYTES, seq_len=8, **flags):
    model = model if isinstance(model, dict) else str(model)
    return resolve_run(scenario(model, seq_len=seq_len), RunOptions(data=data, **flags))


def rows(dataset):
    return [dataset[index] for index in range(len(dataset))]


def counted_bytes(dataset):
    return [bytes(targets[targets != -100].tolist()) for _, targets in rows(dataset)]
