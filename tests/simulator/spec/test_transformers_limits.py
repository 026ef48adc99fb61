import pytest

from pipeloom.simulator import InputError, Scenario, make_plan
from pipeloom.simulator.spec.transformers_limits import check_model_runs, runs_through_transformers

SIZES = '"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 99'


def setup_of(folder, config, **keys):
    (folder / "config.json").write_text(f'{{{SIZES}, "num_key_value_heads": 2, {config}}}')
    return make_plan(Scenario(model=str(folder), seq_len=16, **keys)).setup


@pytest.mark.parametrize(
    "config, keys, expected",
    [
        ('"model_type": "llama"', {}, False),
        ('"model_type": "llama"', {"lora_rank": 2}, True),
        ('"model_type": "llama", "hidden_act": "gelu"', {}, True),
        ('"model_type": "gemma2"', {}, True),
    ],
)
def test_what_the_built_in_model_cannot_match_runs_through_transformers(
    tmp_path, config, keys, expected
):
    setup = setup_of(tmp_path, config, **keys)
    assert runs_through_transformers(setup) == expected
    check_model_runs(setup.model, setup.to_scenario())


def test_such_a_model_is_simulated_with_tp_but_not_run_with_it(tmp_path):
    setup = setup_of(tmp_path, '"model_type": "gemma2"', tp=2)
    with pytest.raises(InputError, match="without tp: 2"):
        check_model_runs(setup.model, setup.to_scenario())


def test_an_inline_model_has_no_config_to_run_from():
    model = {"layers": 2, "hidden": 64, "heads": 4, "vocab": 99, "norm_placement": "both"}
    setup = make_plan(Scenario(model=model)).setup
    with pytest.raises(InputError, match="does not implement norm_placement"):
        check_model_runs(setup.model, setup)
