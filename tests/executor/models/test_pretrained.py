"""The built-in model against `transformers`: loading, loss, gradients and export."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from pipeloom.executor.models import (
    build_stage,
    build_whole,
    check_exportable,
    check_weights,
    export_model,
    find_tokenizer,
    model_folder,
)
from pipeloom.executor.models.names import stored_parameters
from pipeloom.executor.parallel.tensor import sharding_of, whole_of
from pipeloom.simulator import InputError
from tests.executor.models.families import (
    CONFIGS,
    GPT,
    LLAMA,
    LOADED,
    assert_same_grads,
    batch,
    mean_loss,
    plan_for,
    stages_of,
    through,
    whole_grads,
)
from tests.ranks import run_on_ranks


def load_reference(name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def assert_matches(reference, plan, inputs, targets):
    reference.zero_grad()
    # Over a real vocabulary, torch's fp32 cross-entropy alone moves some gradients by 1e-3.
    logits = reference(inputs).logits.double()
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    expected.backward()
    stages = stages_of(plan)
    loss = mean_loss(plan, through(stages, inputs), targets)
    loss.backward()
    torch.testing.assert_close(loss, expected.float(), rtol=1e-5, atol=1e-5)
    theirs = {name: parameter.grad for name, parameter in reference.named_parameters()}
    joined = {
        name: torch.cat([theirs.pop(key).t() if transposed else theirs.pop(key) for key in keys])
        for name, (keys, transposed) in stored_parameters(plan.setup.model).items()
    }
    assert not theirs
    assert_same_grads(whole_grads(stages), joined)


@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize("family", CONFIGS)
def test_loss_and_gradients_equal_transformers(saved, family, flash):
    reference, folder = saved(family)
    plan = plan_for(folder, pp=4, layer_split=[0, 1, 1, 0], flash_attention=flash)
    assert check_weights(plan.setup)
    assert_matches(reference, plan, *batch())


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_first_loss_and_gradients_of_a_real_model(name):
    from transformers import AutoTokenizer

    plan = plan_for(name, pp=2)
    text = "A pipeline is only as fast as its slowest stage, naïvely."
    tokenizer, theirs = find_tokenizer(plan.setup), AutoTokenizer.from_pretrained(name)
    assert tokenizer.encode(text) == theirs(text).input_ids
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.end_tokens == {theirs.eos_token_id}
    tokens = torch.tensor([tokenizer.encode(text)])
    assert_matches(load_reference(name), plan, tokens[:, :-1], tokens[:, 1:])


def gathered_weights(folders):
    group, found = dist.group.WORLD, []
    for folder in folders:
        stage = build_stage(plan_for(folder, tp=2), 0, group=group)
        named = stage.named_parameters()
        found.append({name: whole_of(p, sharding_of(p), group) for name, p in named})
    return found


def test_tensor_parallel_peers_load_their_own_slices(saved):
    folders = [saved(family)[1] for family in ("gpt2", "llama-biased", "qwen3")]
    for folder, weights in zip(folders, run_on_ranks(2, gathered_weights, folders)[1]):
        expected = build_whole(plan_for(folder)).state_dict()
        torch.testing.assert_close(weights, dict(expected), rtol=0, atol=0)


def test_a_stage_opens_only_the_files_of_its_own_layers(saved, tmp_path):
    folder = shutil.copytree(saved("llama3")[1], tmp_path / "model")
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in files.items() if ".layers.1." in name}
    for file in set(files.values()) - needed:
        (folder / file).unlink()
    plan = plan_for(folder, pp=3, layer_split=[1, 1, 0])
    assert build_stage(plan, 1).layers["1"].down_proj.weight.any()
    with pytest.raises(InputError, match=r"lacks model-0000\d"):
        check_weights(plan.setup)


@pytest.fixture
def gpt2_folder(saved, tmp_path):
    return shutil.copytree(saved("gpt2")[1], tmp_path / "model")


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path)


def test_a_base_model_without_the_prefix_loads(saved, gpt2_folder):
    rewrite(gpt2_folder, lambda old: {k.removeprefix("transformer."): v for k, v in old.items()})
    assert_matches(saved("gpt2")[0], plan_for(gpt2_folder), *batch())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: {k: v for k, v in old.items() if "ln_f" not in k}, "no tensor .*ln_f"),
        (
            lambda old: old | {"transformer.wpe.weight": torch.zeros(3, 16)},
            r"\[3, 16\].*\[16, 16\]",
        ),
        (lambda old: {k: v.to(torch.int8) for k, v in old.items()}, "quantized to I8"),
    ],
)
def test_weights_that_disagree_with_the_config_are_refused(gpt2_folder, change, message):
    rewrite(gpt2_folder, change)
    with pytest.raises(InputError, match=message):
        check_weights(plan_for(gpt2_folder).setup)


def test_only_a_folder_without_any_weights_is_seeded(gpt2_folder):
    setup, path = plan_for(gpt2_folder).setup, gpt2_folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match="cannot be read"):
        check_weights(setup)
    pickled = path.rename(gpt2_folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"neither model\.safetensors"):
        check_weights(setup)
    pickled.unlink()
    assert not check_weights(setup)


@pytest.mark.parametrize("family", CONFIGS)
def test_transformers_loads_an_export(saved, family, tmp_path, monkeypatch):
    reference, folder = saved(family)
    plan = plan_for(folder)
    weights = build_whole(plan).get_parameter
    export_model(plan.setup, lambda name: 2 * weights(name), tmp_path)
    if "qwen" in family:  # Several files replace the single one.
        monkeypatch.setattr(model_folder, "FILE_BYTES", 4000)
    export_model(plan.setup, weights, tmp_path)
    assert (tmp_path / "model.safetensors").exists() == ("qwen" not in family)
    inputs, _ = batch()
    exported = load_reference(tmp_path)
    torch.testing.assert_close(exported(inputs).logits, reference(inputs).logits)
    assert exported.config.eos_token_id == 2
    assert plan_for(tmp_path).setup.model == plan.setup.model


@pytest.mark.parametrize("model", [GPT | {"dropout": 0.1}, LLAMA])
def test_a_seeded_model_exports(model, tmp_path):
    plan = plan_for(model)
    whole = build_whole(plan).eval()
    export_model(plan.setup, whole.get_parameter, tmp_path)
    inputs, _ = batch()
    torch.testing.assert_close(load_reference(tmp_path)(inputs).logits, whole(inputs))


def test_an_export_that_cannot_work_is_refused(tmp_path):
    with pytest.raises(InputError, match="kv_heads"):
        check_exportable(plan_for(GPT | {"kv_heads": 2}).setup)
    with pytest.raises(InputError, match="cannot be exported"):
        check_exportable(plan_for(LOADED).setup)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be written"):
        export_model(plan_for(GPT).setup, None, tmp_path / "file")


def test_a_model_without_a_tokenizer_reads_bytes():
    tokenizer = find_tokenizer(plan_for(GPT | {"vocab": 300}).setup)
    assert tokenizer.encode("aé") == [97, 195, 169]
    assert tokenizer.decode([97, 195, 169, 299]) == "aé\ufffd"
    with pytest.raises(InputError, match=r"token 97.*vocab is 37"):
        find_tokenizer(plan_for(GPT).setup).encode("a")


def test_a_folders_tokenizer_is_used_and_exported(gpt2_folder, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"?": 0, "warp": 5, "weft": 6}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.enable_truncation(1)
    words.save(str(gpt2_folder / "tokenizer.json"))
    plan = plan_for(gpt2_folder)
    export_model(plan.setup, build_whole(plan).get_parameter, tmp_path / "export")
    tokenizer = find_tokenizer(plan_for(tmp_path / "export").setup)
    assert (tokenizer.encode("weft warp"), tokenizer.end_tokens) == ([6, 5], {2})
    (gpt2_folder / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="cannot be read as a tokenizer"):
        find_tokenizer(plan.setup)
