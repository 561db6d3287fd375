"""The settings of one generation, checked."""

# ruff: noqa: RUF009

import dataclasses
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

Processor = Callable[[Tensor, Tensor], Tensor]
_Check = Callable[[str, Any], Any]

OWN_LOOP = {"num_beams": 1, "guidance_scale": 1, "token_healing": 0, "penalty_alpha": 0}
OWN_LOOP |= {"constraints": 0, "force_words_ids": 0, "dola_layers": 0}
"""The settings that need transformers' own loop, and the value that turns each off."""
# Those that a call may pass to no effect. A config may hold any others too.
_IRRELEVANT = frozenset(
    {"bos_token_id", "decoder_start_token_id", "num_beam_groups", "diversity_penalty"}
    | {"cache_implementation", "cache_config", "compile_config", "disable_compile", "max_cache_len"}
    | {"early_stopping", "length_penalty", "prefill_chunk_size", "synced_gpus"}
    | {"num_assistant_tokens_schedule", "assistant_confidence_threshold", "max_matching_ngram_size"}
    | {"assistant_lookbehind", "target_lookbehind"}
)
WARPS = {"temperature", "top_k", "top_p", "min_p", "top_h", "typical_p"}
WARPS |= {"epsilon_cutoff", "eta_cutoff"}
OUTPUTS = ("return_dict_in_generate", "output_scores", "output_logits")
# These need that loop too, but change no token, so a model's own config may hold them to no effect.
_ON_REQUEST = {"output_attentions", "output_hidden_states", "assistant_ensemble_weight"}
_ON_REQUEST |= {"assistant_early_exit", "use_mtp", "speculation_type"}
DRAFTS = ("assistant_model", "num_assistant_tokens", "prompt_lookup_num_tokens")
LOGPROBS = ("logprobs", "top_logprobs")
# A model's own config decides neither the type of the result nor these.
_OF_THE_CALL = {*OUTPUTS, *LOGPROBS, *DRAFTS, "max_length", "seed", "tokenizer", "per_prompt"}
SHARED = frozenset(
    {*OUTPUTS, *LOGPROBS, "num_return_sequences", "pad_token_id", "use_cache", "per_prompt"}
    | {"streamer", "tokenizer", "encoder_repetition_penalty", "encoder_no_repeat_ngram_size"}
    | {"speculate", *DRAFTS}
)
"""Those that all prompts of a call have in common."""


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_real(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and -1e38 <= value <= 1e38


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray) else value


def _check(kind: Any, wanted: str, fits: Any, error: type[Exception] = ValueError) -> _Check:
    def check(name: str, value: Any) -> Any:
        if not fits(value):
            raise error(f"{name} must be {wanted}, not {value!r}.")
        return value if kind is None else kind(value)

    return check


def _is_tokens(value: Any) -> bool:
    fits = isinstance(value, list | tuple) and len(value) > 0
    return fits and all(_is_whole(token) and token >= 0 for token in value)


def _tokens(name: str, value: Any) -> tuple[int, ...]:
    value = _plain(value)
    tokens = list(value) if isinstance(value, list | tuple | set | range) else [value]
    if not all(map(_is_whole, tokens)):
        raise TypeError(f"{name} takes token ids, which are whole numbers, not {value!r}.")
    return tuple(map(int, tokens))


def _token(name: str, value: Any) -> int:
    if len(tokens := _tokens(name, value)) != 1:
        raise TypeError(f"{name} must be one token id, not {value!r}.")
    return tokens[0]


def _words(name: str, value: Any) -> list[list[int]]:
    value = _plain(value)
    if not (isinstance(value, list | tuple) and all(map(_is_tokens, value))):
        raise TypeError(f"{name} must be lists of token ids, as in [[5], [6, 7]], not {value!r}.")
    return [list(map(int, word)) for word in value]


def _biases(name: str, value: Any) -> dict[tuple[int, ...], float]:
    def fits(pair: Any) -> bool:
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and _is_tokens(pair[0])
        return is_pair and (_is_real(pair[1]) or pair[1] == -math.inf)

    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not (isinstance(pairs, list | tuple) and all(map(fits, pairs))):
        raise TypeError(f"{name} must be as in [[[5], 2.0]] or {{(6, 7): -1.0}}, not {value!r}.")
    return {tuple(map(int, tokens)): float(bias) for tokens, bias in pairs}


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = value if isinstance(value, list | tuple | set) else [value]
    if not all(isinstance(each, str) and each for each in strings):
        raise TypeError(f"{name} must be a string that is not empty, or a list, not {value!r}.")
    return tuple(strings)


def _functions(name: str, value: Any) -> tuple[Any, ...]:
    functions = value if isinstance(value, list | tuple) else [value]
    if not all(map(callable, functions)):
        raise TypeError(f"{name} must be a function of (ids, scores), or a list, not {value!r}.")
    return tuple(functions)


def _is_decay(value: Any) -> bool:
    fits = isinstance(value, list | tuple) and len(value) in (0, 2)
    return fits and (not value or (_is_whole(value[0]) and _is_real(value[1])))


def _watermark(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        from transformers import GenerationConfig

        return GenerationConfig(watermarking_config=dict(value)).watermarking_config
    return _having("a WatermarkingConfig", "construct_processor")(name, value)


def _having(wanted: str, *methods: str) -> _Check:
    return _check(None, wanted, lambda x: all(hasattr(x, m) for m in methods), TypeError)


_count = _check(int, "a whole number of at least 0", lambda x: _is_whole(x) and x >= 0)
_copies = _check(int, "a whole number of at least 1", lambda x: _is_whole(x) and x >= 1)
_number = _check(float, "a finite number", _is_real)
_amount = _check(float, "a number of at least 0", lambda x: _is_real(x) and x >= 0)
_factor = _check(float, "a number above 0", lambda x: _is_real(x) and x > 0)
_share = _check(float, "from 0 to 1", lambda x: _is_real(x) and 0 <= x <= 1)
_mass = _check(float, "above 0 and at most 1", lambda x: _is_real(x) and 0 < x <= 1)
_flag = _check(bool, "True or False", lambda x: _plain(x) in (True, False), TypeError)
_seed = _check(
    int, "a whole number of 64 bits", lambda x: _is_whole(x) and -(2**63) <= x < 2**64, TypeError
)
_decay = _check(tuple, "(first step, factor)", _is_decay, TypeError)
_function = _check(None, "a function of (prompt's index, ids)", callable, TypeError)
_SCALARS = (_count, _number, _amount, _factor, _share, _mass, _flag, _seed)


def _field(default: Any, check: _Check) -> Any:
    return dataclasses.field(default=default, metadata={"check": check})


@dataclasses.dataclass(frozen=True)
class Settings:
    """Named as in transformers, and with its defaults, except for the length."""

    max_new_tokens: int = _field(64, _count)
    max_length: int | None = _field(None, _count)
    """If it is set, `max_new_tokens` is not used."""
    min_new_tokens: int | None = _field(None, _count)
    min_length: int = _field(0, _count)
    max_time: float | None = _field(None, _amount)
    eos_token_id: tuple[int, ...] = _field((), _tokens)
    pad_token_id: int | None = _field(None, _token)
    stop_strings: tuple[str, ...] = _field((), _strings)
    stopping_criteria: tuple[Any, ...] = _field((), _functions)
    tokenizer: Any = _field(None, _having("a tokenizer", "batch_decode"))

    do_sample: bool = _field(False, _flag)
    seed: int | None = _field(None, _seed)
    temperature: float = _field(1.0, _amount)
    top_k: int = _field(50, _count)
    top_p: float = _field(1.0, _share)
    min_p: float = _field(0.0, _share)
    top_h: float = _field(0.0, _share)
    typical_p: float = _field(1.0, _mass)
    epsilon_cutoff: float = _field(0.0, _share)
    eta_cutoff: float = _field(0.0, _share)
    watermarking_config: Any = _field(None, _watermark)
    renormalize_logits: bool = _field(False, _flag)

    sequence_bias: Mapping[tuple[int, ...], float] = _field((), _biases)
    repetition_penalty: float = _field(1.0, _factor)
    encoder_repetition_penalty: float = _field(1.0, _factor)
    presence_penalty: float = _field(0.0, _number)
    frequency_penalty: float = _field(0.0, _number)
    no_repeat_ngram_size: int = _field(0, _count)
    encoder_no_repeat_ngram_size: int = _field(0, _count)
    bad_words_ids: list[list[int]] = _field((), _words)
    prefix_allowed_tokens_fn: Any = _field(None, _function)
    forced_bos_token_id: tuple[int, ...] = _field((), _tokens)
    forced_eos_token_id: tuple[int, ...] = _field((), _tokens)
    remove_invalid_values: bool = _field(False, _flag)
    exponential_decay_length_penalty: tuple[Any, ...] = _field((), _decay)
    suppress_tokens: tuple[int, ...] = _field((), _tokens)
    begin_suppress_tokens: tuple[int, ...] = _field((), _tokens)
    logits_processor: tuple[Processor, ...] = _field((), _functions)

    speculate: bool = _field(True, _flag)
    assistant_model: Any = _field(None, _having("a causal language model", "generate", "config"))
    num_assistant_tokens: int | None = _field(None, _count)
    prompt_lookup_num_tokens: int | None = _field(None, _count)

    num_return_sequences: int = _field(1, _copies)
    streamer: Any = _field(None, _having("an object with put and end", "put", "end"))
    return_dict_in_generate: bool = _field(False, _flag)
    output_scores: bool = _field(False, _flag)
    output_logits: bool = _field(False, _flag)
    logprobs: bool = _field(False, _flag)
    top_logprobs: int = _field(0, _count)
    use_cache: bool = _field(True, _flag)
    per_prompt: tuple["Settings", ...] = _field((), lambda _, value: value)
    """If they differ, all the settings of each prompt, less the call's processors and criteria."""

    def __post_init__(self) -> None:
        values = vars(self)
        for name, field in FIELDS.items():
            if values[name] is not field.default:
                values[name] = field.metadata["check"](name, values[name])

    @classmethod
    def of(cls, config: Mapping[str, Any], given: Mapping[str, Any]) -> "Settings":
        """A model's generation config, overridden by the arguments that are not None."""
        given = present(given)
        passed = _passed(given.pop("generation_config", None))
        config = {n: x for n, x in config.items() if n not in _OF_THE_CALL} | passed
        _refuse_unfollowed(config, given)
        given, rows = _by_prompt(given)
        if not rows:
            return cls._merged(config, given)
        common = {n: x for n, x in given.items() if n not in CALLBACKS}
        counted = {n: x for n, x in common.items() if n != "max_length"}
        rows = [(counted if "max_new_tokens" in row else common) | row for row in rows]
        each = tuple(cls._merged(config, row) for row in rows)
        return dataclasses.replace(cls._merged(config, given), per_prompt=each)

    @classmethod
    def _merged(cls, config: Mapping[str, Any], given: dict[str, Any]) -> "Settings":
        merged = {name: x for name, x in present(config).items() if name in FIELDS}
        merged |= {name: x for name, x in given.items() if name in FIELDS}
        if "do_sample" not in given and given.keys() & WARPS:
            merged["do_sample"] = True
        if "max_new_tokens" in merged and merged.pop("max_length", 0) and "max_length" in given:
            warnings.warn("max_length is not used, since max_new_tokens is set.", stacklevel=5)
        if any(merged.get(name) for name in LOGPROBS):
            if (
                merged.get("return_dict_in_generate") is False
                and "return_dict_in_generate" in given
            ):
                raise ValueError("log-probabilities need return_dict_in_generate=True.")
            merged["return_dict_in_generate"] = True
        settings = cls(**merged)
        for name in OUTPUTS[1:]:
            if given.get(name) and not settings.return_dict_in_generate:
                raise ValueError(f"{name} has no effect without return_dict_in_generate=True.")
        return settings

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature != 0

    @property
    def stops(self) -> list[int]:
        return list(self.eos_token_id)

    @property
    def pad(self) -> int:
        return next(iter(self.stops), 0) if self.pad_token_id is None else self.pad_token_id

    @property
    def with_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs > 0

    def for_transformers(self) -> dict[str, Any]:
        """Arguments for a `model.generate` that leaves the tokens, and their end, to a request."""
        unset = [*OWN_LOOP, *_ON_REQUEST, *(FIELDS.keys() - {*OURS, *CALLBACKS, *ARGUMENTS})]
        each = self.per_prompt or (self,)
        return dict.fromkeys(unset) | {
            "min_length": 0,
            "num_beams": 1,
            "num_return_sequences": 1,
            "return_dict_in_generate": False,
            "do_sample": False,
            "max_new_tokens": max(row.max_length or row.max_new_tokens for row in each),
            "eos_token_id": None
            if self.per_prompt or self.stopping_criteria
            else self.stops or None,
            "pad_token_id": self.pad,
            "use_cache": self.use_cache,
        }


FIELDS = {field.name: field for field in dataclasses.fields(Settings)}
OURS = ("seed", "presence_penalty", "frequency_penalty", "per_prompt", "speculate", *LOGPROBS)
"""Those that transformers does not have."""
CALLBACKS = ("logits_processor", "stopping_criteria")
ARGUMENTS = ("prefix_allowed_tokens_fn", "streamer", "tokenizer", "assistant_model")
"""With `CALLBACKS`, those that `model.generate` takes and no config holds."""


def present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _passed(config: Any) -> dict[str, Any]:
    if config is not None and not hasattr(config, "get_generation_mode"):
        raise TypeError(
            f"generation_config must be a GenerationConfig, not {type(config).__name__}. "
            "Pass single settings as keywords."
        )
    return {} if config is None else present(vars(config))


def all_given(config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The model's config, under the config of the call, under its keywords. Nothing is checked."""
    return present(config) | _passed(given.get("generation_config")) | present(given)


def _is_on(name: str, value: Any) -> bool:
    return _plain(value) not in (None, OWN_LOOP.get(name, 0), [], {})


def needs_own_loop(config: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    merged = all_given(config, given)
    _copies("num_beams", merged.get("num_beams", 1))
    _number("guidance_scale", merged.get("guidance_scale", 1))
    asked = all_given({}, given)
    if any(asked.get(name) for name in _ON_REQUEST) or "assistant_tokenizer" in asked:
        return True
    return any(_is_on(name, merged.get(name)) for name in OWN_LOOP)


def _refuse_unfollowed(config: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    merged, others = {**config, **given}, given.keys() - FIELDS.keys() - _IRRELEVANT
    for name in others - config.keys() - OWN_LOOP.keys():
        raise TypeError(f"unknown setting {name!r}. The settings are {', '.join(FIELDS)}.")
    for name in others | OWN_LOOP.keys():
        if _is_on(name, merged.get(name)):
            source = "the call" if name in given else "the generation config"
            raise ValueError(
                f"{source} sets {name}={merged[name]!r}, which fxlathe cannot follow here. "
                f"Pass {name}={OWN_LOOP.get(name, 0)}, or use model.generate."
            )


def is_per_prompt(name: str, value: Any) -> bool:
    """A list for a setting that is one number. Lists of tokens or strings are for all prompts."""
    is_scalar = name in FIELDS and FIELDS[name].metadata["check"] in _SCALARS
    return is_scalar and name not in SHARED and isinstance(value, list)


def _by_prompt(given: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """What is given for all prompts, and what for each."""
    lists = {name: value for name, value in given.items() if is_per_prompt(name, value)}
    if "per_prompt" in given:
        lists["per_prompt"] = rows = given["per_prompt"]
        if not (isinstance(rows, list | tuple) and all(isinstance(x, Mapping) for x in rows)):
            raise TypeError(f"per_prompt must be a list of dicts of settings, not {rows!r}.")
        for name in {name for row in rows for name in row} - (FIELDS.keys() - SHARED):
            raise TypeError(
                f"per_prompt cannot hold {name!r}. It takes "
                f"{', '.join(each for each in FIELDS if each not in SHARED)}."
            )
    if len(counts := {len(values) for values in lists.values()}) > 1 or 0 in counts:
        found = " and ".join(f"{name} has {len(values)}" for name, values in lists.items())
        raise ValueError(f"a list of settings needs one value for each prompt, but {found}.")
    rows = [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
    rows = [present(row) | present(row.get("per_prompt", {})) for row in rows]
    for row in rows:
        row.pop("per_prompt", None)
    return {name: value for name, value in given.items() if name not in lists}, rows
