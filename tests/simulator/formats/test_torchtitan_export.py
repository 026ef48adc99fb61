"""Seeded exports, as torchtitan's own loader and placement rules understand them."""

import pytest

from pipeloom.simulator import InputError, Scenario, export, make_plan
from pipeloom.simulator.formats.importing import ImportOptions
from pipeloom.simulator.formats.torchtitan_import import read_torchtitan_config
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.spec.framework_limits import TORCHTITAN
from pipeloom.simulator.spec.models.torchtitan_flavors import FLAVORS, flavor_model, flavor_of
from tests.peers import ask
from tests.simulator.formats.random_exports import random_plans

SMALL = {"layers": 10, "hidden": 96, "heads": 12, "kv_heads": 4, "vocab": 1001, "gated_mlp": True}
# Stages, layers, and the layers that the embedding and the head count as.
SPLITS = [(pp, 32, *ends) for pp in (2, 3, 5, 7) for ends in ((1, 1), (0, 3))]
REMAT = {"none": "NoneType", "selective": "DefaultActivation", "full": "FullActivation"}


def matrix_weights(model):
    modules = [module for layer in model.list_layers() for module in layer.modules(model.hidden)]
    layers = sum(it.copies * it.rows * it.columns for it in modules if it.kind != "norm")
    return layers + model.vocab * model.hidden * (1 if model.tied_embeddings else 2)


@pytest.fixture(scope="module")
def asked():
    """torchtitan takes seconds to load, so all questions go at once."""
    choices = {"schedule": [*SCHEDULES], "framework": ("torchtitan",), "device": ("h100", "b200")}
    own_sizes = [SMALL, SMALL | {"tied_embeddings": True}, "tiny-llama"]
    plans = random_plans("torchtitan", TORCHTITAN, own_sizes, each=12, **choices)
    with_experts = ["qwen3-30b-a3b", flavor_model(("deepseek_v3", "16B"))]
    plans += random_plans("torchtitan", TORCHTITAN, with_experts, each=7, **choices)
    named = [flavor_model(flavor) for flavor in FLAVORS if flavor[1] != "debugmodel"]
    plans += [make_plan(Scenario(model=model, micro_batches=1)) for model in named]
    questions = [{"text": export(it, "torchtitan").text, "gpus": it.setup.gpus} for it in plans]
    answers = ask("titan", questions + [{"split": case} for case in SPLITS])
    assert [answer["error"] for answer in answers if "error" in answer][:3] == []
    return list(zip(plans, answers)), answers[len(plans) :]


@pytest.fixture
def judged(asked):
    return asked[0]


@pytest.mark.peers
def test_torchtitan_builds_the_model_that_was_priced(judged):
    for plan, found in judged:
        model = plan.setup.model
        priced = (matrix_weights(model), model.heads)
        assert (found["weights"], found["heads"]) == priced, flavor_of(model)


@pytest.mark.peers
def test_torchtitan_gets_the_plans_layout_and_batch(judged):
    for plan, found in judged:
        setup, layout, training = plan.setup, found["parallelism"], found["training"]
        axes = ("tensor", "context", "expert", "pipeline")
        degrees = [layout[f"{axis}_parallel_degree"] for axis in axes]
        assert degrees == [setup.tp, setup.cp, setup.ep, setup.pp]
        assert layout["data_parallel_shard_degree"] == (setup.dp if setup.zero else 1)
        assert (layout["fsdp_reshard_after_forward"] == "always") == (setup.zero == 3)
        tokens = training["num_tokens_per_microbatch_per_dp_rank"]
        assert tokens == setup.micro_batch_size * setup.seq_len
        assert training["num_tokens_per_train_step"] == tokens * setup.micro_batches * setup.dp
        assert found["remat"].startswith(REMAT[setup.recompute])
        assert ("Ulysses" in found["attention"]) == (setup.cp_exchange == "all_to_all")


@pytest.mark.peers
def test_torchtitan_puts_each_stage_where_its_jobs_are(judged):
    pipelines = [(plan, found) for plan, found in judged if plan.setup.pp > 1]
    names = {found["parallelism"]["pipeline_parallel_schedule"] for _, found in pipelines}
    assert names >= {"1F1B", "Interleaved1F1B", "ZBVZeroBubble"}
    for plan, found in pipelines:
        assert found["csv"] == export(plan, "torch-csv").text
        assert found["stages"] == [sorted({job.stage for job in jobs}) for jobs in plan.jobs]
        assert found["parallelism"]["num_pp_microbatches"] == plan.setup.micro_batches
        modules = found["parallelism"]["pipeline_parallel_module_fqns_per_model_part"]
        assert modules[0].pop(0) == "tok_embeddings"
        assert [modules[-1].pop(), modules[-1].pop()] == ["lm_head", "norm"]
        assert modules == [[f"layers.{i}" for i in stage.layers] for stage in plan.stages]


@pytest.mark.peers
def test_a_config_without_a_split_is_read_with_torchtitans_own(asked):
    for (pp, _, first, last), split in zip(SPLITS, asked[1], strict=True):
        keys = {"degree": pp, "first_stage_less_layers": first, "last_stage_less_layers": last}
        layout = {f"pipeline_parallel_{key}": value for key, value in keys.items()}
        config = {"model": {"flavor": "8B"}, "parallelism": layout}
        assert list(read_torchtitan_config(config, ImportOptions()).scenario.layer_split) == split


def test_a_placement_that_torchtitan_cannot_make_is_refused(tmp_path):
    (tmp_path / "blocks.csv").write_text("0F0,1F0,1B0,0B0\n2F0,3F0,3B0,2B0\n")
    plan = make_plan(Scenario(model="tiny-llama", pp=2, schedule=str(tmp_path / "blocks.csv")))
    with pytest.raises(InputError, match="stages are on ranks 0, 0, 1, 1"):
        export(plan, "torchtitan")
