import itertools
from statistics import mean

import pytest

from pipeloom.simulator import InputError, Scenario, simulate
from pipeloom.simulator.costs.blocks import block_costs
from pipeloom.simulator.costs.op import Exchange, Routing
from pipeloom.simulator.costs.op_times import hardware_of, time_op
from pipeloom.simulator.costs.ops import block_of
from pipeloom.simulator.costs.throughput import flops_per_token
from pipeloom.simulator.costs.topology import exchange_us
from pipeloom.simulator.costs.workload import workload_of
from pipeloom.simulator.spec.models.lookup import find_model
from pipeloom.simulator.spec.models.parameters import active_parameter_count, block_parameters
from pipeloom.simulator.spec.resolver import resolve

HIDDEN, WIDTH, EXPERTS, CHOSEN, TOKENS = 768, 360, 12, 3, 1440
DENSE = {"layers": 2, "hidden": HIDDEN, "heads": 12, "vocab": 1000, "gated_mlp": True}
MODEL = DENSE | {"experts": EXPERTS, "experts_per_token": CHOSEN, "expert_ffn_hidden": WIDTH}
# Without latency, a time is bytes over a rate.
DEVICE = {
    "base": "h100",
    "intra_node_gb_s": 100,
    "inter_node_gbit_s": 80,
    **dict.fromkeys(["intra_node_efficiency", "inter_node_efficiency"], 1),
    **dict.fromkeys(["intra_node_latency_us", "inter_node_latency_us"], 0),
}
INSIDE, BETWEEN = 1e5, 1e4  # Bytes per µs.
FRAMEWORK = {"all_to_all_speed": 1, "expert_host_us": 0}
LAYOUTS = [
    {"tp": tp, "cp": cp, "dp": 6, "ep": ep, "expert_tp": expert_tp, "sequence_parallel": sharded}
    for tp, cp, ep, expert_tp, sharded in itertools.product(
        [1, 2], [1, 2], [1, 3, 6], [1, 2], [False, True]
    )
    if tp * cp * 6 % (ep * expert_tp) == 0 and (tp > 1 or not sharded)
]


def setup_of(**keys):
    common = {"model": MODEL, "device": DEVICE, "framework": FRAMEWORK, "seq_len": TOKENS}
    return resolve(Scenario(**common | keys))


def layer_ops(setup, kind="F"):
    return block_of(workload_of(setup), setup.model.layer_specs[-1], False).ops[kind]


def layer_cost(**keys):
    return block_costs(setup_of(**keys)).layers[-1]


@pytest.mark.parametrize(
    ("name", "billions", "within"),
    # As their makers state them.
    [
        ("mixtral-8x7b", 12.9, 0.05),
        ("mixtral-8x22b", 39, 0.5),
        ("qwen3-30b-a3b", 3.3, 0.1),
        ("qwen3-235b-a22b", 22, 0.5),
        ("deepseek-v2", 21, 0.5),
        ("deepseek-v3", 37, 0.6),
    ],
)
def test_active_parameters_are_the_published_ones(name, billions, within):
    assert active_parameter_count(find_model(name)) / 1e9 == pytest.approx(billions, abs=within)


def test_flops_are_those_of_a_dense_model_as_wide_as_a_token_s_experts_and_a_router():
    experts = setup_of(model=MODEL | {"shared_experts": 2}).model
    dense = setup_of(model=DENSE | {"ffn_hidden": (CHOSEN + 2) * WIDTH}).model
    routers = 6 * 2 * HIDDEN * EXPERTS
    assert flops_per_token(experts, TOKENS) == flops_per_token(dense, TOKENS) + routers


def test_every_layout_does_the_same_arithmetic_and_holds_each_expert_once_a_replica():
    weights = 3 * HIDDEN * WIDTH
    for layout in LAYOUTS:
        setup = setup_of(**layout)
        for kind, passes in {"F": 1, "I": 1, "W": 1, "B": 2}.items():
            flops = sum(op.flops for op in layer_ops(setup, kind) if op.name.startswith("expert_"))
            assert flops * setup.gpus == passes * 2 * weights * CHOSEN * TOKENS * setup.dp, layout
        held = block_parameters(
            setup.model, setup.model.layer_specs[0], setup.tp, setup.ep, setup.expert_tp
        )
        assert held["ep", "expert_tp"] * setup.ep * setup.expert_tp == EXPERTS * weights


@pytest.mark.parametrize(
    ("layout", "forward"),
    [
        ({"dp": 2}, ""),
        ({"dp": 2, "ep": 2}, "all_to_all:ep all_to_all:ep"),
        ({"tp": 2}, "all_reduce:tp"),
        ({"tp": 2, "ep": 2, "expert_tp": 1}, "all_to_all:ep all_to_all:ep all_gather:tp"),
        ({"tp": 2, "expert_tp": 1, "sequence_parallel": True}, ""),
        (
            {"tp": 2, "dp": 2, "ep": 2, "sequence_parallel": True},
            "all_to_all:ep all_gather:expert_tp reduce_scatter:expert_tp all_to_all:ep",
        ),
    ],
)
def test_the_collectives_follow_the_layout_and_the_backward_has_as_many(layout, forward):
    def collectives(ops):
        return [f"{op.name}:{op.collective.axes}" for op in ops if op.collective]

    setup = setup_of(**layout)
    ops, grads = layer_ops(setup), layer_ops(setup, "I")
    names, grad_names = [op.name for op in ops], [op.name for op in grads]
    assert collectives(ops[names.index("mlp_norm") :]) == forward.split()
    assert collectives(grads[: grad_names.index("mlp_norm_grad")]) == forward.split()


def test_a_grouped_matmul_is_slower_with_fewer_tokens_for_each_expert():
    def us(ep):
        setup = setup_of(dp=12, ep=ep)
        (op,) = [op for op in layer_ops(setup) if op.name == "expert_up_proj"]
        assert op.shape == (EXPERTS // ep, TOKENS * CHOSEN * ep // EXPERTS, HIDDEN, 2 * WIDTH)
        return time_op(op, hardware_of(setup)).us

    assert us(1) > us(3) > us(12)


@pytest.mark.parametrize(("ep", "per_node"), [(4, 4), (4, 2), (6, 2), (6, 3), (12, 4), (3, 1)])
def test_an_all_to_all_takes_as_long_as_its_enumerated_bytes_need(ep, per_node):
    setup = setup_of(dp=ep, ep=ep, gpus_per_node=per_node)
    choices = itertools.combinations(range(EXPERTS), CHOSEN)
    gpus = [[expert * ep // EXPERTS for expert in choice] for choice in choices]  # Seen from GPU 0.
    direct = (
        mean(sum(0 < gpu < per_node for gpu in choice) for choice in gpus),
        mean(sum(gpu >= per_node for gpu in choice) for choice in gpus),
    )
    once_a_node = (
        mean(sum(gpu % per_node != 0 for gpu in choice) for choice in gpus),
        mean(len({gpu // per_node for gpu in choice} - {0}) for choice in gpus),
    )
    for routing, (inside, outside) in {None: direct, Routing(EXPERTS, CHOSEN): once_a_node}.items():
        us = exchange_us(setup, Exchange("all_to_all", "ep", CHOSEN * 10**6, routing))
        assert us == pytest.approx(10**6 * max(inside / INSIDE, outside / BETWEEN))


def test_the_framework_and_the_network_set_the_time_of_a_dispatch_across_nodes():
    def ms(dispatch="per_node", gbit_s=400):
        keys = {"framework": FRAMEWORK | {"dispatch": dispatch}, "inter_node_gbit_s": gbit_s}
        return layer_cost(dp=12, ep=12, gpus_per_node=6, **keys).jobs["F"].collective_ms

    # At these rates a ring is limited by the links inside the node, and an all-to-all is not.
    assert ms("per_expert", 160) > ms(gbit_s=160) > ms(gbit_s=240)


def test_imbalance_scales_what_follows_the_dispatch():
    even, uneven = (setup_of(dp=4, ep=4, expert_imbalance=factor) for factor in (1, 1.5))
    for one, other in zip(layer_ops(even), layer_ops(uneven), strict=True):
        factor = 1.5 if one.name.startswith("expert_") or one.collective else 1
        assert (other.flops, other.saved_bytes) == (factor * one.flops, factor * one.saved_bytes)
        assert not one.collective or other.collective.bytes == factor * one.collective.bytes


def test_a_row_saves_its_input_and_the_activation_s_inputs_and_output():
    ops = layer_ops(setup_of(dp=4, ep=4))
    saved = sum(op.saved_bytes for op in ops if op.name.startswith("expert_"))
    assert saved == TOKENS * CHOSEN * (HIDDEN + 3 * WIDTH) * 2


def test_an_unfused_permutation_is_slower_and_saves_its_rows():
    fused = ["activation", "norms", "residual", "rotary"]
    plain, tuned = (
        layer_cost(framework={"fused": ops, "host_cost": 0.01, "expert_host_us": 0})
        for ops in (fused, [*fused, "permute"])
    )
    assert plain.ms > tuned.ms
    rows_gib = TOKENS * CHOSEN * HIDDEN * 2 / 2**30
    assert plain.activation_gib - tuned.activation_gib == pytest.approx(rows_gib)


def test_a_small_layer_waits_for_the_host():
    slow = layer_cost(seq_len=8, framework={"expert_host_us": 50_000})
    assert slow.ms - layer_cost(seq_len=8).ms == pytest.approx(50)


def test_decoding_reads_only_the_experts_that_get_a_token():
    def experts_read(batch):
        work = workload_of(setup_of())._replace(batch=batch, seq_len=1)
        ops = block_of(work, work.model.layer_specs[0], False).ops["F"]
        return next(op.shape[0] for op in ops if op.name == "expert_up_proj")

    assert [experts_read(batch) for batch in (1, 2, 100)] == [CHOSEN, 5, EXPERTS]


def test_expert_parallelism_divides_the_experts_memory():
    def weights_gib(ep):
        result = simulate(Scenario(model="mixtral-8x7b", dp=8, ep=ep, seq_len=4096))
        return result.draft.costs.ranks[0].resident_gib["weights"]

    experts_gib = 32 * 8 * 3 * 4096 * 14336 * 2 / 2**30
    assert weights_gib(1) - weights_gib(8) == pytest.approx(experts_gib * 7 / 8, rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dp": 5, "ep": 5}, "ep 5 does not divide the model's 12 experts"),
        ({"dp": 7, "expert_tp": 7}, "expert_tp 7 does not divide .* expert_ffn_hidden, 360"),
        (
            {"tp": 2, "dp": 2, "ep": 4},
            "ep 4 × expert_tp 2 = 8 does not divide .* tp 2 × cp 1 × dp 2 = 4. expert_tp follows",
        ),
        ({"expert_imbalance": 1.1}, "above what is possible, 1: ep 1"),
        ({"dp": 12, "ep": 12, "expert_imbalance": 4.5}, "possible, 4: ep 12 × 1 .* ÷ 3"),
        ({"model": DENSE, "ep": 2}, "ep applies to experts"),
        ({"model": DENSE, "expert_tp": 1}, "expert_tp applies to experts"),
        ({"model": DENSE, "ep_overlap": True}, "ep_overlap applies to experts"),
        ({"model": DENSE, "expert_imbalance": 2}, "expert_imbalance applies to experts"),
    ],
)
def test_an_impossible_layout_is_refused_with_its_arithmetic(keys, message):
    with pytest.raises(InputError, match=message):
        setup_of(**keys)
