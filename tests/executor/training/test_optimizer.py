import math
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pipeloom.executor import Pipeline
from pipeloom.executor.checkpoints.shards import shards_of_rank
from pipeloom.executor.checkpoints.train_state import Progress, TrainingSettings
from pipeloom.executor.data.batches import read_batch
from pipeloom.executor.models import build_whole
from pipeloom.executor.training.optimizer import Optimizer
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.executor.training.trainer import Trainer
from pipeloom.simulator import Scenario, make_plan
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.training.runs import (
    GPT,
    LLAMA,
    STAGES,
    execute,
    saved_weights,
    scenario,
    world_of_pool,
)
from tests.ranks import RanksFailed, run_on_ranks

# Without a key bias, whose true gradient is 0 and whose rounding noise Adam would amplify.
_TIED = GPT | {"qkv_bias": False}


def _plain_training(run):
    """The same run as torch's documentation would write it."""
    model, settings = build_whole(run.plan, seed=run.settings.seed), run.settings
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, settings.lr, weight_decay=settings.weight_decay)
    losses, norms, size = [], [], run.plan.setup.global_batch_size
    for step in run.steps:
        inputs, targets = read_batch(run.tokens, 0, range((step - 1) * size, step * size))
        loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = settings.lr_at(step)
        optimizer.step()
        losses.append(loss.item())
        norms.append(norm.item())
    return losses, norms, {name: weight.detach() for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        ({"model": LLAMA, "pp": 2, "tp": 2, "dp": 2, "zero": 1}, {"clip_norm": 0.5}),
        ({"model": _TIED, "dp": 4, "zero": 1}, {"clip_norm": 0, "weight_decay": 0.5}),
        ({"model": _TIED, "pp": 2, "dp": 2}, {"lr_schedule": "cosine", "warmup_steps": 2}),
    ],
)
def test_updates_equal_torchs_adamw_in_one_process(keys, flags, tmp_path):
    flags |= {"steps": 4, "lr": 0.01}
    losses, norms, weights = _plain_training(resolve_run(scenario(**keys), RunOptions(**flags)))
    result = execute(scenario(**keys), out=tmp_path, **flags)
    assert result["losses"] == pytest.approx(losses, rel=1e-5)
    assert result["grad_norms"] == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(saved_weights(tmp_path), weights, rtol=0, atol=1e-4)


def _train_and_show(run, name):
    trainer = Trainer(world_of_pool(), run)
    rows = [trainer.step(step) for step in run.steps]
    copies = [(shard.tensor.detach(), own) for shard, own in trainer.optimizer.weights()]
    return rows, [copy for shard, copy in zip(trainer.shards, copies) if shard.name == name]


@pytest.mark.parametrize("schedule", ["1F1B", "ZBV"])
def test_tied_embeddings_stay_equal_and_count_once(schedule):
    run = resolve_run(scenario(_TIED, pp=2, schedule=schedule), RunOptions(steps=10, lr=0.01))
    _, norms, weights = _plain_training(run)
    ranks = run_on_ranks(2, _train_and_show, run, "embedding.weight")
    first, *others = (weight for _, copies in ranks for weight, _ in copies)
    # A V schedule has both ends on one rank, where they share the weight.
    assert [torch.equal(first, other) for other in others] == ([] if schedule == "ZBV" else [True])
    torch.testing.assert_close(first, weights["embedding.weight"], rtol=0, atol=1e-4)
    assert [row["grad_norm"] for row in ranks[0][0]] == pytest.approx(norms, rel=1e-4)


def _step_on_gradients(by_rank):
    plan = make_plan(Scenario(pp=2, micro_batches=1, device="cpu"))
    pipeline = Pipeline(plan, lambda index: nn.Linear(1, 1, bias=False), nn.functional.mse_loss)
    optimizer = Optimizer(pipeline, shards_of_rank(pipeline, ()), TrainingSettings(clip_norm=1), {})
    [state], [weight] = optimizer.states, pipeline.parameters()
    before = weight.item()
    weight.grad = torch.full((1, 1), by_rank[dist.get_rank()])
    norm = optimizer.step(lr=0.1).item()
    # After one step, Adam's first moment is a tenth of the gradient that it was given.
    return norm, 10 * state.exp_avg.item(), weight.item() - before, state.updates.item()


def test_every_rank_clips_by_the_global_norm():
    norms, used, _, _ = zip(*run_on_ranks(2, _step_on_gradients, [3.0, 4.0]))
    assert norms == pytest.approx([5, 5])
    assert used == pytest.approx([3 * 0.2, 4 * 0.2], rel=1e-5)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_one_ranks_non_finite_gradient_changes_nothing_on_any(bad):
    for norm, *changes in run_on_ranks(2, _step_on_gradients, [3.0, bad]):
        assert not math.isfinite(norm)
        assert changes == [0, 0, 0]


def test_a_run_reports_a_skipped_step_and_goes_on():
    result = execute(Scenario(pp=2), stages=f"{STAGES}:overflows_in_step_2", steps=3)
    assert result["ok"] and result["skipped_steps"] == [2]
    assert [loss is None for loss in result["losses"]] == [False, True, False]
    assert "1 of 3 updates were skipped" in result["notes"][-1]


def test_a_run_that_diverges_fails():
    flags = {"stages": f"{STAGES}:never_finite"}
    short = execute(Scenario(micro_batches=1), steps=3, **flags)
    assert not short["ok"] and not short["trained"] and "diverged" in short["error"]
    with pytest.raises(RanksFailed, match="no gradient since step 1 has been finite"):
        execute(Scenario(micro_batches=1), steps=1000, **flags)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_updates_too_small_for_16_bits_add_up_in_the_master(dtype):
    run = resolve_run(scenario(dtype=dtype), RunOptions(steps=3, lr=1e-5))
    [(_, [(gain, master)])] = run_on_ranks(1, _train_and_show, run, "final_norm.weight")
    assert gain.element_size() == 2 and (gain == 1).all()
    assert master.dtype == torch.float32
    assert (master - 1).abs().max() == pytest.approx(3e-5, rel=0.1)


def test_fp16_halves_its_scale_until_the_gradients_fit():
    run = resolve_run(scenario(pp=2, dtype="fp16"), RunOptions(steps=10))
    run = replace(run, start=Progress(loss_scale=2.0**22))
    (rows, _), _ = run_on_ranks(2, _train_and_show, run, None)
    skipped = [row["grad_norm"] is None for row in rows]
    assert skipped[0] and not skipped[-1]
    assert rows[-1]["loss_scale"] == 2.0 ** (22 - sum(skipped))


def test_the_loss_scale_doubles_after_200_finite_steps():
    progress = first = Progress()
    for _ in range(200):
        assert progress.loss_scale == first.loss_scale
        progress = progress.after_step(1, finite=True, scales_loss=True)
    assert progress.loss_scale == 2 * first.loss_scale


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 0.775, 0.55, 0.325, 0.1, 0.1]),
        ("cosine", [0.5, 1, 0.8682, 0.55, 0.2318, 0.1, 0.1]),
    ],
)
def test_the_learning_rate_rises_and_falls(shape, expected):
    settings = TrainingSettings(lr=1, lr_schedule=shape, warmup_steps=2, decay_steps=6)
    assert [settings.lr_at(step) for step in range(1, 8)] == pytest.approx(expected, abs=1e-4)
