"""The loss of a `transformers` model's last stage."""

from torch import Tensor

from pipeloom.executor.models.hf.stage import LogitsAndAuxLoss
from pipeloom.executor.parallel.tensor.cross_entropy import cross_entropy
from pipeloom.executor.parallel.tensor.peers import Peers


def token_loss(output: Tensor | LogitsAndAuxLoss, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sum and a count. `targets` are the next tokens, and -100 where none counts."""
    logits = output if isinstance(output, Tensor) else output.logits
    total, count = cross_entropy(logits, targets, Peers(None), logits.size(-1))
    return (total if isinstance(output, Tensor) else total + count * output.aux_loss), count
