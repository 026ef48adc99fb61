import pytest

from pipeloom.simulator import InputError, Scenario
from pipeloom.simulator.spec.device import device_to_dict, load_device
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.typical_error import typical_error

DENSE = {"layers": 2, "hidden": 64, "heads": 4, "vocab": 128, "gated_mlp": True}
EXPERTS = DENSE | {"experts": 4, "experts_per_token": 2, "expert_ffn_hidden": 32}
DEVICE = {
    "base": "h100",
    "typical_error": 0.2,
    "errors": [
        {"framework": "nemo", "dense": 0.04, "experts": 0.13},
        {"framework": "foundry", "dense": 0.07},
        {"experts": 0.3},
    ],
}


def error_of(device, framework="megatron", model=DENSE):
    return typical_error(resolve(Scenario(model=model, device=device, framework=framework)))


@pytest.mark.parametrize(
    ("framework", "model", "expected"),
    [
        ("nemo", DENSE, 0.04),
        ("nemo", EXPERTS, 0.13),
        ("foundry", EXPERTS, 0.3),
        ("megatron", EXPERTS, 0.3),
        ("megatron", DENSE, 0.2),
    ],
)
def test_the_closest_entry_applies(framework, model, expected):
    assert error_of(DEVICE, framework, model) == expected
    assert error_of(device_to_dict(load_device(DEVICE)), framework, model) == expected


@pytest.mark.parametrize("model", [DENSE, EXPERTS])
def test_a_files_own_value_replaces_the_entries_of_its_base(model):
    assert error_of({"base": "a100-80gb", "typical_error": 0.011}, model=model) == 0.011


def test_a_file_without_a_value_has_the_errors_of_its_base():
    assert error_of({"base": "a100-80gb", "memory_gib": 64}) == error_of("a100-80gb")


def test_what_was_never_measured_is_less_certain():
    measured = error_of("a100-80gb")
    assert measured < error_of("a100-80gb", "torchtitan") < error_of("a100-80gb", model=EXPERTS)


def test_a_framework_given_twice_is_refused():
    with pytest.raises(InputError, match="nemo is given twice"):
        load_device({"base": "h100", "errors": [{"framework": "nemo", "dense": 0.1}] * 2})
