"""A smaller model that drafts, on its own plan and sequence."""

import dataclasses
import warnings
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxlathe.generation.engine import Engine
from fxlathe.generation.errors import CacheOverflowError, TooLongError
from fxlathe.generation.runner import Feed
from fxlathe.generation.sampling import Guesser, Sampler
from fxlathe.generation.sequence import Array, KVCache, Sequence
from fxlathe.generation.settings import Settings

_OTHER_TOKENS = 0.01
"""The share that may differ: a family's models pad their tables, or add a few special tokens."""
_SHARPER = 0.6
"""Of the temperature. A small model spreads its odds wider than a large one."""
_BETWEEN_SNAPSHOTS = 256
"""Of windows, which can nearly always go back without one."""

_conversations: weakref.WeakKeyDictionary[KVCache, Sequence] = weakref.WeakKeyDictionary()


def warn_unused(why: str) -> None:
    warnings.warn(f"the draft model is not used, because {why}.", stacklevel=2)


def check_sizes(model: Any, assistant: Any) -> None:
    """Without their tokenizers, the vocabularies' sizes are all that two models show."""
    ours, theirs = (each.config.get_text_config().vocab_size for each in (model, assistant))
    if abs(ours - theirs) > _OTHER_TOKENS * ours:
        raise ValueError(
            f"assistant_model has another tokenizer: it has {theirs} tokens, and the model {ours}. "
            "Take a smaller model of the same family, or pass tokenizer and assistant_tokenizer "
            "for transformers' own, slower loop."
        )


def check_vocabularies(ours: Mapping[str, int], theirs: Mapping[str, int]) -> None:
    others = max(len(ours), len(theirs)) - len(ours.items() & theirs.items())
    if others > _OTHER_TOKENS * len(ours):
        raise ValueError(
            f"the draft model has another tokenizer: {others} of its tokens differ from the "
            "model's. Take a smaller model of the same family."
        )


class DraftModel(NamedTuple):
    engine: Engine
    cache: KVCache
    """What the draft model has read is kept for as long as this is."""


def draft_model(engine: Engine | str, cache: KVCache | None) -> DraftModel | None:
    """`engine` may be why there is none."""
    if isinstance(engine, str):
        warn_unused(engine)
    elif engine.runner.plan.one_token:
        warn_unused(engine.runner.plan.one_token)
    elif engine.runner.plan.ranks is not None:
        warn_unused("it is on a mesh")
    elif engine.runner.plan.device.type != "cpu":
        warn_unused("it is on a GPU")
    else:
        return DraftModel(engine, KVCache() if cache is None else cache)
    return None


class Assistant:
    """A draft model at work on one request, whose `sampler` it foretells."""

    def __init__(
        self, model: DraftModel, sampler: Sampler, settings: Settings, prompt: Tensor, mask: Tensor
    ) -> None:
        self._engine, self._cache = model
        self._guesser, self._sampler = Guesser(_sharper(settings), prompt, mask), sampler
        self.samples = any(row.samples for row in settings.per_prompt or (settings,))
        self._settled = self._drawn = 0
        self.vocabulary = 0
        """The width of the request's own logits, once it is known."""
        self.was_read = 0
        """How many positions the last guess had to read."""

    def guess(self, ids: Array, mask: Array, settled: int) -> tuple[list[int], list[float]] | None:
        """Each row's token after `ids`, and its sureness. All past `settled` is a draft.

        None, with a warning, if the model cannot go on.
        """
        try:
            return self._pick(ids, self._read(ids, mask, settled), settled)
        except TooLongError as error:
            warn_unused(f"it takes at most {error.args[0]} positions")
        except CacheOverflowError:
            warn_unused("its keys overflow float16, which another kv_dtype would mend")
        except FloatingPointError:
            warn_unused("its logits are not finite")
        except (IndexError, RuntimeError) as error:  # A token or a position that it lacks.
            warn_unused(f"it cannot read this text ({error})")
        return None

    def _pick(self, ids: Array, logits: Tensor, settled: int) -> tuple[list[int], list[float]]:
        if self.vocabulary not in (0, logits.shape[1]):  # The settings and the draws go by it.
            fitted = np.full((len(logits), self.vocabulary), -np.inf, np.float32)
            fitted[:, : logits.shape[1]] = logits.numpy()[:, : self.vocabulary]
            logits = torch.from_numpy(fitted)
        if settled != self._settled:
            self._guesser.follow(self._sampler)
            self._settled = self._drawn = settled
        # A position that was drafted from the text will use up random numbers too.
        for length in range(self._drawn, ids.shape[1]) if self.samples else ():
            self._guesser.guess(ids[:, :length], torch.from_numpy(logits.numpy().copy()))
        self._drawn = ids.shape[1] + 1
        return self._guesser.guess(ids, logits)

    def _read(self, ids: Array, mask: Array, settled: int) -> Tensor:
        sequence, length = self._sequence(len(ids)), ids.shape[1]
        if (shared := sequence.shared_with(ids, mask)) < len(sequence) or sequence.spoiled:
            sequence.rewind(shared)
        self.was_read, form, logits = length - len(sequence), sequence.state.form, None
        last = sequence.snapshots[-1].position if sequence.snapshots else 0
        is_due = form.forgets and settled - last >= (1 if form.carried else _BETWEEN_SNAPSHOTS)
        while (start := len(sequence)) < length:
            end = settled if is_due and start < settled else length
            stop = min(start + self._engine.runner.plan.chunk(len(ids)), end)
            logits = self._engine.step(Feed(sequence, start, ids[:, :stop], mask[:, :stop]))
            if is_due and stop == settled:
                sequence.snapshots = ()  # A draft never goes back further.
                sequence.snapshot()
        assert logits is not None
        return logits

    def _sequence(self, rows: int) -> Sequence:
        held, runner = _conversations.get(self._cache), self._engine.runner
        if held is None or held.owner != runner.owner or len(held.ids) != rows:
            held = _conversations[self._cache] = runner.new_sequence(rows)
        return held


def _sharper(settings: Settings) -> Settings:
    each, temperature = tuple(map(_sharper, settings.per_prompt)), settings.temperature * _SHARPER
    return dataclasses.replace(settings, temperature=temperature, per_prompt=each)
