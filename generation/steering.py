"""The settings of a call that runs in the model's own `generate`.

transformers gets all that it knows, so a `generate` that reads or changes a setting does so as
ever. Where its loop would start, a `Request` takes over what it has prepared. Settings that differ
by prompt are hidden from it, and left to the request.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxlathe.generation.outputs import Choice, add_logprobs, with_logprobs
from fxlathe.generation.processors import AFTER_THE_CALLS, penalise_counts, stock_name
from fxlathe.generation.request import Request, alike_on_all_ranks
from fxlathe.generation.settings import (
    CALLBACKS,
    FIELDS,
    LOGPROBS,
    OURS,
    OUTPUTS,
    OWN_LOOP,
    SHARED,
    WARPS,
    Settings,
    all_given,
    present,
)
from fxlathe.generation.stopping import stop_strings

_DRAW = (*WARPS, "do_sample", "watermarking_config", "renormalize_logits")
_OF_THE_ENCODER = ("encoder_repetition_penalty", "encoder_no_repeat_ngram_size")


class Steering:
    def __init__(self, config: Mapping[str, Any], chosen: Mapping[str, Any], mesh: Any) -> None:
        """`chosen` holds the call's keywords. Those that are no settings of ours are passed on."""
        from transformers import LogitsProcessorList, StoppingCriteriaList

        chosen, self._requests = present(chosen), list[Request]()
        merged = all_given(config, chosen)
        # A model may take a tuple for attempts in turn, as Whisper does its temperatures.
        attempts = {name for name in WARPS if isinstance(chosen.get(name), tuple)}
        known = {n: x for n, x in chosen.items() if n in FIELDS and n not in attempts}
        given = known | OWN_LOOP | {"generation_config": chosen.get("generation_config")}
        if "max_new_tokens" not in merged:
            given.setdefault("max_length", merged.get("max_length"))
        self._settings = settings = alike_on_all_ranks(Settings.of(config, given), mesh)
        self._beams, self._is_seeded = merged.get("num_beams", 1), "seed" in chosen
        self._seeds: torch.Generator | None = None

        self.arguments = chosen | {name: _for_transformers(settings, name) for name in known}
        """For `model.generate`."""
        if settings.per_prompt:
            self._hide_settings()
        elif known.keys() & WARPS:
            self.arguments["do_sample"] = settings.samples
            if not settings.samples:
                self.arguments |= dict.fromkeys(known.keys() & WARPS)
        if not merged.keys() & {"max_new_tokens", "max_length"}:
            self.arguments.setdefault("max_new_tokens", settings.max_new_tokens)
        self.arguments = {name: x for name, x in self.arguments.items() if name not in OURS}
        if settings.return_dict_in_generate or merged.get("return_dict_in_generate"):
            self.arguments["return_dict_in_generate"] = settings.return_dict_in_generate
        if settings.with_logprobs and self._beams > 1:
            self.arguments["output_logits"] = True
        processors = list(settings.logits_processor)
        if (settings.presence_penalty or settings.frequency_penalty) and not settings.per_prompt:
            processors.insert(0, penalise_counts(settings, _Start()))
        criteria = list(settings.stopping_criteria)
        if settings.stop_strings and not settings.per_prompt:
            ends = stop_strings(settings.stop_strings, settings.tokenizer)
            criteria.append(lambda ids, _: ids.new_tensor(ends(ids.cpu().numpy(), None)).bool())
            self.arguments["stop_strings"] = None
        if not (merged.get("token_healing") or "assistant_tokenizer" in merged):
            self.arguments.pop("tokenizer", None)  # Some would hand it on to their forward.
        for name, kind, functions in (
            ("logits_processor", LogitsProcessorList, processors),
            ("stopping_criteria", StoppingCriteriaList, criteria),
        ):
            self.arguments.pop(name, None)
            self.arguments |= {name: kind(functions)} if functions else {}

    def _hide_settings(self) -> None:
        settings = self._settings
        if self._beams != 1:
            raise ValueError(
                "beam search takes no settings that differ by prompt. Make one call for each."
            )
        off = settings.for_transformers()
        hidden = FIELDS.keys() - SHARED - {"eos_token_id"}
        self.arguments = {name: x for name, x in self.arguments.items() if name not in hidden}
        self.arguments |= {name: off[name] for name in hidden & off.keys()}
        self.arguments["do_sample"] = settings.num_return_sequences > 1  # Or it would refuse.
        if any(row.max_length for row in settings.per_prompt):
            longest = max(row.max_length or 0 for row in settings.per_prompt)
            self.arguments |= {"max_new_tokens": None, "max_length": longest}

    @contextlib.contextmanager
    def seeded(self, device: torch.device) -> Iterator[None]:
        """For a `generate` that draws from torch's generator, as beam search does."""
        seed = self._settings.seed if self._beams > 1 else None
        gpus: Any = (
            {"devices": []}
            if device.type in ("cpu", "meta")
            else {"devices": [device], "device_type": device.type}
        )
        with torch.random.fork_rng(enabled=seed is not None, **gpus), self._ending_the_streamer():
            if seed is not None:
                torch.default_generator.manual_seed(seed)
                for each in gpus["devices"]:
                    state = torch.Generator(each).manual_seed(seed).get_state()
                    torch.get_device_module(each).set_rng_state(state, each)
            yield

    @contextlib.contextmanager
    def _ending_the_streamer(self) -> Iterator[None]:
        """After an error transformers does not, and its reader would wait for ever."""
        try:
            yield
        except BaseException:
            if self._settings.streamer is not None:
                self._settings.streamer.end()
            raise

    def request(
        self,
        ids: Tensor,
        mask: Tensor | None,
        processors: Sequence[Any],
        criteria: Sequence[Any],
        config: Any,
        streamer: Any,
    ) -> Request:
        """From the arguments of transformers' loop."""
        ours, theirs = self._settings, present(vars(config))
        own = [function for name in CALLBACKS for function in getattr(ours, name)]
        processors = [x for x in processors if x in own or stock_name(x) not in AFTER_THE_CALLS]
        common = {name: theirs[name] for name in (*OUTPUTS, "pad_token_id") if name in theirs}
        common |= {name: getattr(ours, name) for name in LOGPROBS}
        if ours.per_prompt:
            if self._requests and len(ids) != len(self._requests[0].ids):
                raise ValueError(
                    "this generate goes on with a part of the batch, so settings that differ by "
                    "prompt cannot be followed. Make one call for each."
                )
            if not ids.shape[1] and any(x.max_length or x.min_length for x in ours.per_prompt):
                raise ValueError(
                    "with inputs_embeds and settings that differ by prompt, max_length and "
                    "min_length cannot be followed. Pass max_new_tokens and min_new_tokens."
                )
            ends = ("MaxLengthCriteria", "EosTokenCriteria")
            criteria = [x for x in criteria if x in own or stock_name(x) not in ends]
            done: dict[str, Any] = {name: FIELDS[name].default for name in _OF_THE_ENCODER}
            # A generate may bring its own end token, or that of a model inside.
            stops = {ours.eos_token_id: theirs.get("eos_token_id", ())}
            rows = tuple(
                dataclasses.replace(
                    row, **done, **common, eos_token_id=stops.get(row.eos_token_id, row.stops)
                )
                for row in ours.per_prompt
            )
            settings = dataclasses.replace(ours, **common, per_prompt=rows)
        else:
            taken = {name: theirs[name] for name in (*_DRAW, "eos_token_id") if name in theirs}
            left = config.max_length - ids.shape[1]
            settings = Settings(left, seed=ours.seed, **taken, **common)
        settings = dataclasses.replace(
            settings,
            logits_processor=tuple(processors),
            stopping_criteria=tuple(criteria),
            streamer=streamer,
        )
        fits = mask is not None and mask.shape == ids.shape
        inputs = {"input_ids": ids, "attention_mask": mask if fits else torch.ones_like(ids)}
        request = Request(inputs, settings, ready=True)
        if self._requests:
            request.sampler.go_on_from(self._requests[-1].sampler)
        if self._seeds is not None:
            request.sampler.detach_from_torchs_generator(self._seeds)
        self._requests.append(request)
        return request

    def detailed(self, steps: Any) -> Iterator[Any]:
        """Takes the tokens of all the requests in turn, and yields what `fxlathe.stream` does."""
        choices = (choice for request in self._requests for choice in request.choices)
        each = self._settings.per_prompt or (self._settings,)
        if any(row.samples and row.seed is None for row in each):
            self._seeds = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
        with self._ending_the_streamer(), contextlib.closing(steps):
            for tokens in steps:
                self._check_the_loop()
                choice = next(choices, None) if self._settings.return_dict_in_generate else tokens
                if choice is None:
                    raise ValueError("this generate gives no scores step by step. Use generate.")
                yield choice

    def _check_the_loop(self) -> None:
        settings = self._settings
        if self._requests or self._beams > 1:
            return
        if settings.per_prompt or (self._is_seeded and settings.samples):
            raise ValueError(
                "this call runs a loop of the model's own, which takes neither a seed nor settings "
                "that differ by prompt. Use torch.manual_seed, and make one call for each prompt."
            )

    def result(self, output: Any) -> Any:
        """What `model.generate` has returned, with the log-probabilities."""
        self._check_the_loop()
        if not self._settings.with_logprobs:
            return output
        if len(self._requests) == 1 and isinstance(output, Mapping):
            return add_logprobs(output, self._requests[0].choices)
        if self._requests or not (choices := self._along_the_beams(output)):
            raise ValueError(
                "this generate decodes in several passes or rearranges its result, so its tokens "
                "have no log-probabilities. Use output_scores."
            )
        if not self._settings.output_logits:
            output = type(output)(**{name: x for name, x in output.items() if name != "logits"})
        return add_logprobs(output, choices)

    def _along_the_beams(self, output: Any) -> list[Choice]:
        settings = self._settings
        if not (isinstance(output, Mapping) and output.keys() >= {"beam_indices", "logits"}):
            return []
        beams, texts, steps = output["beam_indices"].long(), output["sequences"], output["logits"]
        if len(steps[0]) * settings.num_return_sequences != len(texts) * self._beams:
            return []
        columns = zip(beams.T, texts[:, texts.shape[1] - beams.shape[1] :].T, steps, strict=False)
        return [
            with_logprobs(Choice(tokens), logits[rows], rows < 0, settings.top_logprobs)
            for rows, tokens, logits in columns
        ]


class _Start:
    """Tells where the new tokens start, in each of the loops that a `generate` runs in turn.

    Lengths do not show where a loop ends: assisted decoding goes back and forth.
    """

    def __init__(self) -> None:
        self._prompt: Tensor | None = None

    def __call__(self, ids: Tensor) -> int:
        if self._prompt is None or not torch.equal(ids[:, : self._prompt.shape[1]], self._prompt):
            self._prompt = ids.clone()
        return self._prompt.shape[1]


def _for_transformers(settings: Settings, name: str) -> Any:
    """The checked value, since transformers refuses a whole number for a float. Empty is off."""
    value = getattr(settings, name)
    if type(value) in (tuple, list, dict) and not value:
        return None
    if name == "forced_bos_token_id" or (name.endswith("eos_token_id") and len(value) == 1):
        return value[0]  # Whisper compares tokens with it.
    return list(value) if isinstance(value, tuple) else value
