"""The loss on held-out data, between training steps."""

import math

from pipeloom.executor.training.outcome import Metrics
from pipeloom.executor.training.trainer import RankModel

_SEED = 0  # Runs of different seeds are compared on the same sequences.


def validate_if_due(model: RankModel, step: int) -> Metrics:
    """Every rank calls this together. It changes nothing that training reads."""
    run, dataset = model.run, model.provider.val_dataset
    every = run.settings.val_every or run.last_step
    if dataset is None or (step % every and step != run.last_step):
        return {}
    setup = run.plan.setup
    firsts = range(0, len(dataset), setup.global_batch_size)[: run.settings.val_batches]
    total = count = 0.0
    for number, first in enumerate(firsts, 1):
        model.world.begin_phase(f"validating after step {step}, batch {number} of {len(firsts)}")
        mean, counted = model.evaluate(dataset, _SEED, first)
        total, count = total + float(mean) * counted, count + counted
    loss = total / count if count else math.nan
    return {"val_loss": loss if math.isfinite(loss) else None}
