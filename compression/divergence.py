"""How far a language model's predictions are from a reference's, as llama-perplexity scores it.

Of each chunk, only the predictions made from its second half count, so that all have context.
"""

import dataclasses
import inspect
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fxlathe.compression.inputs import Batch


@dataclasses.dataclass(frozen=True)
class Divergence:
    tokens: int
    kl: float
    """The mean of KL(reference || model), in nats."""
    kl_error: float
    kl_p99: float
    top1_agreement: float
    perplexity: float
    dense_perplexity: float


@torch.no_grad()
def predictions(model: nn.Module, chunk: Tensor) -> Tensor:
    """The log-probabilities of the chunk's scored tokens: `[tokens, vocabulary]`, on the CPU."""
    kept = len(chunk) - len(chunk) // 2
    can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters
    batch = Batch((chunk[None],), {"logits_to_keep": kept} if can_skip else {})
    output = batch.beside(model).run(model)
    logits: Tensor = output if isinstance(output, Tensor) else output.logits
    return logits[0, -kept:-1].float().log_softmax(-1).cpu()


def divergence(scored: Iterable[tuple[Tensor, Tensor, Tensor]]) -> Divergence:
    """Takes each chunk with the reference's `predictions` and the model's."""
    columns = []
    for chunk, expected, actual in scored:
        targets = chunk[-len(actual) :, None]
        chances = expected.exp()
        kl = (chances * (expected - actual)).masked_fill_(chances == 0, 0).sum(-1)
        same = expected.argmax(-1) == actual.argmax(-1)
        losses = (-side.gather(1, targets)[:, 0] for side in (actual, expected))
        columns.append(torch.stack([kl, same, *losses]).double())
    kl, same, loss, dense_loss = torch.cat(columns, 1)
    return Divergence(
        tokens=len(kl),
        kl=float(kl.mean()),
        kl_error=float(kl.std()) / math.sqrt(len(kl)),
        kl_p99=float(kl.quantile(0.99)),
        top1_agreement=float(same.mean()),
        perplexity=float(loss.mean().exp()),
        dense_perplexity=float(dense_loss.mean().exp()),
    )
