import pytest
import torch
import torch.distributed as dist

from pipeloom.executor import InferencePipeline
from pipeloom.executor.models import build_whole
from pipeloom.simulator import InputError, make_plan, simulate_inference
from tests.executor.inference.references import logits_of, padded, random_prompts, scenario
from tests.executor.models.families import CONFIGS, GPT, LLAMA, VOCAB
from tests.ranks import run_on_ranks

PROMPTS = random_prompts((7, 5, 10, 6, 8))
TOKENS, MASK = padded(PROMPTS)


def whole_and_in_parts(source):
    """Return the logits of one call, and of calls of 6, 1, 2 and 1 tokens through a cache."""
    pipeline = InferencePipeline(source)
    whole = pipeline.forward(TOKENS, mask=MASK)
    cache, positions = pipeline.make_cache(5, 10), (MASK.cumsum(1) - 1).clamp(min=0)
    parts = [
        pipeline.forward(TOKENS[:, :6], positions[:, :6], MASK[:, :6], cache=cache),
        pipeline.forward(TOKENS[:, 6:7], positions[:, 6:7], MASK[:, :7], cache=cache),
        pipeline.forward(TOKENS[:, 7:9], cache=cache),
    ]
    # Every rank refuses alike, so the pipeline and the cache can go on.
    with pytest.raises(InputError, match="past the cache's maximum length, 10"):
        pipeline.forward(TOKENS[:, 8:], cache=cache)
    parts.append(pipeline.forward(TOKENS[:, 9:], mask=MASK[:, 9:], cache=cache))
    return None if whole is None else (whole, torch.cat(parts, 1))


def all_of(sources):
    return [whole_and_in_parts(source) for source in sources]


def assert_logits(results, reference):
    for logits in results:
        assert logits.dtype == torch.float32 and not logits.requires_grad
        torch.testing.assert_close(
            logits[MASK.bool()], logits_of(reference, PROMPTS), rtol=0, atol=1e-4
        )


@pytest.mark.parametrize("family", CONFIGS)
def test_one_process_matches_transformers(saved, family):
    reference, folder = saved(family)
    for flash in (True, False):
        assert_logits(whole_and_in_parts(scenario(folder, flash_attention=flash)), reference)


@pytest.mark.parametrize(
    ("size", "layouts"),
    [
        (2, [{"pp": 2}, {"pp": 2, "micro_batch_size": 8}, {"tp": 2}, {"dp": 2}]),
        (2, [{"pp": 2, "schedule": name} for name in ("ZBV", "Interleaved1F1B")]),
        (4, [{"pp": 4, "mode": "inference"}, {"pp": 2, "tp": 2, "sequence_parallel": True}]),
    ],
)
def test_layouts_match_transformers_on_the_last_stage_alone(saved, size, layouts):
    cases = [(*saved(family), keys) for family in ("gpt2", "mistral") for keys in layouts]
    by_rank = run_on_ranks(size, all_of, [scenario(folder, **keys) for _, folder, keys in cases])
    for (reference, _, keys), results in zip(cases, zip(*by_rank)):
        pp = keys.get("pp", 1)
        last = 0 if keys.get("schedule") == "ZBV" else pp - 1
        for rank, result in enumerate(results):
            assert (result is not None) == (rank // (size // pp) == last)
            assert_logits(result or (), reference)


def rows_seen(source):
    pipeline, rows = InferencePipeline(source), []
    (stage,) = pipeline._scheduler.stages.values()
    stage.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    pipeline.forward(TOKENS)
    return rows, pipeline.make_cache(6, 12).nbytes


def test_the_batch_is_cut_only_for_a_pipeline_and_its_cache_is_the_simulated_one():
    asked = scenario(LLAMA, mode="inference", pp=2, micro_batches=3, prompt_len=10, new_tokens=2)
    expected = [([2, 2, 1], gib * 2**30) for gib in simulate_inference(asked).cache_gib]
    assert run_on_ranks(2, rows_seen, asked) == expected
    assert rows_seen(asked.replace(pp=1))[0] == [5]


def test_it_drops_nothing_and_changes_no_global_state():
    plan, state = make_plan(scenario(GPT | {"dropout": 0.3})), torch.get_rng_state()
    pipeline = InferencePipeline(plan)
    pipeline.generate(PROMPTS, 2, top_k=3)
    assert torch.equal(pipeline.forward(TOKENS), build_whole(plan).eval()(TOKENS))
    assert torch.is_grad_enabled() and torch.equal(state, torch.get_rng_state())


def logits_in_16_bits(keys):
    logits = InferencePipeline(scenario(LLAMA, dtype="bf16", **keys)).forward(TOKENS, mask=MASK)
    return logits if dist.get_rank() == dist.get_world_size() - 1 else None


@pytest.mark.parametrize("fp32_residual", [False, True])
def test_16_bit_stages_give_fp32_logits(fp32_residual):
    logits = run_on_ranks(2, logits_in_16_bits, {"pp": 2, "fp32_residual": fp32_residual})[1]
    expected = InferencePipeline(scenario(LLAMA)).forward(TOKENS, mask=MASK)
    torch.testing.assert_close(logits, expected, rtol=0, atol=0.01)


def test_a_cleared_cache_serves_other_sequences():
    pipeline = InferencePipeline(scenario(LLAMA))
    cache = pipeline.make_cache(5, 10)
    pipeline.forward(TOKENS, mask=MASK, cache=cache)
    assert cache.length == 10
    cache.clear()
    other = TOKENS.flip(1)
    torch.testing.assert_close(pipeline.forward(other, cache=cache), pipeline.forward(other))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda on: on.forward(TOKENS[0]), r"tensor of \[batch, tokens\]"),
        (lambda on: on.forward(PROMPTS), "not a list"),
        (lambda on: on.forward(TOKENS.float()), "whole numbers"),
        (lambda on: on.forward(TOKENS + VOCAB), "tokens should be from 0 to 36"),
        (lambda on: on.forward(TOKENS, MASK + 15), "positions should be from 0 to 15; one is 16"),
        (lambda on: on.forward(TOKENS, mask=MASK[:, None, None]), r"shape \[5, 10\]"),
        (lambda on: on.forward(TOKENS, mask=MASK.log()), "1 at tokens and 0 at padding"),
        (lambda on: on.forward(TOKENS.repeat(1, 2)), "20 tokens are more than the model's 16"),
        (lambda on: on.forward(TOKENS, cache=on.make_cache(4, 10)), "for 4 sequences, not 5"),
        (
            lambda on: on.forward(TOKENS, cache=InferencePipeline(scenario(GPT)).make_cache(5, 10)),
            "this pipeline's make_cache",
        ),
        (lambda on: on.make_cache(0, 4), "batch_size should be"),
        (lambda on: on.generate([], 1), "no prompts"),
        (lambda on: on.generate("text", 1), "should be a list"),
        (lambda on: on.generate([1, 2], 1), "should be a list"),
        (lambda on: on.generate([[1], []], 1), "prompt 2 of 2 is empty"),
        (lambda on: on.generate([[VOCAB]], 1), "outside 0 to 36"),
        (lambda on: on.generate([[1] * 10], 7), "ask for at most 6"),
        (lambda on: on.generate([[1]], 0), "max_new_tokens should be"),
        (lambda on: on.generate([[1]], 1, top_p=0), "top_p"),
        (lambda on: on.generate([[1]], 1, temperature=float("nan")), "temperature"),
        (lambda on: InferencePipeline(scenario(GPT, pp=2)), "init_process_group"),
        (lambda on: InferencePipeline("gpt2"), "a Plan or a Scenario"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(InferencePipeline(scenario(GPT)))
