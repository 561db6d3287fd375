"""The settings of one generation, and the choice of each token."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxlathe.generation.sequence import Array

Processor = Callable[[Tensor, Tensor], Tensor]

# The settings of transformers that change the tokens, and that the loop does not follow.
_UNFOLLOWED = """
    bad_words_ids begin_suppress_tokens constraints dola_layers encoder_no_repeat_ngram_size
    exponential_decay_length_penalty force_words_ids forced_bos_token_id forced_eos_token_id
    max_time min_length penalty_alpha remove_invalid_values sequence_bias stop_strings
    token_healing watermarking_config
"""
_WHEN_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": 0, "typical_p": 1}
_OFF = dict.fromkeys(_UNFOLLOWED.split(), 0) | _WHEN_SAMPLING
_OFF |= {"num_beams": 1, "num_return_sequences": 1}
_OFF |= {"encoder_repetition_penalty": 1, "guidance_scale": 1}
"""The value that turns each of them off."""
# Those that a call may pass to no effect. A config may hold any others too.
_IRRELEVANT = frozenset(
    {"bos_token_id", "decoder_start_token_id", "num_beam_groups", "diversity_penalty"}
    | {"cache_implementation", "cache_config", "compile_config", "disable_compile", "max_cache_len"}
    | {"early_stopping", "length_penalty", "renormalize_logits", "prefill_chunk_size"}
)
_LOGITS = "the model's logits are not finite, so they give no token. Look for NaN or infinity in "
_LOGITS += "its weights and inputs, and load a float16 model in bfloat16 or float32."
_SCORES = "the settings and logits processors left no token with a finite score. Relax them."


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _token_ids(name: str, value: Any) -> list[int]:
    value = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
    tokens = list(value) if isinstance(value, list | tuple | set | range) else [value]
    if not all(map(_is_whole, tokens)):
        raise TypeError(f"{name} takes token ids, which are whole numbers, not {value!r}.")
    return list(map(int, tokens))


@dataclasses.dataclass(frozen=True)
class Settings:
    """Named as in transformers, and with its defaults, except for the length."""

    max_new_tokens: int = 64
    min_new_tokens: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: Sequence[int] = ()
    eos_token_id: int | Sequence[int] = ()
    pad_token_id: int | None = None
    use_cache: bool = True

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "min_new_tokens", "top_k", "no_repeat_ngram_size"):
            value = getattr(self, name)
            if not _is_whole(value) or value < 0:
                raise ValueError(f"{name} must be a whole number of at least 0, not {value!r}.")
        for name, top in (("top_p", 1), ("min_p", 1), ("temperature", math.inf)):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 0 <= float(value) <= min(top, 1e38)):
                raise ValueError(f"{name} must be from 0 to {top}, not {value!r}.")
        penalty: Any = self.repetition_penalty
        if not (isinstance(penalty, numbers.Real) and 0 < float(penalty) < math.inf):
            raise ValueError(f"repetition_penalty must be a number above 0, not {penalty!r}.")
        for name in ("do_sample", "use_cache"):
            if (value := getattr(self, name)) not in (True, False):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
        for name in ("suppress_tokens", "eos_token_id"):
            _token_ids(name, getattr(self, name))
        if (
            self.pad_token_id is not None
            and len(_token_ids("pad_token_id", self.pad_token_id)) != 1
        ):
            raise TypeError(f"pad_token_id must be one token id, not {self.pad_token_id!r}.")

    @classmethod
    def of(cls, config: Mapping[str, Any], given: Mapping[str, Any]) -> "Settings":
        """A model's generation config, overridden by the arguments that are not None."""
        known = [field.name for field in dataclasses.fields(cls)]
        given = {name: value for name, value in given.items() if value is not None}
        merged = {name: value for name, value in config.items() if value is not None} | given
        if "do_sample" not in given and given.keys() & {"temperature", "top_k", "top_p", "min_p"}:
            merged["do_sample"] = True
        settings = cls(**{name: merged[name] for name in known if name in merged})
        if given.get("max_length"):
            raise ValueError("max_length counts the prompt too. Pass max_new_tokens instead.")
        for name in given.keys() - {*known, *_OFF, *_IRRELEVANT, *config}:
            raise TypeError(f"unknown setting {name!r}. The settings are {', '.join(known)}.")
        for name in merged.keys() & _OFF | given.keys() - {*known, *_IRRELEVANT}:
            value, off = merged[name], _OFF.get(name, 0)
            if name in _WHEN_SAMPLING and not settings.samples:
                continue
            # In a config, 0 is a token like any other. In a call, it turns the setting off.
            if value not in (off, [], {}) or (name.endswith("_token_id") and name not in given):
                source = "the call" if name in given else "the model's generation config"
                raise ValueError(
                    f"{source} sets {name}={value!r}, which fxlathe cannot follow. "
                    f"Pass {name}={off}, or use model.generate."
                )
        return settings

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature != 0

    @property
    def stops(self) -> list[int]:
        return _token_ids("eos_token_id", self.eos_token_id)

    @property
    def pad(self) -> int:
        pad = self.pad_token_id
        return next(iter(self.stops if pad is None else _token_ids("pad_token_id", pad)), 0)

    def for_transformers(self) -> dict[str, Any]:
        """Arguments for a `model.generate` that leaves the choice of tokens to a `Sampler`."""
        unset = [*_OFF, "max_length", "min_new_tokens", "no_repeat_ngram_size", "suppress_tokens"]
        unset += ["repetition_penalty", "temperature", "top_k", "top_p", "min_p"]
        unset += ["prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "speculation_type"]
        unset += ["output_scores", "output_logits", "output_attentions", "output_hidden_states"]
        return dict.fromkeys(unset) | {
            "num_beams": 1,
            "num_return_sequences": 1,
            "return_dict_in_generate": False,
            "do_sample": False,
            "max_new_tokens": int(self.max_new_tokens),
            "eos_token_id": self.stops or None,
            "pad_token_id": self.pad,
            "use_cache": self.use_cache,
        }


def checked_seed(seed: Any) -> int | None:
    if seed is not None and not (_is_whole(seed) and -(2**63) <= seed < 2**64):
        raise TypeError(f"seed must be a whole number of at most 64 bits, not {seed!r}.")
    return None if seed is None else int(seed)


def _penalise_repeats(penalty: float, prompt_mask: Tensor) -> Processor:
    # Padding is replaced by a real token of its row, so that it is not penalised.
    width, real = prompt_mask.shape[1], prompt_mask.bool()

    def process(ids: Tensor, logits: Tensor) -> Tensor:
        seen = torch.cat([ids[:, :width].where(real, ids[:, width - 1, None]), ids[:, width:]], 1)
        scores = logits.gather(1, seen)
        return logits.scatter_(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))

    return process


def _forbid_repeated_ngrams(size: int, prompt_mask: Tensor) -> Processor:
    from transformers import NoRepeatNGramLogitsProcessor

    forbid: Any = NoRepeatNGramLogitsProcessor(int(size))
    width, real = prompt_mask.shape[1], prompt_mask.bool()

    def process(ids: Tensor, logits: Tensor) -> Tensor:
        # A row at a time, each without its padding.
        rows = (torch.cat([x[:width][keep], x[width:]]) for x, keep in zip(ids, real, strict=True))
        return torch.cat([forbid(row[None], logits[i, None]) for i, row in enumerate(rows)])

    return process


def _forbid(tokens: Sequence[int], until: float) -> Processor:
    def process(ids: Tensor, logits: Tensor) -> Tensor:
        if ids.shape[1] < until:
            logits[:, [token for token in tokens if 0 <= token < logits.shape[1]]] = -math.inf
        return logits

    return process


def _finite_best(logits: Tensor, message: str) -> list[int]:
    """Each row's likeliest token. `argmax` takes a NaN for the highest."""
    values = logits.numpy() if logits.is_cpu else logits  # Ten times as fast over a vocabulary.
    best: list[int] = values.argmax(1).tolist()
    if not all(math.isfinite(values[row, token]) for row, token in enumerate(best)):
        raise FloatingPointError(message)
    return best


class Sampler:
    """Called with all ids so far and the logits, which it may overwrite, it gives the next ids."""

    def __init__(
        self, settings: Settings, mask: Tensor, extra: Sequence[Processor], seed: int | None
    ) -> None:
        self._settings, self._processors, self._device = settings, [], mask.device
        self._generator = None if seed is None else torch.Generator(mask.device).manual_seed(seed)
        if settings.repetition_penalty != 1:
            self._processors.append(_penalise_repeats(settings.repetition_penalty, mask))
        if settings.no_repeat_ngram_size:
            self._processors.append(_forbid_repeated_ngrams(settings.no_repeat_ngram_size, mask))
        if settings.min_new_tokens:
            self._processors.append(
                _forbid(settings.stops, mask.shape[1] + settings.min_new_tokens)
            )
        if suppressed := _token_ids("suppress_tokens", settings.suppress_tokens):
            self._processors.append(_forbid(suppressed, math.inf))
        self._processors += extra

    def detach_from_torchs_generator(self) -> None:
        """For draws on another thread, which would race with the caller's own."""
        if self._generator is None and self._settings.samples:
            seed = int(torch.randint(2**62, ()))
            self._generator = torch.Generator(self._device).manual_seed(seed)

    def __call__(self, ids: Array, logits: Tensor) -> list[int]:
        best = _finite_best(logits, _LOGITS)
        for process in self._processors:
            scores = process(torch.from_numpy(ids).to(logits.device), logits)
            if not isinstance(scores, Tensor) or scores.shape != logits.shape:
                raise TypeError("a logits_processor must return a tensor shaped like the logits.")
            logits = scores.detach().float()
        if self._processors:
            best = _finite_best(logits, _SCORES)
        settings = self._settings
        if not settings.samples:
            return best
        tokens = None
        if settings.top_k or settings.top_p < 1:
            logits, tokens = _highest(logits, int(settings.top_k or logits.shape[1]))
        # From the highest, so that a tiny temperature cannot overflow.
        chances = ((logits - logits.amax(1, keepdim=True)) / settings.temperature).softmax(1)
        if settings.top_p < 1:
            chances[:, 1:].masked_fill_(chances.cumsum(1)[:, :-1] >= settings.top_p, 0)
        if settings.min_p:
            chances.masked_fill_(chances < settings.min_p * chances.amax(1, keepdim=True), 0)
        drawn = torch.multinomial(chances, 1, generator=self._generator)
        return (drawn if tokens is None else tokens.gather(1, drawn)).squeeze(1).tolist()


def _highest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's `count` highest in order and, as in transformers, all that tie with the last."""
    top, tokens = logits.topk(min(count + 1, logits.shape[1]))
    if count >= logits.shape[1]:
        return top, tokens
    last = top[:, count - 1, None]
    if not (top[:, count, None] == last).logical_and(last > -math.inf).any():
        return top[:, :count], tokens[:, :count]
    top, tokens = logits.topk(int((logits >= last).sum(1).max()))
    return top.masked_fill(top < last, -math.inf), tokens
