"""The settings of one generation, and the choice of each token."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxlathe.backends.decoding.cache import Array

Processor = Callable[[Tensor, Tensor], Tensor]

# Settings of a generation config that change no token of a greedy or sampled run.
_IRRELEVANT = frozenset(
    {"bos_token_id", "decoder_start_token_id", "use_cache", "transformers_version", "max_length"}
    | {"cache_implementation", "cache_config", "compile_config", "disable_compile", "max_cache_len"}
    | {"early_stopping", "length_penalty", "renormalize_logits", "prefill_chunk_size"}
)
# What transformers' settings are when they are off.
_NEUTRAL = {"num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "typical_p": 1}
_NEUTRAL |= {"encoder_repetition_penalty": 1, "guidance_scale": 1}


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

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "min_new_tokens", "top_k", "no_repeat_ngram_size"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 0:
                raise ValueError(f"{name} must be a whole number of at least 0, not {value!r}.")
        for name, top in (("top_p", 1), ("min_p", 1), ("temperature", math.inf)):
            value = getattr(self, name)
            if not (isinstance(value, int | float) and 0 <= value <= top and value != math.inf):
                raise ValueError(f"{name} must be from 0 to {top}, not {value!r}.")
        if not self.repetition_penalty > 0:
            raise ValueError(f"repetition_penalty must be above 0, not {self.repetition_penalty}.")

    @classmethod
    def of(cls, config: Mapping[str, Any], given: Mapping[str, Any]) -> "Settings":
        """A model's generation config, overridden by the arguments that are not None."""
        known = [field.name for field in dataclasses.fields(cls)]
        given = {name: value for name, value in given.items() if value is not None}
        merged = {name: value for name, value in config.items() if value is not None} | given
        for name, value in merged.items():
            if name == "max_length" and given.get(name):
                raise ValueError("max_length counts the prompt too. Pass max_new_tokens instead.")
            if name in known or name in _IRRELEVANT or name.startswith("_"):
                continue
            if name in given and name not in config and name not in _NEUTRAL:
                raise TypeError(f"unknown setting {name!r}. The settings are {', '.join(known)}.")
            off = _NEUTRAL.get(name, 0)
            # In a config, 0 is a token like any other. In a call, it turns the setting off.
            if value not in (off, [], {}) or (name.endswith("_token_id") and name not in given):
                source = "the call" if name in given else "the model's generation config"
                raise ValueError(
                    f"{source} sets {name}={value!r}, which fxlathe cannot follow. "
                    f"Pass {name}={off}, or use model.generate."
                )
        if "do_sample" not in given and given.keys() & {"temperature", "top_k", "top_p", "min_p"}:
            merged["do_sample"] = True
        return cls(**{name: merged[name] for name in known if name in merged})

    @property
    def stops(self) -> list[int]:
        return torch.as_tensor(self.eos_token_id, dtype=torch.long).flatten().tolist()


def _penalise_repeats(penalty: float, prompt_mask: Tensor) -> Processor:
    # Padding is replaced by a real token of its row, so that it is not penalised.
    width, real = prompt_mask.shape[1], prompt_mask.bool()

    def process(ids: Tensor, logits: Tensor) -> Tensor:
        seen = torch.cat([ids[:, :width].where(real, ids[:, width - 1, None]), ids[:, width:]], 1)
        scores = logits.gather(1, seen)
        return logits.scatter_(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))

    return process


def _forbid(tokens: Sequence[int], until: float) -> Processor:
    def process(ids: Tensor, logits: Tensor) -> Tensor:
        if ids.shape[1] < until:
            logits[:, [token for token in tokens if token < logits.shape[1]]] = -math.inf
        return logits

    return process


class Sampler:
    """Called with all ids so far and the logits, which it may overwrite, it gives the next ids."""

    def __init__(
        self, settings: Settings, mask: Tensor, extra: Sequence[Processor], seed: int | None
    ) -> None:
        self._settings, self._processors = settings, []
        self._generator = None if seed is None else torch.Generator(mask.device).manual_seed(seed)
        if settings.repetition_penalty != 1:
            self._processors.append(_penalise_repeats(settings.repetition_penalty, mask))
        if settings.no_repeat_ngram_size:
            from transformers import NoRepeatNGramLogitsProcessor

            processor: Any = NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram_size)
            self._processors.append(processor)
        if settings.min_new_tokens:
            self._processors.append(
                _forbid(settings.stops, mask.shape[1] + settings.min_new_tokens)
            )
        if len(settings.suppress_tokens):
            self._processors.append(_forbid(settings.suppress_tokens, math.inf))
        self._processors += extra

    def __call__(self, ids: Array, logits: Tensor) -> list[int]:
        for process in self._processors:
            logits = process(torch.from_numpy(ids).to(logits.device), logits).detach()
        settings = self._settings
        if not settings.do_sample or settings.temperature == 0:
            # NumPy's is vectorised, and ten times as fast over a vocabulary.
            return list((logits.numpy() if logits.is_cpu else logits).argmax(1).tolist())
        tokens = None
        if settings.top_k or settings.top_p < 1:
            logits, tokens = logits.topk(min(settings.top_k or logits.shape[1], logits.shape[1]))
        chances = (logits / settings.temperature).softmax(1)
        if settings.top_p < 1:
            chances[:, 1:].masked_fill_(chances.cumsum(1)[:, :-1] >= settings.top_p, 0)
        if settings.min_p:
            chances.masked_fill_(chances < settings.min_p * chances.amax(1, keepdim=True), 0)
        drawn = torch.multinomial(chances, 1, generator=self._generator)
        return (drawn if tokens is None else tokens.gather(1, drawn)).squeeze(1).tolist()
