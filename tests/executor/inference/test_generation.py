import time
from collections import Counter
from weakref import WeakSet

import pytest
import torch
import torch.distributed as dist

from pipeloom.executor import InferencePipeline
from pipeloom.executor.inference.sampling import Sampling
from pipeloom.simulator import InputError
from tests.executor.inference.references import greedy, random_prompts, scenario
from tests.executor.models.families import GPT
from tests.ranks import run_on_ranks

PROMPTS = random_prompts((3, 1, 6, 2, 4, 5, 1))
COUNT = 9
SAMPLED = {"temperature": 1.5, "top_k": 20, "top_p": 0.95, "seed": 7}
LAYOUTS = {
    2: [
        {"pp": 2},
        {"pp": 2, "micro_batches": 1},
        {"pp": 2, "micro_batch_size": 1, "micro_batches": 3},
        {"pp": 2, "schedule": "ZBV"},
        {"pp": 2, "schedule": "Interleaved1F1B"},
        {"tp": 2},
    ],
    3: [{"pp": 3}, {"pp": 3, "micro_batches": 2}, {"dp": 3}],
    4: [{"pp": 4, "mode": "inference"}, {"pp": 2, "tp": 2}, {"pp": 2, "dp": 2}],
}


def generations(folder, layouts, ends):
    """Strict mode shows that the order completes even if every transfer blocks."""
    results = []
    for keys in layouts:
        for strict in (False, True):
            pipeline, heard = InferencePipeline(scenario(folder, **keys), strict=strict), []
            stopped = pipeline.generate(
                PROMPTS, COUNT, end_tokens=ends, on_token=lambda *event, to=heard: to.append(event)
            )
            sampled = pipeline.generate(PROMPTS, COUNT, end_tokens=ends, **SAMPLED)
            alone = pipeline.generate(PROMPTS[:1], 1)
            results.append((stopped.token_ids, sampled.token_ids, alone.token_ids, heard))
    return results


@pytest.mark.parametrize(("size", "family"), [(2, "gpt2-untied"), (3, "mistral"), (4, "llama3")])
def test_every_layout_gives_the_same_tokens_on_every_rank(saved, size, family):
    reference, folder = saved(family)
    ends = {tokens[index] for tokens, index in zip(greedy(reference, PROMPTS, COUNT), (0, 4))}
    expected = greedy(reference, PROMPTS, COUNT, ends)
    assert len({*map(len, expected)}) > 1
    sampled = InferencePipeline(scenario(folder, micro_batch_size=7)).generate(
        PROMPTS, COUNT, end_tokens=ends, **SAMPLED
    )
    assert sampled.token_ids != expected
    for by_rank in zip(*run_on_ranks(size, generations, folder, LAYOUTS[size], ends)):
        streamed = [[] for _ in PROMPTS]
        for *results, heard in by_rank:
            assert results == [expected, sampled.token_ids, [expected[0][:1]]]
            for number, token in heard:
                streamed[number].append(token)
        assert streamed == expected


def passes_run_while_a_token_is_held(folder):
    pipeline, passes = InferencePipeline(scenario(GPT, pp=2)), []

    def count(*_):
        passes.append(None)
        (folder / f"{dist.get_rank()}-{len(passes)}").touch()

    def hold(number, token):
        # The last stage stays in the second micro-batch until the first has started its next token.
        deadline = time.monotonic() + 30
        while number == 2 and not (folder / "0-3").exists():
            assert time.monotonic() < deadline, "the first stage waited for another's tokens"
            time.sleep(0.01)

    (stage,) = pipeline._scheduler.stages.values()
    stage.register_forward_hook(count)
    pipeline.generate([[1], [2], [3], [4]], 3, on_token=hold)
    return len(passes)


def test_a_micro_batch_waits_only_for_its_own_tokens(tmp_path):
    assert run_on_ranks(2, passes_run_while_a_token_is_held, tmp_path) == [6, 6]


def most_caches_alive():
    pipeline = InferencePipeline(scenario(GPT, pp=2, micro_batch_size=1, micro_batches=3))
    (stage,) = pipeline._scheduler.stages.values()
    alive, counts, make_cache = WeakSet(), [], stage.make_cache

    def counted(*sizes):
        alive.add(cache := make_cache(*sizes))
        counts.append(len(alive))
        return cache

    stage.make_cache = counted
    pipeline.generate(PROMPTS, 2)
    return len(counts), max(counts)


def test_only_the_micro_batches_in_flight_hold_a_cache():
    assert run_on_ranks(2, most_caches_alive) == [(len(PROMPTS), 3)] * 2


def with_own_prompts():
    with pytest.raises(InputError, match="prompts is") as refusal:
        InferencePipeline(scenario(GPT, pp=2)).generate([[dist.get_rank()]], 1)
    return str(refusal.value)


def test_ranks_with_different_prompts_all_refuse():
    assert len(set(run_on_ranks(2, with_own_prompts))) == 1


def test_seeds_and_prompts_draw_apart():
    pipeline = InferencePipeline(scenario(GPT))
    first, second = (pipeline.generate([[1], [1]], 9, temperature=1, seed=n) for n in (0, 1))
    assert len({tuple(tokens) for tokens in first.token_ids + second.token_ids}) == 4


@pytest.mark.parametrize(
    "keys",
    [
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_k": 99},
        {"top_p": 0.7},
        {"top_p": 1e-9},
        {"temperature": 2.0, "top_k": 6, "top_p": 0.8},
    ],
)
def test_tokens_are_drawn_from_the_distribution_of_transformers(keys):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    warpers = {
        "temperature": TemperatureLogitsWarper,
        "top_k": TopKLogitsWarper,
        "top_p": TopPLogitsWarper,
    }
    logits = expected = torch.randn(1, 12, generator=torch.Generator().manual_seed(3))
    for key, value in keys.items():
        expected = warpers[key](value)(None, expected)
    shares, sampling, rows = expected.softmax(-1)[0], Sampling(**keys), 10_000
    chosen = sampling.sample(logits.expand(rows, -1), [sampling.generator_for(0)] * rows)
    counts = Counter(chosen.tolist())
    assert all(shares[token] > 0 for token in counts)
    assert [counts[token] / rows for token in range(12)] == pytest.approx(
        shares.tolist(), abs=0.015
    )


@pytest.mark.parametrize("keys", [{}, {"temperature": 0, "top_k": 2}, {"temperature": 1e-300}])
def test_no_temperature_is_greedy(keys):
    sampling = Sampling(**keys)
    assert sampling.sample(torch.tensor([[0.0, 90.1, 90]]), [sampling.generator_for(0)]) == 1


def on_cuda(folder, keys):
    pipeline = InferencePipeline(scenario(folder, **keys), device="cuda")
    runs = (pipeline.generate(PROMPTS, COUNT, **sampling) for sampling in ({}, SAMPLED))
    return [run.token_ids for run in runs], pipeline.forward(torch.tensor([PROMPTS[2]] * 3))


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [{"pp": 1}, {"pp": 2}, {"tp": 2}])
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_cuda_gives_the_tokens_and_logits_of_the_cpu(saved, keys, backend):
    folder, size = saved("llama3")[1], max(keys.values())
    tokens, logits = run_on_ranks(size, on_cuda, folder, keys, backend=backend)[-1]
    cpu = InferencePipeline(scenario(folder))
    assert tokens == [cpu.generate(PROMPTS, COUNT, **keys).token_ids for keys in ({}, SAMPLED)]
    assert logits.is_cuda
    expected = cpu.forward(torch.tensor([PROMPTS[2]] * 3))
    torch.testing.assert_close(logits.cpu(), expected, rtol=0, atol=1e-3)
