import pytest
import torch

from pipeloom.executor import InferencePipeline
from tests.executor.inference.references import greedy, logits_of, padded, scenario
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.hub

COUNT = 6
PROMPTS = [
    "Once upon a time, there",
    "Hello",
    "def fibonacci(n):\n    if n < 2:",
    "The capital of",
    "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello! How can I help",
]


def generation_and_logits(name, pp, prompts):
    pipeline = InferencePipeline(scenario(name, mode="inference", pp=pp))
    tokens, mask = padded(prompts)
    logits = pipeline.forward(tokens, mask=mask)
    return pipeline.generate(PROMPTS, COUNT), None if logits is None else logits[mask.bool()]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_tokens_and_logits_equal_those_of_transformers(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = tokenizer(PROMPTS).input_ids
    assert len({*map(len, prompts)}) == 5
    expected = greedy(reference, prompts, COUNT, [tokenizer.eos_token_id])
    expected_logits = logits_of(reference, prompts)
    assert "Instruct" not in name or expected[-1][-1] == tokenizer.eos_token_id
    for pp in (1, 2, 3):
        generation, logits = run_on_ranks(pp, generation_and_logits, name, pp, prompts)[-1]
        assert generation.token_ids == expected
        assert generation.texts == tokenizer.batch_decode(expected, skip_special_tokens=True)
        torch.testing.assert_close(logits, expected_logits, rtol=0, atol=1e-3)
