"""Lists of recomputed parts and `recompute_layers`: the ops that run again, and the gradients."""

from collections import Counter

import pytest
import torch
from torch import nn

from pipeloom.executor import Pipeline
from pipeloom.executor.models import build_stage
from pipeloom.simulator import InputError
from pipeloom.simulator.costs.ops import stage_ops
from tests.executor.models.families import DIRECT_QUERIES, GPT, LATENT, LOADED, batch, plan_for
from tests.executor.models.layouts import check_against_one_process
from tests.executor.models.test_order import interleaved, named, plan_with, record_steps
from tests.ranks import run_on_ranks

CHOICES = [
    {"recompute": ["attention"]},
    {"recompute": ["mlp"]},
    {"recompute": ["norms"]},
    {"recompute": ["attention", "mlp", "norms"]},
    {"recompute": "full", "recompute_layers": 1},
]


@pytest.mark.parametrize("model", [GPT, LATENT, DIRECT_QUERIES], ids=["gpt", "latent", "direct"])
def test_the_backward_runs_again_what_the_cost_model_says(model):
    for keys in CHOICES:
        plan, events = plan_for(model, flash_attention=False, **keys), []
        stage = record_steps(build_stage(plan, 0), events)
        for layer in stage.layers.values():
            for name in ("attention_norm", "mlp_norm"):
                norm = layer.get_submodule(name)
                norm.forward = named(name, norm.forward, events)
        output = stage(batch()[0])
        events.clear()
        output.sum().backward()
        priced = (op.name for op in stage_ops(plan.setup, stage.stage, "B") if op.recomputed)
        assert Counter(events) == Counter(priced), keys


def test_gradients_equal_one_process_with_deferred_weight_gradients_and_in_pairs():
    parts = {"recompute": ["attention", "mlp", "norms"], "sequence_parallel": True}
    paired = plan_with(GPT, schedule="Eager1F1B", tp_overlap="paddle", **parts)
    assert interleaved(paired)
    layout = {"pp": 2, "tp": 2, "schedule": "ZBH1", "micro_batches": 2}
    plans = [
        paired,
        plan_for(LATENT, fp32_residual=True, **layout, **parts),
        plan_for(LOADED, recompute=["norms"], **layout),
        plan_for(LOADED | {"layers": 4}, recompute="full", recompute_layers=[1, 0], **layout),
    ]
    run_on_ranks(4, check_against_one_process, [(plan, False) for plan in plans])


class Choosing(nn.Linear):
    def recompute_first(self, count):
        self.recomputed = count


def own_stages():
    def pipeline(build, counts):
        keys = {"schedule": "Interleaved1F1B", "recompute": "full", "recompute_layers": counts}
        plan = plan_for(GPT | {"layers": 4}, layer_split=[2, 2], **keys)
        return Pipeline(plan, build, nn.functional.mse_loss)

    forwards, whole_or_none = Counter(), pipeline(lambda _: nn.Linear(4, 4), [2, 0])
    for index, stage in whole_or_none.stages.items():
        stage.register_forward_hook(lambda *_, index=index: forwards.update([index]))
    whole_or_none.step(torch.ones(1, 4), torch.ones(1, 4))
    assert forwards == {0: 2, 1: 1}
    assert pipeline(lambda _: Choosing(4, 4), 1).stages[1].recomputed == 1
    with pytest.raises(InputError, match=r"1 of the 2 layers of stage 0.*recompute_first"):
        pipeline(lambda _: nn.Linear(4, 4), 1)
    with pytest.raises(InputError, match=r"recompute: \[mlp\] needs the built-in model"):
        Pipeline(plan_for(GPT, recompute=["mlp"]), lambda _: nn.Linear(4, 4), nn.MSELoss())


def test_your_own_stages_recompute_the_layers_asked_for_or_are_refused():
    run_on_ranks(1, own_stages)
