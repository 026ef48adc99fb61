import pytest
import simpy
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeloom.simulator import (
    InputError,
    Scenario,
    compare,
    make_plan,
    search,
    simulate,
    simulate_inference,
)
from pipeloom.simulator.engine.explain import Explanation
from pipeloom.simulator.engine.timeline_file import timeline_from_dict, timeline_to_dict
from pipeloom.simulator.formats.chrome_trace import chrome_trace

GIB = 1 << 30
BASE = Scenario(mode="inference", model="llama3-8b", prompt_len=128, new_tokens=8)
# Nothing takes time here but moving bytes, at 1 GB a millisecond.
ONLY_MEMORY = {
    "base": "h100",
    "memory_gb_s": 1000,
    "memory_efficiency": 1,
    "bf16_tflops": 1e9,
    "job_overhead_us": 0,
}
KEYS_AND_VALUES = 32 * 2 * 8 * 128 * 2  # Llama 3 8B's bytes a token.


def result_of(**keys):
    return simulate_inference(BASE.replace(**keys))


def test_a_token_takes_the_time_to_read_the_weights_and_the_cache():
    one = {"device": ONLY_MEMORY, "micro_batches": 1}
    weights = 2 * (8_030_261_248 - 128_256 * 4096)  # Of the embedding, only one row is read.
    short = result_of(**one, prompt_len=1, new_tokens=2).time_per_token_ms
    assert short == pytest.approx(weights / 1e9, rel=2e-3)
    # The mean decoding pass attends to the prompt and to half of the new tokens.
    long = result_of(**one, prompt_len=4001, new_tokens=1002).time_per_token_ms
    assert long - short == pytest.approx(4500 * KEYS_AND_VALUES / 1e9)


def test_decoding_follows_bandwidth_and_the_prompt_follows_arithmetic():
    h100, h200 = (
        result_of(device=name, prompt_len=4096, micro_batches=1) for name in ("h100", "h200")
    )
    assert h100.time_per_token_ms / h200.time_per_token_ms == pytest.approx(4800 / 3350, rel=0.05)
    assert h100.time_to_first_token_ms / h200.time_to_first_token_ms < 1.15
    assert h100.time_to_first_token_ms > 2 * 7e9 * 4096 / 989e12 * 1e3
    batched = result_of(micro_batches=1, micro_batch_size=8)
    assert batched.time_per_token_ms < 1.05 * result_of(micro_batches=1).time_per_token_ms


def test_memory_is_per_rank_and_per_peer():
    result = result_of(pp=2, tp=2, layer_split=[20, 12], micro_batches=3, micro_batch_size=5)
    whole_gib = 15 * (128 + 8) * KEYS_AND_VALUES / GIB
    assert result.cache_gib == pytest.approx([whole_gib * 20 / 64, whole_gib * 12 / 64])
    assert 2 * sum(result.weights_gib) == pytest.approx(2 * result.parameters / GIB, rel=1e-4)
    assert list(result.timeline.peak_memory_gib) == result.peak_memory_gib
    tied = result_of(model="gpt2")
    assert tied.weights_gib == [2 * tied.parameters / GIB]


def replayed_ends(timeline, micro_batches):
    """Run the timeline's durations through SimPy, with a process per micro-batch."""
    env, ends = simpy.Environment(), {}
    ranks, links = ([simpy.Resource(env) for _ in timeline.jobs] for _ in range(2))
    sent = {span.message[::2]: span.end_ms - span.start_ms for span in timeline.transfers}

    def generate(micro_batch):
        for number in range(micro_batch, len(timeline.jobs[0]), micro_batches):
            for rank, spans in enumerate(timeline.jobs):
                with ranks[rank].request() as turn:
                    yield turn
                    yield env.timeout(spans[number].end_ms - spans[number].start_ms)
                ends[spans[number].job] = env.now
                with links[rank].request() as turn:
                    yield turn
                    yield env.timeout(sent.get((rank, number), 0))

    for micro_batch in range(micro_batches):
        env.process(generate(micro_batch))
    env.run()
    return ends


@settings(max_examples=40)
@given(st.integers(1, 5), st.integers(1, 7), st.integers(1, 6), st.sampled_from([0.5, 3, 400]))
def test_the_timeline_equals_an_event_simulation(pp, count, new_tokens, factor):
    slow = {"slow_ranks": {pp // 2: factor}, "slow_links": {0: factor}}
    result = result_of(pp=pp, dp=2, micro_batches=count, new_tokens=new_tokens, **slow)
    timeline = result.timeline
    ends = {span.job: span.end_ms for spans in timeline.jobs for span in spans}
    assert ends == pytest.approx(replayed_ends(timeline, count))
    assert len(ends) == pp * count * new_tokens
    chosen = [span.end_ms for span in timeline.jobs[-1]]
    assert result.time_to_first_token_ms == pytest.approx(sum(chosen[:count]) / count)
    gaps = [later - earlier for earlier, later in zip(chosen, chosen[count:])]
    assert result.time_per_token_ms == (pytest.approx(sum(gaps) / len(gaps)) if gaps else None)
    assert result.tokens_per_s == pytest.approx(2 * len(chosen) / timeline.step_ms * 1e3)
    assert result.bubble == pytest.approx(timeline.bubble, abs=1e-9)


def test_waiting_for_tokens_is_explained_and_exported():
    timeline = result_of(pp=3, micro_batches=1).timeline
    explanation = Explanation(timeline)
    assert {span.cause for span in explanation.idle(0)} == {"waiting", "transfer", "drain"}
    assert len(explanation.critical_path()) == 3 * 8
    assert timeline_from_dict(timeline_to_dict(timeline)).transfers == timeline.transfers
    assert (
        sum(event.get("cat") == "forward" for event in chrome_trace(timeline)["traceEvents"]) == 24
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"pp": 4},
        {"pp": 4, "prompt_len": 4000, "new_tokens": 3},
        {"pp": 2, "prompt_len": 4000, "memory_gib": 23},
        {"pp": 1, "dp": 2},
    ],
)
def test_the_best_size_is_that_of_brute_force(keys):
    batch = 48 // keys.get("dp", 1)
    results = {
        size: result_of(**keys, global_batch_size=48, micro_batch_size=size)
        for size in range(1, batch + 1)
        if batch % size == 0
    }
    rates = {size: result.tokens_per_s for size, result in results.items() if result.fits}
    assert (len(rates) < len(results)) == ("memory_gib" in keys)
    for result in results.values():
        assert result.best_micro_batch_size == max(rates, key=rates.get)
        assert result.best_tokens_per_s == max(rates.values())


def test_no_size_is_best_if_none_fits():
    result = result_of(model="llama3-70b")
    assert not result.fits and result.headroom_gib < 0 and result.best_micro_batch_size is None


def test_the_split_is_balanced_for_decoding():
    keys = {"model": "gpt2", "device": "cpu", "pp": 2, "new_tokens": 64}
    rates = [result_of(**keys, layer_split=[n, 12 - n]).tokens_per_s for n in range(13)]
    # Filling and draining, which the split does not weigh, are worth a few per cent.
    assert result_of(**keys).tokens_per_s > 0.97 * max(rates) > 1.15 * rates[6]


@pytest.mark.parametrize("model", ["gpt2", {"layers": 4, "hidden": 64, "heads": 4, "vocab": 99}])
def test_the_resolved_scenario_gives_the_same_answer(model):
    result = result_of(model=model, pp=2, micro_batches=1)
    again = simulate_inference(Scenario(**result.to_dict()["scenario"]))
    assert again.to_dict() == result.to_dict()


@pytest.mark.parametrize(
    ("keys", "blamed"),
    [
        ({"schedule": "ZBV"}, "schedule"),
        ({"virtual_stages": 2}, "virtual_stages"),
        ({"seq_len": 8}, "seq_len"),
        ({"recompute": "full"}, "recompute"),
        ({"zero": 1}, "zero"),
        ({"sequence_parallel": True}, "sequence_parallel"),
        ({"p2p_overlap": False}, "p2p_overlap"),
        ({"dp_overlap": False}, "dp_overlap"),
        ({"tp_overlap": "best"}, "tp_overlap"),
        ({"auto_budget_s": 1}, "auto_budget_s"),
        ({"costs": {"forward_ms": 1}}, "costs"),
        ({"model": None}, "model"),
        ({"prompt_len": None}, "prompt_len"),
        ({"new_tokens": None}, "new_tokens"),
        ({"mode": "training"}, "mode"),
        ({"pp": 2, "layer_split": [8, 8, 8, 8]}, "layer_split"),
        ({"tp": 3}, "tp"),
        ({"model": "gpt2", "prompt_len": 1020}, "prompt_len"),
        ({"new_tokens": 2_000_000}, "new_tokens"),
    ],
)
def test_what_does_not_apply_is_refused_by_name(keys, blamed):
    with pytest.raises(InputError, match=blamed) as refusal:
        result_of(**keys)
    assert refusal.value.key == blamed


@pytest.mark.parametrize("call", [make_plan, simulate, compare, lambda asked: search(asked, 8)])
def test_training_calls_refuse_inference(call):
    with pytest.raises(InputError, match="inference") as refusal:
        call(BASE)
    assert refusal.value.key == "mode"
