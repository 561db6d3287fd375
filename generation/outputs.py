"""What a call returns besides its tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxlathe.generation.settings import Settings


class Choice(NamedTuple):
    """One step, with a row for each text. What was not asked for is None."""

    tokens: Tensor
    scores: Tensor | None = None
    logits: Tensor | None = None
    logprobs: Tensor | None = None
    top_logprobs: Tensor | None = None
    top_tokens: Tensor | None = None


def with_logprobs(choice: Choice, logits: Tensor, ended: Tensor, count: int) -> Choice:
    """They are the model's own, before any setting. A row that has `ended` gets 0."""
    table = logits.float().log_softmax(1)
    chosen = table.gather(1, choice.tokens.masked_fill(ended, 0)[:, None])[:, 0]
    top, tokens = table.topk(min(count, table.shape[1])) if count else (None, None)
    return choice._replace(
        logprobs=chosen.masked_fill(ended, 0), top_logprobs=top, top_tokens=tokens
    )


def add_logprobs(output: Any, choices: Sequence[Choice]) -> Any:
    for name in ("logprobs", "top_logprobs", "top_tokens"):
        if choices and getattr(choices[0], name) is not None:
            output[name] = torch.stack([getattr(choice, name) for choice in choices], 1)
    return output


def output_of(
    settings: Settings, ids: Tensor, choices: Sequence[Choice], encoder_decoder: bool
) -> Any:
    """transformers' output, without the log-probabilities."""
    from transformers.generation import utils

    kind: Any = utils.GenerateDecoderOnlyOutput
    kind = utils.GenerateEncoderDecoderOutput if encoder_decoder else kind
    scores = tuple(choice.scores for choice in choices) if settings.output_scores else None
    logits = tuple(choice.logits for choice in choices) if settings.output_logits else None
    return kind(sequences=ids, scores=scores, logits=logits)
