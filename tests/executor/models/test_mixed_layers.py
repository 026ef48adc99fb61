"""The built-in model runs a list of layers that differ."""

from dataclasses import replace

import pytest
import torch

from pipeloom.executor.models import build_whole
from pipeloom.executor.models.names import stored_parameters
from pipeloom.simulator.costs.ops import stage_ops
from pipeloom.simulator.spec.models.parameters import parameter_count
from tests.executor.models.families import (
    CONFIGS,
    LOADED,
    VOCAB,
    assert_same_grads,
    batch,
    mean_loss,
    one_process,
    plan_for,
    stages_of,
    through,
    whole_grads,
)
from tests.mixed_models import variants


def with_layers(plan, layers):
    setup = replace(plan.setup, model=plan.setup.model.with_layers(layers), model_name=None)
    return replace(plan, setup=setup)


@pytest.mark.parametrize("flash", [True, False])
def test_alternating_windows_give_the_logits_and_gradients_of_transformers(flash, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    keys = CONFIGS["qwen3"][1] | {"num_hidden_layers": 3, "vocab_size": VOCAB}
    AutoConfig.for_model("qwen3", **keys).save_pretrained(tmp_path)
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    keys |= {"use_sliding_window": True, "sliding_window": 3, "layer_types": kinds}
    torch.manual_seed(0)
    reference = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **keys))
    for parameter in reference.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    plan = plan_for(tmp_path, pp=2, flash_attention=flash)
    full, _, sliding, _ = variants(plan.setup.model)
    plan = with_layers(plan, [sliding, full, sliding])
    stored = stored_parameters(plan.setup.model)

    def joined(name, of):
        return torch.cat([of(reference.get_parameter(part)) for part in stored[name].shapes])

    stages = stages_of(plan)
    for stage in stages:
        stage.load_state_dict({name: joined(name, torch.detach) for name in stage.state_dict()})
    inputs, targets = batch(tokens=7)
    logits, expected = through(stages, inputs), reference(inputs).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    mean_loss(plan, logits, targets).backward()
    torch.nn.functional.cross_entropy(expected.flatten(0, 1), targets.flatten()).backward()
    grads = {name: joined(name, lambda parameter: parameter.grad) for name in stored}
    assert_same_grads(whole_grads(stages), grads, tolerance=1e-3)


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_stages_of_mixed_layers_run_the_priced_ops_and_equal_one_process(recompute):
    model = LOADED | {"layers": 4, "sliding_window": None}
    plan = plan_for(model, pp=2, layer_split=[3, 1], recompute=recompute)
    plan = with_layers(plan, variants(plan.setup.model)[::-1])
    stages, (inputs, targets) = stages_of(plan), batch(tokens=7)
    priced = stage_ops(plan.setup, plan.stages[0], "F")
    assert [step.name for step in stages[0].steps] == [op.name for op in priced]
    mean_loss(plan, through(stages, inputs), targets).backward()
    _, expected = one_process(plan, inputs, targets)
    assert_same_grads(whole_grads(stages), expected)
    assert sum(grad.numel() for grad in expected.values()) == parameter_count(plan.setup.model)


@torch.no_grad()
def test_the_cache_has_each_layer_s_own_heads():
    plan = plan_for(LOADED | {"layers": 4, "sliding_window": None})
    whole, (inputs, _) = build_whole(with_layers(plan, variants(plan.setup.model))), batch(tokens=7)
    cache = whole.make_cache(2, 7)
    logits = [whole(part, cache=cache) for part in inputs.split([5, 1, 1], 1)]
    torch.testing.assert_close(torch.cat(logits, 1), whole(inputs))
    assert cache.nbytes == 2 * 2 * (2 + 2 + 2 + 4) * 7 * 6 * 4
