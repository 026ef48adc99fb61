"""How the next token is chosen from the logits."""

from collections.abc import Sequence
from random import Random
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from pipeloom.simulator.base.schema import AS_NUMBER, Amount, Count, Schema
from pipeloom.simulator.spec.run_options import Seed


class Sampling(Schema):
    """Greedy unless one of the first three is set. They apply in this order."""

    temperature: Amount | None = None
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1), AS_NUMBER] | None = None
    seed: Seed = 0

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None,) * 3

    def generator_for(self, prompt: int) -> Random:
        """Each prompt has its own, so its tokens depend on neither the layout nor the batch."""
        return Random(f"{self.seed}/{prompt}")

    def sample(self, logits: Tensor, generators: Sequence[Random]) -> Tensor:
        """Map [batch, vocab] logits to [batch] tokens."""
        if self.is_greedy:
            return logits.argmax(-1)
        tokens = None
        if self.top_k or self.top_p:
            logits, tokens = logits.topk(min(self.top_k or logits.size(-1), logits.size(-1)))
        # In fp64, so that the sum over a large vocabulary keeps its rare tokens' shares.
        below_best = (logits - logits.amax(-1, keepdim=True)).double()
        weights = (below_best / (self.temperature or 1.0)).softmax(-1)
        if self.top_p:
            weights = weights.masked_fill(weights.cumsum(-1) - weights >= self.top_p, 0)
        edges = weights.cumsum(-1)
        points = edges.new_tensor([[1 - each.random()] for each in generators]) * edges[:, -1:]
        picked = torch.searchsorted(edges, points).clamp_(max=edges.size(-1) - 1)
        return (picked if tokens is None else tokens.gather(-1, picked)).squeeze(-1)
