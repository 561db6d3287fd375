"""A request that picks each token just as transformers' loop does, from the same random numbers."""

import functools
import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxlathe.generation.processors import AFTER_THE_CALLS, stock_name
from fxlathe.generation.request import Request
from fxlathe.generation.sampling import Drawn, Sampler, on_one_thread
from fxlathe.generation.sequence import Array
from fxlathe.generation.settings import OUTPUTS, Settings
from fxlathe.kernels import gpu

_BY_VALUE = ("TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper")
"""These look only at the values of the scores, and not at whose they are."""
_LIGHT = {*AFTER_THE_CALLS, "RepetitionPenaltyLogitsProcessor", "SuppressTokensLogitsProcessor"}
_LIGHT |= {"MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor"}


class StockRequest(Request):
    def __init__(
        self,
        ids: Tensor,
        mask: Tensor | None,
        processors: Sequence[Any],
        criteria: Sequence[Any],
        config: Any,
        streamer: Any,
    ) -> None:
        """From the arguments of transformers' loop."""
        outputs: dict[str, Any] = {name: bool(getattr(config, name)) for name in OUTPUTS}
        settings = Settings(
            max_new_tokens=config.max_length - ids.shape[1],
            pad_token_id=config._pad_token_tensor,
            do_sample=bool(config.do_sample),
            logits_processor=tuple(processors),
            stopping_criteria=tuple(criteria),
            streamer=streamer,
            speculate=getattr(config, "speculate", None) is not False,
            **outputs,
        )
        mask = mask if mask is not None and mask.shape == ids.shape else torch.ones_like(ids)
        inputs = {"input_ids": ids.long(), "attention_mask": mask.long()}
        super().__init__(inputs, settings, ready=True)
        self.sampler = _Sampler(settings, self.prompt, mask)
        is_padded = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self.padded = self._ending.finished if is_padded else set()


class _Sampler(Sampler):
    def __init__(self, settings: Settings, prompt: Tensor, mask: Tensor) -> None:
        super().__init__(settings, prompt, mask)
        self._samples, self._first = settings.do_sample, [*settings.logits_processor]
        self._last: list[Any] = []
        """A top-k and what follows it, if they can do without the tokens that it drops."""
        for at, processor in reversed([*enumerate(self._first)]):
            if (
                stock_name(processor) not in _BY_VALUE
                or vars(processor)["filter_value"] > -math.inf
            ):
                break
            if stock_name(processor) == _BY_VALUE[0]:
                self._first, self._last = self._first[:at], self._first[at:]
                break

    def __call__(self, ids: Array, logits: Tensor, finished: Container[int] = ()) -> Drawn:
        text, scores = torch.from_numpy(ids).to(logits.device), logits
        for process in self._first:
            if stock_name(process) in _LIGHT:
                with on_one_thread(scores):
                    scores = process(text, scores)
            else:  # It may run a whole model.
                scores = process(text, scores)
        if self._last:
            with on_one_thread(scores):
                scores = self._narrowed(text, scores)
        if self._samples:
            with on_one_thread(scores):
                tokens = _draw(scores.softmax(-1))
        else:  # NumPy's is ten times as fast over a vocabulary.
            values = scores.numpy() if scores.dtype == torch.float32 and scores.is_cpu else scores
            tokens = values.argmax(-1).tolist()
        return tokens, scores if self._keeps_scores else None

    def _narrowed(self, text: Tensor, scores: Tensor) -> Tensor:
        """To sort a whole vocabulary for top-p takes longer than a small model's step."""
        count = self._last[0].top_k
        top, tokens = scores.topk(min(count + 1, scores.shape[1]))
        is_cut = count < scores.shape[1] and bool((top[:, count] < top[:, count - 1]).all())
        tokens = tokens.sort().values  # Top-p goes through equal scores in this order.
        kept = scores.gather(1, tokens) if is_cut else scores
        for process in self._last:
            kept = process(text, kept)
        return torch.full_like(scores, -math.inf).scatter_(1, tokens, kept) if is_cut else kept


def _draw(chances: Tensor) -> list[int]:
    """As `torch.multinomial`, which also raises for chances that are not numbers."""
    is_usual = chances.is_cpu and chances.dtype == torch.float32
    if is_usual and not np.isnan(chances.numpy()[:, 0]).any() and _torch_races():
        return _race(chances)
    with gpu.drawing(chances):
        return torch.multinomial(chances, 1)[:, 0].tolist()


def _race(chances: Tensor, generator: torch.Generator | None = None) -> list[int]:
    """Each token waits for an exponential time over its chance, and the first one wins.

    torch takes a logarithm for the tokens with no chance too, at a third of a small model's step.
    """
    uniform = torch.rand(chances.shape, dtype=torch.float64, device="cpu", generator=generator)
    winners = []
    for row, numbers in zip(chances.numpy(), uniform.numpy(), strict=True):
        [tokens] = (row > 0).nonzero()
        waits = -np.log1p(-numbers[tokens]).astype(np.float32)
        winners.append(int(tokens[(row[tokens] / waits).argmax()]))
    return winners


@functools.cache
def _torch_races() -> bool:
    """Whether this build of torch draws as `_race` does. Some take their numbers from MKL."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    chances = torch.linspace(0, 1, 4096, dtype=torch.float32, device="cpu").repeat(4, 1)
    expected = torch.multinomial(chances, 1, generator=theirs)[:, 0].tolist()
    return _race(chances, ours) == expected and torch.equal(ours.get_state(), theirs.get_state())
