"""A model of mixed layers costs what its layers cost in models of their own."""

from dataclasses import replace

import pytest

from pipeloom.simulator.costs.ops import stage_ops_by_block
from pipeloom.simulator.costs.prices import price
from pipeloom.simulator.costs.throughput import flops_per_token, parameter_count
from pipeloom.simulator.costs.transformer import block_nodes
from pipeloom.simulator.costs.workload import workload_of
from pipeloom.simulator.inference import costs as inference
from pipeloom.simulator.planning.layer_split import split_layers
from pipeloom.simulator.schedules.stages import Stage, make_stages
from pipeloom.simulator.spec.models.parameters import block_parameters
from tests.mixed_models import mixed_setup

MODEL = {"hidden": 768, "heads": 12, "kv_heads": 6, "vocab": 1001, "gated_mlp": True}
KEYS = {"tp": 2, "dp": 3, "seq_len": 1000, "device": {"base": "h100", "job_overhead_us": 0}}
PATTERN = (1, 1, 0, 2, 3, 2, 0)


def figures(pattern):
    """Return figures that add up over layers. The middle rank has them all."""
    setup = mixed_setup(MODEL, pattern, pp=3, **KEYS)
    stages = make_stages(range(3), (0, len(pattern), 0))
    costs = price(setup, stages)
    generating = replace(setup, prompt_len=50, new_tokens=7)
    return [
        *(job.ms for job in costs.stages[1].jobs.values()),
        costs.stages[1].activation_gib,
        costs.stages[1].weight_grad_gib,
        costs.ranks[1].resident_gib["weights"],
        costs.ranks[1].optimizer_ms,
        *inference.rank_memory(generating, stages[1])[:2],
        inference.stage_total(inference.prompt_ms(generating), stages[1]),
        inference.stage_total(inference.decoding_ms(generating, 50), stages[1]),
    ]


def test_a_stage_is_the_sum_of_its_layers():
    alone = [figures([index]) for index in PATTERN]
    assert len(set(map(tuple, alone))) == 4
    assert figures(PATTERN) == pytest.approx([sum(each) for each in zip(*alone)])


def test_parameters_and_flops_follow_each_layer():
    plain, mixed = (mixed_setup(MODEL, pattern).model for pattern in ([0, 0, 0], [0, 1, 2]))
    # Two matrices of three times the width in place of three, and one window of 3 tokens.
    more = 3 * 768 * plain.ffn_hidden
    assert parameter_count(mixed) - parameter_count(plain) == more
    fewer = 2 * (1000 - 3) * 768
    assert flops_per_token(mixed, 1000) - flops_per_token(plain, 1000) == 6 * (more - fewer)


def test_each_layer_has_its_own_ops_and_a_backward_meets_them_in_reverse():
    setup = mixed_setup(MODEL, PATTERN, **KEYS)
    blocks = stage_ops_by_block(setup, Stage(0, range(1, 4), False, True), "B")
    assert [block for block, _ in blocks] == ["head", 3, 2, 1]
    widths = [op.shape[-1] for _, ops in blocks for op in ops if op.name == "activation_grad"]
    assert widths == [1024, 1024, 3072]


def test_the_balanced_split_gives_a_stage_fewer_of_the_heavy_layers():
    setup = mixed_setup(MODEL | {"hidden": 6144}, [1] * 4 + [0] * 8, pp=2)
    assert split_layers(setup, (0, 1)) == (5, 7)


def test_nodes_name_their_part_and_parameters_their_sharding():
    setup = mixed_setup(MODEL | {"out_bias": True}, [0], sequence_parallel=True, **KEYS)
    layer = setup.model.layer_specs[0]
    nodes = block_nodes(workload_of(setup), layer)
    assert [node.part for node in nodes] == [
        *("norms", *["attention"] * 3, "attention_core", "attention", "attention", "residual"),
        *("norms", *["mlp"] * 5, "residual"),
    ]
    matrices = 768 * (2 * 768 + 768 + 3 * 2048)
    assert block_parameters(setup.model, layer, 2) == {("tp",): matrices // 2, (): 3 * 768}
