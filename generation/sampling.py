"""The choice of each token."""

import contextlib
import dataclasses
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxlathe.generation.processors import before_the_draw, warpers
from fxlathe.generation.sequence import Array
from fxlathe.generation.settings import Processor, Settings
from fxlathe.kernels import gpu, native

_LOGITS = "the model's logits are not finite, so they give no token. Look for NaN or infinity in "
_LOGITS += "its weights and inputs, and load a float16 model in bfloat16 or float32."
_SCORES = "the settings and logits processors left no token with a finite score. Relax them."

_WORTH_THREADS = 1 << 20

Drawn = tuple[list[int], Tensor | None]
"""Each row's token, and the scores that they were drawn by, if the settings ask for those."""


class Part(NamedTuple):
    """Rows that have the same settings. A prompt with its own is seen without its padding."""

    settings: Settings
    rows: slice
    start: int

    @property
    def text(self) -> tuple[slice, slice]:
        return self.rows, slice(self.start, None)


def parts_of(settings: Settings, mask: Tensor) -> list[Part]:
    if not settings.per_prompt:
        return [Part(settings, slice(0, len(mask)), 0)]
    copies = settings.num_return_sequences
    if len(settings.per_prompt) * copies != len(mask):
        raise ValueError(
            f"there are settings for {len(settings.per_prompt)} prompts, but {len(mask) // copies} "
            "prompts. Give one value for all, or a list with one for each."
        )
    starts = mask[::copies].cumsum(1).eq(0).sum(1).tolist()
    return [
        Part(each, slice(at * copies, (at + 1) * copies), starts[at])
        for at, each in enumerate(settings.per_prompt)
    ]


def on_one_thread(logits: Tensor) -> contextlib.AbstractContextManager[None]:
    """For ops on a few rows of logits. torch would share those, and wait for a busy core."""
    return native.on_this_thread() if logits.numel() < _WORTH_THREADS else contextlib.nullcontext()


def _finite_best(logits: Tensor, message: str) -> list[int]:
    """Each row's likeliest token. `argmax` takes a NaN for the highest."""
    if not logits.is_cpu:  # The host waits once.
        highest, tokens = logits.max(1)
        if min(found := tokens.where(highest.isfinite(), -1).tolist()) < 0:
            raise FloatingPointError(message)
        return found
    values = logits.numpy()  # Ten times as fast over a vocabulary.
    best: list[int] = values.argmax(1).tolist()
    for row, token in enumerate(best):
        if not math.isfinite(values[row, token]):
            raise FloatingPointError(message)
    return best


def _apply(processors: Sequence[Processor], ids: Array, scores: Tensor) -> Tensor:
    for process in processors:
        result = process(torch.from_numpy(ids).to(scores.device), scores)
        if not isinstance(result, Tensor) or result.shape != scores.shape:
            raise TypeError("a logits_processor must return a tensor shaped like the logits.")
        scores = result.detach().float()
    return scores


class _Drawer:
    """Chooses the tokens of one part."""

    def __init__(self, part: Part, prompt: Tensor, mask: Tensor, outer: Sequence[Processor]):
        settings, device, text = part.settings, prompt.device, part.text
        first = part.rows.start // settings.num_return_sequences
        self.part, self._settings, self._device = part, settings, device
        self.processors = before_the_draw(settings, prompt[text], mask[text], first, outer)
        self._warpers, self.generator = warpers(settings, device), None
        self._keeps_scores = settings.output_scores and settings.return_dict_in_generate
        self._is_argmax = not (settings.samples or self._warpers or self._keeps_scores)
        if settings.seed is not None:
            self.generator = torch.Generator(device).manual_seed(settings.seed)

    def detach(self, seeds: torch.Generator | None) -> None:
        if self.generator is None and self._settings.samples:
            seed = int(torch.randint(2**62, (), generator=seeds))
            self.generator = torch.Generator(self._device).manual_seed(seed)

    def check(self, logits: Tensor) -> list[int] | None:
        return None if self._settings.remove_invalid_values else _finite_best(logits, _LOGITS)

    def process(self, ids: Array, logits: Tensor) -> Tensor:
        if self._settings.logits_processor:  # One of the caller's may run a whole model.
            return _apply(self.processors, ids, logits)
        with on_one_thread(logits):
            return _apply(self.processors, ids, logits)

    def draw(self, ids: Array, scores: Tensor, best: list[int] | None = None) -> Drawn:
        """`best` has each row's highest score, if that is known."""
        if self._is_argmax:
            return best or _finite_best(scores, _SCORES), None
        with on_one_thread(scores):
            return self._draw(ids, scores, best)

    def _pick(self, chances: Tensor) -> Tensor:
        with gpu.drawing(chances):
            return torch.multinomial(chances, 1, generator=self.generator)

    def _draw(self, ids: Array, scores: Tensor, best: list[int] | None) -> Drawn:
        if self._warpers is not None:
            _finite_best(scores, _SCORES)
            scores, best = _apply(self._warpers, ids, scores), None
        tokens = best or _finite_best(scores, _SCORES)
        if self._settings.samples and self._warpers is None:
            tokens, scores = self._sample(scores)
        elif self._settings.samples:
            tokens = self._pick(scores.softmax(1)).squeeze(1).tolist()
        if not self._keeps_scores:
            return tokens, None
        kept = scores.log_softmax(1) if self._settings.renormalize_logits else scores.clone()
        return tokens, kept

    def _sample(self, scores: Tensor) -> tuple[list[int], Tensor]:
        """Temperature, top-k, top-p and min-p. Only the candidates are sorted and drawn from."""
        settings, top, tokens = self._settings, scores, None
        if settings.top_k or settings.top_p < 1:
            top, tokens = _highest(scores, settings.top_k or scores.shape[1])
        # From the highest, so that a tiny temperature cannot overflow.
        chances = ((top - top.amax(1, keepdim=True)) / settings.temperature).softmax(1)
        if settings.top_p < 1:
            chances[:, 1:].masked_fill_(chances.cumsum(1)[:, :-1] >= settings.top_p, 0)
        if settings.min_p:
            chances.masked_fill_(chances < settings.min_p * chances.amax(1, keepdim=True), 0)
        drawn = self._pick(chances)
        if self._keeps_scores:
            top = top / settings.temperature
            if settings.top_p < 1 or settings.min_p:
                top.masked_fill_(chances == 0, -math.inf)
            none = torch.full_like(scores, -math.inf)
            scores = top if tokens is None else none.scatter_(1, tokens, top)
        return (drawn if tokens is None else tokens.gather(1, drawn)).squeeze(1).tolist(), scores


class Sampler:
    """Called with all ids so far and the logits, which it may overwrite, it gives the next ids."""

    def __init__(self, settings: Settings, prompt: Tensor, mask: Tensor) -> None:
        self._is_one = not settings.per_prompt
        self._outer = () if self._is_one else settings.logits_processor
        self._drawers = [_Drawer(p, prompt, mask, self._outer) for p in parts_of(settings, mask)]
        self._keeps_scores = settings.output_scores and settings.return_dict_in_generate

    def detach_from_torchs_generator(self, seeds: torch.Generator | None = None) -> None:
        """For draws on another thread, which would race with the caller's own."""
        for drawer in self._drawers:
            drawer.detach(seeds)

    def go_on_from(self, earlier: "Sampler") -> None:
        """For a later loop of the same call. Seeded anew, it would repeat the earlier draws."""
        for drawer, before in zip(self._drawers, earlier._drawers, strict=True):
            drawer.generator = before.generator

    def __call__(self, ids: Array, logits: Tensor, finished: Container[int] = ()) -> Drawn:
        if not self._is_one:
            return self._by_prompt(ids, logits, finished)
        drawer = self._drawers[0]
        best = drawer.check(logits)
        if drawer.processors:
            logits, best = drawer.process(ids, logits), None
        return drawer.draw(ids, logits, best)

    def _by_prompt(self, ids: Array, logits: Tensor, finished: Container[int]) -> Drawn:
        """A prompt that has finished is left out: alone, its processors would not run again."""
        rows, tokens = range(len(ids)), [0] * len(ids)
        busy = [x for x in self._drawers if not all(row in finished for row in rows[x.part.rows])]
        for drawer in busy:
            drawer.check(own := logits[drawer.part.rows])
            if drawer.processors:
                processed = drawer.process(ids[drawer.part.text], own)
                with on_one_thread(own):
                    own.copy_(processed)
        scores = _apply(self._outer, ids, logits)
        with on_one_thread(scores):
            scores = scores.clone() if self._keeps_scores else scores
            for drawer in busy:
                part = drawer.part
                tokens[part.rows], kept = drawer.draw(ids[part.text], scores[part.rows])
                if kept is not None:
                    scores[part.rows] = kept
        return tokens, scores if self._keeps_scores else None


class _GuessingDrawer(_Drawer):
    odds: Tensor | None = None

    def _pick(self, chances: Tensor) -> Tensor:
        """As `torch.multinomial` does, which keeps its odds to itself."""
        self.odds = chances / torch.empty_like(chances).exponential_(generator=self.generator)
        return self.odds.argmax(1, keepdim=True)


class Guesser:
    """Picks from a smaller model's logits with the random numbers that a sampler will draw next.

    It calls none of the caller's functions, and leaves the sampler as it is.
    """

    def __init__(self, settings: Settings, prompt: Tensor, mask: Tensor) -> None:
        def without_callers(part: Part) -> Part:
            off: Any = dict.fromkeys(("prefix_allowed_tokens_fn", "watermarking_config"))
            off |= {"logits_processor": (), "output_scores": False}
            return part._replace(settings=dataclasses.replace(part.settings, **off))

        parts = map(without_callers, parts_of(settings, mask))
        self._drawers = [_GuessingDrawer(part, prompt, mask, ()) for part in parts]

    def follow(self, sampler: Sampler) -> None:
        """Starts a draft."""
        for drawer, real in zip(self._drawers, sampler._drawers, strict=True):
            if drawer.part.settings.samples:
                drawer.generator = (real.generator or torch.default_generator).clone_state()

    def guess(self, ids: Array, logits: Tensor) -> tuple[list[int], list[float]]:
        """Each row's next token, and its share of the odds. It may overwrite the logits."""
        tokens, shares = list[int](), list[float]()
        with on_one_thread(logits):
            for drawer in self._drawers:
                text = ids[drawer.part.text]
                scores = _apply(drawer.processors, text, logits[drawer.part.rows])
                tokens += drawer.draw(text, scores)[0]
                odds = scores.softmax(1) if drawer.odds is None else drawer.odds
                shares += (odds.amax(1) / odds.sum(1)).tolist()
        return tokens, shares


def _highest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's `count` highest in order and, as in transformers, all that tie with the last."""
    top, tokens = logits.topk(min(count + 1, logits.shape[1]))
    if count >= logits.shape[1]:
        return top, tokens
    if not any(last == first_out > -math.inf for last, first_out in top[:, count - 1 :].tolist()):
        return top[:, :count], tokens[:, :count]
    last = top[:, count - 1, None]
    top, tokens = logits.topk(int((logits >= last).sum(1).max()))
    return top.masked_fill(top < last, -math.inf), tokens
