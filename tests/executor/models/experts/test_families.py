"""The built-in expert models against `transformers`: loading, logits, gradients and export."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeloom.executor import InferencePipeline
from pipeloom.executor.inference.resolver import GenerateOptions, resolve_generation
from pipeloom.executor.models import build_whole, check_exportable, check_weights, export_model
from pipeloom.executor.models.experts.names import in_common_spelling, stacked_place
from pipeloom.executor.models.names import stored_parameters
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.simulator import InputError, make_plan
from pipeloom.simulator.spec.run_options import RunOptions
from pipeloom.simulator.spec.transformers_limits import MTP_NOTE
from tests.executor.models.experts.references import (
    BALANCE_WEIGHT,
    CONFIGS,
    LOADED_SPARSE,
    SPARSE,
    random_reference,
    with_balance,
)
from tests.executor.models.families import assert_same_grads, batch, plan_for
from tests.executor.models.test_pretrained import load_reference
from tests.executor.training.runs import execute, resume, scenario
from tests.ranks import run_on_ranks


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """`stacked` saves the experts as they lie in memory, and not as the hub has them."""

    @functools.cache
    def save(family, stacked=False):
        reference, folder = random_reference(family), tmp_path_factory.mktemp(family)
        reference.save_pretrained(folder, save_original_format=not stacked, max_shard_size="20KB")
        return reference, folder

    return save


def cross_entropy(logits, targets):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def balancing_loss(reference, inputs):
    """Return the logits, and the published formula over the choices of `transformers`' routers."""
    routed = []
    gates = [module for name, module in reference.named_modules() if name.endswith("mlp.gate")]
    hooks = [gate.register_forward_hook(lambda _, __, out: routed.append(out)) for gate in gates]
    logits = reference(inputs).logits
    for hook in hooks:
        hook.remove()
    terms = []
    for scores, _, choices in routed:
        is_sigmoid = reference.config.model_type == "deepseek_v3"
        scores = scores.sigmoid() if is_sigmoid else scores.softmax(-1)
        for own, chosen in zip(scores.chunk(len(inputs)), choices.chunk(len(inputs))):
            shares = chosen.flatten().bincount(minlength=own.size(1)) / chosen.numel()
            terms.append(own.size(1) * shares @ (own / own.sum(1, keepdim=True)).mean(0))
    return logits, torch.stack(terms).mean()


def their_grads(reference, model):
    theirs = {name: parameter.grad for name, parameter in reference.named_parameters()}

    def grad(key):
        if place := stacked_place(key):
            return theirs[place.key][place.expert].chunk(place.sections)[place.section]
        return theirs[in_common_spelling(key)]

    return {
        name: torch.cat([grad(key).t() if transposed else grad(key) for key in keys])
        for name, (keys, transposed) in stored_parameters(model).items()
        if not name.endswith("choice_bias")
    }


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("family", CONFIGS)
def test_logits_and_gradients_with_the_balancing_loss_equal_transformers(saved, family, stacked):
    reference, folder = saved(family, stacked)
    names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert any(name.endswith("gate_up_proj") for name in names) == stacked
    inputs, targets = batch(3, 7)
    expected, balancing = balancing_loss(reference, inputs)
    (cross_entropy(expected, targets) + BALANCE_WEIGHT * balancing).backward()
    plan = plan_for(folder, micro_batch_size=3, micro_batches=1)
    assert check_weights(plan.setup)
    whole = build_whole(plan)
    with_balance(plan, [whole])
    logits = whole(inputs)
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    cross_entropy(logits, targets).backward()
    grads = {name: parameter.grad for name, parameter in whole.named_parameters()}
    assert_same_grads(grads, their_grads(reference, whole.model))


@pytest.mark.parametrize("family", [*CONFIGS, "inline"])
def test_transformers_loads_an_export(saved, family, tmp_path):
    plan = plan_for(SPARSE if family == "inline" else saved(family)[1])
    whole, (inputs, _) = build_whole(plan), batch()
    export_model(plan.setup, whole.state_dict().__getitem__, tmp_path)
    torch.testing.assert_close(
        load_reference(tmp_path)(inputs).logits, whole(inputs), rtol=1e-4, atol=1e-4
    )
    if family != "inline":
        theirs = json.loads((saved(family)[1] / "model.safetensors.index.json").read_text())
        assert load_file(tmp_path / "model.safetensors").keys() == theirs["weight_map"].keys()


def test_experts_that_no_family_has_cannot_be_exported():
    with pytest.raises(InputError, match=r"cannot be exported.*shared_experts"):
        check_exportable(plan_for(SPARSE | {"shared_experts": 1}).setup)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_file_that_lacks_an_expert_is_refused(saved, stacked, tmp_path):
    _, folder = saved("mixtral", stacked)
    shutil.copy(folder / "config.json", tmp_path)
    tensors = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    kept = {k: v[:5] if v.ndim == 3 else v for k, v in tensors.items() if "experts.5." not in k}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"shape \[5, 48, 16\]" if stacked else "experts.5.w1"):
        check_weights(plan_for(tmp_path).setup)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"router_groups": 5}, "router_groups 5 does not divide the 12 experts"),
        ({"router_groups": 6, "router_groups_per_token": 1}, "cannot find 3 of the 12"),
    ],
)
def test_groups_that_cannot_route_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        build_whole(plan_for(LOADED_SPARSE | keys))


PROMPTS = [[3, 4, 5], [6], [7, 8], [9, 10, 11, 12], [13]]


def generated(cases, end):
    pipelines = (InferencePipeline(plan_for(folder, **keys)) for folder, keys in cases)
    return [own.generate(PROMPTS, 4, end_tokens=[end]).token_ids for own in pipelines]


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3"])
def test_generation_equals_transformers_on_every_layout(saved, family):
    reference, folder = saved(family)
    whole = [
        reference.generate(torch.tensor([ids]), max_new_tokens=4, eos_token_id=None)[
            0, -4:
        ].tolist()
        for ids in PROMPTS
    ]
    end = whole[0][0]  # One replica is done long before the other.
    expected = [ids[: ids.index(end) + 1] if end in ids else ids for ids in whole]
    layouts = [{"pp": 2, "dp": 2, "ep": 2}, {"pp": 2, "tp": 2}]
    cases = [(folder, keys) for keys in layouts]
    cases.append((saved(family, True)[1], {"tp": 2, "dp": 2, "ep": 2}))
    assert run_on_ranks(4, generated, cases, end) == [[expected] * len(cases)] * 4


def evaluated(source):
    return execute(source, eval=True, steps=1)["loss"]


def test_sharded_ranks_load_the_routers_bias(saved):
    folder = str(saved("deepseek_v3")[1])
    sharded = scenario(folder, dp=4, ep=2, zero=3)
    assert evaluated(sharded) == pytest.approx(evaluated(scenario(folder)), rel=1e-5)


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v2", "deepseek_v3"]
)
def test_a_config_with_the_defaults_of_transformers_runs_as_the_built_in_model(family, tmp_path):
    from transformers import AutoConfig

    keys = {"num_hidden_layers": 4, "hidden_size": 128, "vocab_size": 99}
    AutoConfig.for_model(family, **keys).save_pretrained(tmp_path)
    source = scenario(str(tmp_path), dp=2, ep=2)
    run = resolve_run(source, RunOptions(export=tmp_path / "model"), elsewhere=True)
    assert run.transformers is None and run.plan.setup.model.experts


def test_multi_token_prediction_in_a_config_is_left_out_with_a_note(saved, tmp_path):
    reference, folder = saved("deepseek_v3")
    hub = shutil.copytree(folder, tmp_path / "hub")
    config = json.loads((hub / "config.json").read_text())
    stated = {key: value for key, value in config.items() if key != "num_mtp_layers"}
    stated |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    source = scenario(str(hub), pp=2, dp=2, ep=2, ep_overlap=True, global_batch_size=8)

    def state(layers):
        (hub / "config.json").write_text(json.dumps(stated | {"num_nextn_predict_layers": layers}))

    state(0)
    without = resolve_run(source, RunOptions()).plan
    state(1)
    assert resolve_run(source, RunOptions()).plan.programs == without.programs
    assert (
        MTP_NOTE
        in resolve_generation(source, GenerateOptions(prompts=["!"], max_new_tokens=1)).notes
    )
    priced = make_plan(source)
    assert priced.setup.model.mtp_layers == 1
    assert execute(priced, steps=1, lr=0, verify=True, out=tmp_path / "run")["ok"]
    result = resume(
        tmp_path / "run", {"ep": 1, "ep_overlap": False}, steps=2, export=tmp_path / "model"
    )
    assert MTP_NOTE in result["notes"]
    inputs, _ = batch()
    exported = load_reference(tmp_path / "model")
    torch.testing.assert_close(exported(inputs).logits, reference(inputs).logits)
    with pytest.raises(InputError, match="does not implement mtp_layers"):
        resolve_run(scenario(SPARSE | {"mtp_layers": 1}), RunOptions())
