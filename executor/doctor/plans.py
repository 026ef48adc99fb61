"""The doctor's small plans, for any number of ranks."""

from typing import Any

from pipeloom.executor.checkpoints.train_state import Progress, TrainingSettings
from pipeloom.executor.data.tokens import SeededTokens
from pipeloom.executor.launch import World
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.executor.training.run_data import RunData
from pipeloom.executor.training.trainer import Trainer
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.spec.framework import OWN_FRAMEWORK
from pipeloom.simulator.spec.run_options import RunOptions
from pipeloom.simulator.spec.scenario import Scenario

_MOST_PP, _MOST_TP = 16, 8
_DEEP_PP = 4  # Has middle ranks. Deeper pipelines cost time and show nothing new.
_MOST_SEQUENCES = 64  # One process computes the whole batch again, so large worlds get few each.
_HEAD_DIM = 8


def gradient_scenarios(ranks: int, on_gpus: bool) -> dict[str, Scenario]:
    """Return the layouts that this many ranks allow. What pp and tp leave over goes to dp."""
    pp, tp = _degree(ranks, _DEEP_PP, _MOST_PP), _degree(ranks, _MOST_TP, _MOST_TP)
    layouts: dict[str, dict[str, Any]] = {}
    if pp > 1 or ranks == 1:
        layouts["pp"] = {"pp": pp}
    if ranks > 1:
        layouts["dp"] = {}
    if tp > 1:
        layouts["tp"] = {"tp": tp}
    if ranks > 1:
        layouts["ZeRO"] = {"zero": 1}
    layouts["split backward"] = {"pp": pp, "schedule": "ZBV"}
    outer = _degree(ranks, 2, _MOST_PP)
    inner = _degree(ranks // outer, 2, _MOST_TP)
    if 1 < outer < ranks:
        layouts["mixed"] = {
            "pp": outer,
            "tp": inner,
            "zero": int(outer * inner < ranks),
            "sequence_parallel": inner > 1,
            "schedule": "ZBH1",
        }
    if on_gpus:  # They have other kernels for 16 bits, and fp16 is the type that all of them have.
        layouts["fp16"] = {"pp": pp, "dtype": "fp16"}
    return {name: _small_scenario(ranks, **keys) for name, keys in layouts.items()}


def step_scenario(ranks: int, preset: str, on_gpus: bool, crowded: bool = False) -> Scenario:
    """Return a plan whose jobs are long enough that the devices, not the host, set its pace.

    Ranks that take turns on their devices get a smaller one, to end in time.
    """
    pp = _degree(ranks, _DEEP_PP, _DEEP_PP)
    hidden, seq_len = (2048, 2048) if on_gpus else (256, 128)
    if crowded:
        hidden, seq_len = hidden // 2, seq_len // 4
    model = {"layers": 2 * pp, "hidden": hidden, "heads": hidden // 64, "vocab": 2 * hidden}
    return Scenario(
        model=model | {"gated_mlp": True},
        device=preset,
        framework=OWN_FRAMEWORK,
        gpus_per_node=ranks,  # The profile times all ranks' links as one tier.
        pp=pp,
        dp=ranks // pp,
        seq_len=seq_len,
        micro_batches=max(4, 2 * pp),
    )


def trainer_of(world: World, plan: Plan) -> Trainer:
    assert plan.setup.model is not None
    data = RunData(SeededTokens(0, plan.setup.model.vocab, plan.setup.seq_len))
    return Trainer(
        world, RunConfig(plan, RunOptions(), TrainingSettings(lr=1e-6), Progress(), 1, data)
    )


def describe(plan: Plan) -> str:
    setup = plan.setup
    words = [" × ".join(f"{axis} {size}" for axis, size in setup.mesh if size > 1) or "One rank"]
    words += [setup.schedule, setup.dtype]
    words += ["ZeRO"] * setup.zero + ["sequence parallel"] * setup.sequence_parallel
    return ", ".join(words)


def _small_scenario(ranks: int, pp: int = 1, tp: int = 1, **keys: Any) -> Scenario:
    dp = ranks // (pp * tp)
    model = {
        "layers": 2 * pp,
        "hidden": 6 * _HEAD_DIM,
        "heads": 2 * tp,
        "kv_heads": tp,
        "head_dim": _HEAD_DIM,
        "ffn_hidden": 40 * tp,
        "vocab": 101,
        "gated_mlp": True,
        "tied_embeddings": True,
    }
    return Scenario(
        model=model,
        pp=pp,
        tp=tp,
        dp=dp,
        seq_len=12 * tp,
        micro_batches=max(1, min(2 * pp + 1, _MOST_SEQUENCES // dp)),
        **{"dtype": "fp32"} | keys,
    )


def _degree(ranks: int, wanted: int, most: int) -> int:
    """Return the largest divisor up to `wanted`, or else the next one up to `most`, or else 1."""
    candidates = [*range(wanted, 1, -1), *range(wanted + 1, most + 1)]
    return next((size for size in candidates if ranks % size == 0), 1)
