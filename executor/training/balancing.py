"""A run's balancing loss and expert load: their setting, and their figures in the metrics."""

import math
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from torch import nn

from pipeloom.executor.checkpoints.train_state import TrainingSettings
from pipeloom.executor.models import TransformerStage
from pipeloom.executor.models.experts.balance import Balance, ExpertLoad
from pipeloom.executor.training.outcome import Metrics, Outcome
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.run_options import RunOptions

_WEIGHT_FROM_SCRATCH = 0.01  # Switch Transformer's.


def with_balance_weight(
    settings: TrainingSettings, options: RunOptions, built_in: Model | None, is_seeded: bool
) -> TrainingSettings:
    """A pretrained router is balanced already, and `transformers` too adds no loss unless asked."""
    if not (built_in and built_in.experts):
        if options.balance_weight is not None:
            raise InputError(
                "--balance-weight needs the built-in model, with experts. Remove it. A model that "
                "runs through transformers follows output_router_logits and router_aux_loss_coef "
                "in its config.json.",
                "balance_weight",
            )
    elif is_seeded and options.balance_weight is None:
        return settings.model_copy(update={"balance_weight": _WEIGHT_FROM_SCRATCH})
    return settings


def attach_balance(run: RunConfig, stages: Iterable[nn.Module]) -> Balance | None:
    """Give the built-in model's stages one `Balance`. Other models have none."""
    own = [stage for stage in stages if isinstance(stage, TransformerStage) and stage.model.experts]
    if not own:
        return None
    balance = Balance(run.plan.setup, run.settings.balance_weight, own[0].experts)
    for stage in own:
        stage.balance = balance
    return balance


def load_metrics(load: ExpertLoad) -> Metrics:
    busiest = (load.rows.amax(1) / load.rows.mean(1)).nan_to_num(1)  # All may be padding.
    return {
        "balance_loss": load.balance_loss if math.isfinite(load.balance_loss) else None,
        "expert_imbalance": load.imbalance,
        "busiest_expert": float(busiest.mean()),
    }


def load_summary(outcome: Outcome) -> dict[str, Any]:
    """Return the keys that a run with experts adds to its result."""
    if outcome.expert_load is None:
        return {}
    return {
        "balance_losses": [row["balance_loss"] for row in outcome.metrics],
        "expert_imbalance": fmean(row["expert_imbalance"] or 1 for row in outcome.metrics),
        "expert_load": outcome.expert_load,
    }
