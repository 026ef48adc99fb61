import json

import pytest

from pipeloom.simulator import InputError, Scenario, simulate
from pipeloom.simulator.plan.plan_file import plan_from_dict, plan_to_dict
from pipeloom.simulator.spec.models.experts import ExpertMlp
from pipeloom.simulator.spec.models.hf_config import model_from_config
from pipeloom.simulator.spec.models.hf_families import family_names
from pipeloom.simulator.spec.models.keys import EXTENDED_KEYS
from pipeloom.simulator.spec.models.model import InlineModel

DENSE = {"layers": 4, "hidden": 48, "heads": 6, "vocab": 101, "gated_mlp": True, "ffn_hidden": 80}
SPARSE = DENSE | {"experts": 6, "experts_per_token": 2}
TYPES = {"granitemoehybrid": ["attention"] * 32}


def completed(keys):
    return InlineModel.parse(keys).complete(64)


def test_keys_that_change_nothing_leave_a_model_as_older_releases_store_it():
    idle = {"shared_experts": 0, "mtp_layers": 0, "norm_kind": "rms_norm", "rotary_dim": 8}
    model = completed(DENSE | idle)
    assert model == completed(DENSE)
    assert not model.model_dump().keys() & set(EXTENDED_KEYS)
    model.check_runnable()


@pytest.mark.parametrize(
    ("keys", "sparse"),
    [({}, [0, 1, 2, 3]), ({"dense_layers": 1}, [1, 2, 3]), ({"expert_layers": [1, 3]}, [1, 3])],
)
def test_experts_are_in_the_layers_that_the_keys_name(keys, sparse):
    mlps = [layer.mlp for layer in completed(SPARSE | keys | {"shared_experts": 2}).layer_specs]
    assert [index for index, mlp in enumerate(mlps) if isinstance(mlp, ExpertMlp)] == sparse
    assert (mlps[3].ffn_hidden, mlps[3].shared_ffn_hidden) == (80, 160)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (DENSE | {"experts": 8}, "experts needs experts_per_token"),
        (DENSE | {"shared_experts": 1}, "shared_experts needs experts"),
        (SPARSE | {"experts_per_token": 7}, "7 is more than the 6 experts"),
        (SPARSE | {"dense_layers": 4}, "leaves none of the 4 layers"),
        (SPARSE | {"expert_layers": [4]}, "layers are 0 to 3"),
        (SPARSE | {"expert_layers": [2], "dense_layers": 1}, "does not go with"),
        (DENSE | {"q_latent": 16}, "q_latent needs kv_latent"),
        (DENSE | {"kv_latent": 16, "kv_heads": 2}, "kv_heads is 2"),
        (DENSE | {"kv_latent": 16, "head_dim": 8}, "head_dim 8 is not qk_nope_dim 128"),
        (DENSE | {"kv_latent": 16, "gated_mlp": False}, "needs rotary positions"),
        (DENSE | {"full_attention_layers": [0]}, "needs sliding_window"),
        (DENSE | {"rotary_dim": 10}, "exceeds head_dim 8"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        completed(keys)


@pytest.mark.parametrize(
    "keys",
    [{"mtp_layers": 1}, {"norm_placement": "both"}, {"positions": "none"}],
)
def test_a_key_that_the_executor_lacks_is_named(keys):
    with pytest.raises(InputError, match=next(iter(keys))):
        completed(DENSE | keys).check_runnable()


def test_every_key_that_a_family_uses_is_priced_and_survives_a_stored_plan():
    seen = set()
    for family in family_names():
        model = model_from_config({"model_type": family, "layer_types": TYPES.get(family)})
        uses = {(key, getattr(model, key)) for key in ("positions", "norm_placement", "norm_kind")}
        if (uses := uses | set(model.extended_keys)) <= seen:
            continue
        seen |= uses
        result = simulate(Scenario(model=model.model_dump(), pp=2, micro_batches=2))
        stored = json.loads(json.dumps(plan_to_dict(result.plan)))
        assert plan_from_dict(stored).setup.model == model
    assert seen >= {"experts", "kv_latent", "full_attention_layers", "attention_sinks"}
