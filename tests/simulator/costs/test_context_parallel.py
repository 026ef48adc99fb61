import pytest

from pipeloom.simulator import InputError, Scenario, simulate, simulate_inference
from pipeloom.simulator.costs.blocks import block_costs
from pipeloom.simulator.costs.ops import stage_ops
from pipeloom.simulator.costs.transfers import message_bytes
from pipeloom.simulator.costs.transformer.context_parallel import (
    busiest_peer_scores,
    ring_transfers,
)
from pipeloom.simulator.costs.workload import workload_of
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.op_names import OP_NAMES
from pipeloom.simulator.spec.resolver import resolve

LAYER = Stage(0, range(1), False, False)
LLAMA = {"model": "llama3-8b", "device": "h100", "seq_len": 24_576}
EXCHANGES = ["ring", "all_to_all"]


def ops(kind, **keys):
    return stage_ops(resolve(Scenario(**LLAMA | keys)), LAYER, kind)


def sent(listed):
    exchanges = [each for op in listed for each in (op.collective, *op.inner) if each]
    return sum(each.bytes for each in exchanges if each.axes == "cp")


def layer(**keys):
    return block_costs(resolve(Scenario(**LLAMA | keys))).layers[0]


@pytest.mark.parametrize("cp", [2, 3, 5])
def test_a_ring_s_work_and_steps_match_an_enumeration_of_the_mask(cp):
    piece = 3
    length = 2 * cp * piece
    holder = [min(token // piece, 2 * cp - 1 - token // piece) for token in range(length)]
    for window in range(1, length + 1):
        pairs = [(q, k) for q in range(length) for k in range(q + 1) if q - k < window]
        work = [sum(holder[q] == peer for q, _ in pairs) for peer in range(cp)]
        assert busiest_peer_scores(2 * piece, cp, window) == max(work)
        farthest = max(abs(holder[q] - holder[k]) for q, k in pairs)
        assert ring_transfers(2 * piece, cp, window) == farthest
    assert len(set(work)) == 1  # Without a window, mirrored pieces even the work out.


@pytest.mark.parametrize("cp_exchange", EXCHANGES)
@pytest.mark.parametrize("model", ["llama3-8b", "deepseek-v3"])
def test_peers_share_the_arithmetic_of_one_gpu(model, cp_exchange):
    for kind in "FB":
        split = ops(kind, model=model, tp=2, cp=4, cp_exchange=cp_exchange)
        whole = ops(kind, model=model, tp=2)
        flops = sum(op.flops for op in whole)
        assert 4 * sum(op.flops for op in split) == pytest.approx(flops, rel=1e-6)
        assert {op.name for op in split} <= {*OP_NAMES}


def test_a_ring_passes_keys_and_values_on_and_their_gradients_back():
    key_values = 24_576 // 6 * 2 * 8 * 128 * 2
    assert sent(ops("F", cp=6)) == 5 * key_values
    assert sent(ops("B", cp=6)) == 10 * key_values
    assert sent(ops("B", cp=6, recompute="full")) == 15 * key_values


def test_the_all_to_all_moves_four_hidden_states_as_in_ulysses():
    # Jacobs et al. (2023), section 3.2: 4 × tokens × hidden / GPUs, for multi-head attention.
    keys = {"model": "llama2-7b", "cp": 8, "cp_exchange": "all_to_all"}
    assert sent(ops("F", **keys)) == sent(ops("B", **keys)) == 4 * 24_576 * 4096 // 8 * 2


def test_a_window_shortens_the_ring_and_the_attention():
    full, windowed = ops("F", cp=6), ops("F", cp=6, model="mistral-7b")
    assert 5 * sent(windowed) == 2 * sent(full)  # 4,096 tokens reach back two pieces of 2,048.
    attention = sum(op.flops for op in windowed if op.name.startswith("ring_"))
    assert attention == pytest.approx(4 * 4096 * 4096 * 32 * 128, rel=1e-6)


def test_a_ring_hides_its_transfers_unless_the_link_is_slow():
    def waiting(**keys):
        forward = layer(cp=4, **keys).jobs["F"]
        assert forward.context_ms == pytest.approx(forward.collective_ms)
        return forward.context_ms / forward.ms

    assert 0 < waiting() < 0.02
    assert waiting(gpus_per_node=2, inter_node_gbit_s=10) > 0.5
    assert waiting(cp_exchange="all_to_all") > waiting()


def test_a_peer_saves_and_sends_on_only_its_share_of_the_sequence():
    assert 4 * layer(cp=4).activation_gib == pytest.approx(layer().activation_gib)
    one, four = (message_bytes(workload_of(resolve(Scenario(**LLAMA, cp=cp)))) for cp in (1, 4))
    assert one == 4 * four


@pytest.mark.parametrize("cp_exchange", EXCHANGES)
def test_recomputing_attention_keeps_its_inputs_and_exchanges_again(cp_exchange):
    keys = {"cp": 4, "cp_exchange": cp_exchange}
    again = [op for op in ops("B", recompute="selective", **keys) if op.recomputed]
    assert sent(again) == sent(ops("F", **keys))
    assert layer(recompute="selective", **keys).activation_gib == layer(cp=4).activation_gib


def test_plain_attention_stores_the_whole_square_of_its_own_heads():
    listed = ops("F", cp=4, cp_exchange="all_to_all", flash_attention=False)
    assert next(op.shape for op in listed if op.name == "softmax") == (1, 8, 24_576, 24_576)


@pytest.mark.parametrize(("tp", "seq_len", "gib"), [(2, 32_768, 68.43), (1, 131_072, 147.99)])
def test_peak_memory_matches_simumax_s_runs_on_b200(tp, seq_len, gib):
    model = {"layers": 12, "hidden": 8192, "heads": 64, "kv_heads": 8, "vocab": 128_256}
    model |= {"gated_mlp": True, "ffn_hidden": 28_672}
    keys = {"tp": tp, "cp": 8 // tp, "cp_exchange": "all_to_all", "sequence_parallel": tp > 1}
    keys |= {"pp": 1, "micro_batches": 4, "zero": 1, "seq_len": seq_len}
    result = simulate(Scenario(model=model, device="b200", **keys))
    assert max(result.peak_memory_gib) == pytest.approx(gib, rel=0.03)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"cp": 5}, "2 × cp 5 = 10 does not divide seq_len 24576"),
        ({"cp": 2, "tp": 8, "sequence_parallel": True, "seq_len": 24}, "tp 8 × cp 2 = 16"),
        ({"cp": 4, "tp": 4, "cp_exchange": "all_to_all"}, "= 16 .* kv_heads, 8"),
        ({"cp": 2, "flash_attention": False}, "flash attention"),
        ({"cp_exchange": "all_to_all"}, "only with cp above 1"),
    ],
)
def test_an_impossible_split_is_refused_with_its_arithmetic(keys, cause):
    with pytest.raises(InputError, match=cause):
        simulate(Scenario(**LLAMA | keys))


def test_inference_refuses_cp():
    with pytest.raises(InputError, match="cp"):
        simulate_inference(
            Scenario(model="tiny", mode="inference", prompt_len=8, new_tokens=2, cp=2)
        )
