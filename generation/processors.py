"""The logits processors that settings stand for, in transformers' order.

They are transformers' own, except for those that many models' configs ask for: importing its
generation code takes longer than starting from a stored plan, and its `isin` over a vocabulary
longer than a small model's step.
"""

import functools
import importlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fxlathe.generation.settings import Processor, Settings

AFTER_THE_CALLS = frozenset(
    {f"{name}LogitsWarper" for name in ("Temperature", "TopH", "TopK", "TopP", "MinP", "Typical")}
    | {"EpsilonLogitsWarper", "EtaLogitsWarper", "LogitNormalization"}
    | {"WatermarkLogitsProcessor", "SynthIDTextWatermarkLogitsProcessor"}
)
"""The classes that transformers puts after the call's own processors."""


def stock_name(function: Any) -> str | None:
    """The name of its class, if that is one of transformers'."""
    kind = type(function)
    return kind.__name__ if kind.__module__.startswith("transformers.") else None


def _stock(name: str, *arguments: Any, **keywords: Any) -> Processor:
    made: Processor = getattr(importlib.import_module("transformers"), name)(*arguments, **keywords)
    return made


def limit_of(settings: Settings, width: int) -> int:
    """The most new tokens after a prompt of this width."""
    if settings.max_length is None:
        return settings.max_new_tokens
    if settings.max_length <= width:
        raise ValueError(
            f"max_length={settings.max_length} leaves no room after a prompt of {width} tokens. "
            "Pass max_new_tokens instead."
        )
    return settings.max_length - width


def before_the_draw(
    s: Settings, prompt: Tensor, mask: Tensor, first: int = 0, outer: Iterable[Processor] = ()
) -> list[Processor]:
    """`first` is the index of the first prompt, and `outer` the processors that follow these."""
    width, stops, device = prompt.shape[1], s.stops, prompt.device
    found: dict[str, Processor] = {}

    def add(name: str, *arguments: Any) -> None:
        found[name] = _stock(name, *arguments)

    if s.sequence_bias:
        add("SequenceBiasLogitsProcessor", s.sequence_bias)
    if s.encoder_repetition_penalty != 1:
        add("EncoderRepetitionPenaltyLogitsProcessor", s.encoder_repetition_penalty, prompt)
    if s.repetition_penalty != 1:
        found["RepetitionPenaltyLogitsProcessor"] = _penalise_repeats(s.repetition_penalty, mask)
    if s.no_repeat_ngram_size:
        found["NoRepeatNGramLogitsProcessor"] = _forbid_ngrams(s.no_repeat_ngram_size, mask)
    if s.encoder_no_repeat_ngram_size:
        add("EncoderNoRepeatNGramLogitsProcessor", s.encoder_no_repeat_ngram_size, prompt)
    if any(len(word) > 1 or word[0] not in stops for word in s.bad_words_ids):
        add("NoBadWordsLogitsProcessor", s.bad_words_ids, stops or None)
    least = s.min_length if s.min_new_tokens is None else width + s.min_new_tokens
    if stops and least > width:
        found["MinLengthLogitsProcessor"] = _forbid(stops, range(least))
    if allowed := s.prefix_allowed_tokens_fn:
        add(
            "PrefixConstrainedLogitsProcessor",
            lambda index, ids: allowed(first + index, ids),
            s.num_return_sequences,
        )
    if s.forced_bos_token_id:
        add("ForcedBOSTokenLogitsProcessor", list(s.forced_bos_token_id))
    if s.forced_eos_token_id:
        length = width + limit_of(s, width)
        add("ForcedEOSTokenLogitsProcessor", length, s.forced_eos_token_id, device)
    if s.remove_invalid_values:
        add("InfNanRemoveLogitsProcessor")
    if decay := s.exponential_decay_length_penalty:
        if not stops:
            raise ValueError("exponential_decay_length_penalty needs an eos_token_id to favour.")
        add("ExponentialDecayLengthPenalty", decay, stops, width)
    if s.suppress_tokens:
        found["SuppressTokensLogitsProcessor"] = _forbid(s.suppress_tokens)
    if s.begin_suppress_tokens:
        at = width + (width <= 1 and bool(s.forced_bos_token_id))
        found["SuppressTokensAtBeginLogitsProcessor"] = _forbid(s.begin_suppress_tokens, [at])
    if s.presence_penalty or s.frequency_penalty:
        found["penalties"] = penalise_counts(s, lambda _: width)

    # As in transformers, a call's processor takes the place of a setting's of the same class.
    added, places = [], set(found)
    for process in s.logits_processor:
        if (name := stock_name(process)) in places:
            found[name] = _quicker(process)
            places.remove(name)
        else:
            added.append(_quicker(process))
    replaced = places.intersection(map(stock_name, outer))
    return [process for name, process in found.items() if name not in replaced] + added


def _quicker(process: Any) -> Processor:
    match stock_name(process):
        case "SuppressTokensLogitsProcessor":
            return _forbid(process.suppress_tokens.tolist())
        case "SuppressTokensAtBeginLogitsProcessor":
            return _forbid(process.begin_suppress_tokens.tolist(), [process.begin_index])
        case "MinLengthLogitsProcessor":
            return _forbid(process.eos_token_id.flatten().tolist(), range(process.min_length))
        case "MinNewTokensLengthLogitsProcessor":
            least = process.prompt_length_to_skip + process.min_new_tokens
            return _forbid(process.eos_token_id.flatten().tolist(), range(least))
    unchanged: Processor = process
    return unchanged


def warpers(s: Settings, device: torch.device) -> list[Processor] | None:
    """All that shapes the draw, or None if the sampler's own shortcut covers these settings."""
    cutoffs = {"EpsilonLogitsWarper": s.epsilon_cutoff, "EtaLogitsWarper": s.eta_cutoff}
    is_rare = s.top_h or s.typical_p < 1 or any(0 < cutoff < 1 for cutoff in cutoffs.values())
    if not ((s.samples and is_rare) or s.watermarking_config):
        return None
    table = [
        ("TemperatureLogitsWarper", s.temperature, s.temperature != 1),
        ("TopHLogitsWarper", s.top_h, s.top_h > 0),
        ("TopKLogitsWarper", s.top_k, s.top_k > 0),
        ("TopPLogitsWarper", s.top_p, s.top_p < 1),
        ("MinPLogitsWarper", s.min_p, s.min_p > 0),
        ("TypicalLogitsWarper", s.typical_p, s.typical_p < 1),
        *((name, cutoff, 0 < cutoff < 1) for name, cutoff in cutoffs.items()),
    ]
    found = [_stock(name, value) for name, value, is_on in table if is_on and s.samples]
    if s.watermarking_config:
        made = functools.cache(lambda size: s.watermarking_config.construct_processor(size, device))
        found.append(lambda ids, scores: made(scores.shape[1])(ids, scores))
    return found


def penalise_counts(settings: Settings, start_of: Callable[[Tensor], int]) -> Processor:
    """OpenAI's penalties, which count only the new tokens."""

    def process(ids: Tensor, logits: Tensor) -> Tensor:
        # A finished row's pad token may lie outside the vocabulary.
        new = ids[:, start_of(ids) :].clamp(0, logits.shape[1] - 1)
        scores = logits.gather(1, new) - settings.presence_penalty
        each = torch.full_like(scores, -settings.frequency_penalty)
        return logits.scatter(1, new, scores).scatter_add_(1, new, each)

    return process


def _penalise_repeats(penalty: float, prompt_mask: Tensor) -> Processor:
    # Padding, and a token with no logit, is replaced by another of its row.
    width, real = prompt_mask.shape[1], prompt_mask.bool()

    def process(ids: Tensor, logits: Tensor) -> Tensor:
        seen = torch.cat([ids[:, :width].where(real, ids[:, width - 1 : width]), ids[:, width:]], 1)
        if (beyond := seen >= logits.shape[1]).any():
            seen = seen.where(~beyond, seen.amin(1, keepdim=True))
        scores = logits.gather(1, seen)
        return logits.scatter_(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))

    return process


def _forbid_ngrams(size: int, prompt_mask: Tensor) -> Processor:
    forbid = _stock("NoRepeatNGramLogitsProcessor", size)
    width, real = prompt_mask.shape[1], prompt_mask.bool()

    def process(ids: Tensor, logits: Tensor) -> Tensor:
        # A row at a time, each without its padding.
        rows = (torch.cat([x[:width][keep], x[width:]]) for x, keep in zip(ids, real, strict=True))
        return torch.cat([forbid(row[None], logits[i, None]) for i, row in enumerate(rows)])

    return process


def _forbid(tokens: Iterable[int], lengths: range | list[int] = range(2**62)) -> Processor:
    within = functools.cache(lambda size: torch.tensor([t for t in tokens if 0 <= t < size]).long())

    def process(ids: Tensor, logits: Tensor) -> Tensor:
        if ids.shape[1] in lengths:
            logits.index_fill_(1, within(logits.shape[1]).to(logits.device), -math.inf)
        return logits

    return process
