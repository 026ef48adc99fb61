"""What `transformers` makes of the same prompts, each on its own and without a cache of ours."""

import torch

from pipeloom.simulator import Scenario
from tests.executor.models.families import VOCAB


def scenario(model, **keys):
    model = model if isinstance(model, dict) else str(model)
    return Scenario(model=model, **{"device": "cpu", "micro_batch_size": 2} | keys)


def random_prompts(lengths=(3, 1, 6, 2, 4)):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(VOCAB, (length,), generator=generator).tolist() for length in lengths]


def padded(prompts):
    """Return tokens that are padded on the left, and their mask."""
    longest = max(map(len, prompts))
    tokens = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts])
    return tokens.clamp(min=0), (tokens >= 0).long()


def greedy(reference, prompts, count, end_tokens=()):
    ends = {"eos_token_id": list(end_tokens) or [-1], "pad_token_id": 0}
    return [
        reference.generate(
            tokens := torch.tensor([prompt]),
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=count,
            do_sample=False,
            **ends,
        )[0, len(prompt) :].tolist()
        for prompt in prompts
    ]


@torch.no_grad()
def logits_of(reference, prompts):
    """Return one row per token, in the order of `logits[mask]`."""
    return torch.cat([reference(torch.tensor([prompt])).logits[0] for prompt in prompts])
