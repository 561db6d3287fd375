"""Stands in for the loop inside transformers' `generate`, which takes over 1 ms for each token."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin

from fxlathe.compression.language_models import context_of
from fxlathe.generation.errors import UntraceableError, too_long_past
from fxlathe.generation.host import Host
from fxlathe.generation.learnt_call import Text
from fxlathe.generation.own_class import own_class
from fxlathe.generation.request import Request
from fxlathe.generation.takeover import Takeover, subclass, takeover_of, with_ones

NO_STREAM = "beams settle only at the end, so they cannot stream. Use generate, or num_beams=1."


@dataclasses.dataclass
class Driver:
    host: Host
    request_for: Callable[..., Request]
    """Takes the ids, mask, processors, criteria, config and streamer that `generate` has made."""
    emit: Callable[[Tensor], None] | None
    """Takes each step's tokens, for a stream."""
    looping: bool = False

    def __enter__(self) -> None:
        for module in self.host.generating:
            module.__class__ = own_class(module)
            module.__class__, vars(module)["fxlathe_driver"] = subclass(_Loops, module), self

    def __exit__(self, *_: Any) -> None:
        for module in self.host.generating:
            del vars(module)["fxlathe_driver"]


class _Tap:
    """A streamer for a loop that is not ours."""

    def __init__(self, emit: Callable[[Tensor], None], streamer: Any) -> None:
        self._emit, self._streamer = emit, streamer

    def put(self, tokens: Tensor) -> None:
        for column in tokens.reshape(len(tokens), -1).unbind(1):
            self._emit(column)
        if self._streamer is not None:
            self._streamer.put(tokens)

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()


class _Loops:
    """Comes before a model's own class, in which `generate` looks its loops up."""

    def _sample(self: Any, input_ids: Tensor, /, **arguments: Any) -> Any:
        driver, theirs = self.fxlathe_driver, super()._sample  # type: ignore[misc]
        if driver.looping:  # A part of one step, such as the codebooks of a frame of sound.
            return theirs(input_ids, **arguments)
        config = arguments["generation_config"]
        is_usual = theirs.__func__ is GenerationMixin._sample and input_ids.dim() == 2
        driver.looping = True
        try:
            if config.output_attentions or config.output_hidden_states or not is_usual:
                return theirs(input_ids, **_tapped(driver, arguments))
            return _decode(driver, self, input_ids, **arguments)
        finally:
            driver.looping = False

    def _prefill(self: Any, *args: Any, **kwargs: Any) -> Any:
        host = self.fxlathe_driver.host
        before, host.prefills = host.prefills, True
        try:
            return super()._prefill(*args, **kwargs)  # type: ignore[misc]
        finally:
            host.prefills = before

    def _assisted_decoding(self: Any, input_ids: Tensor, /, inputs_tensor: Any, **rest: Any) -> Any:
        driver, theirs = self.fxlathe_driver, super()._assisted_decoding  # type: ignore[misc]
        before, driver.looping = driver.looping, True  # The assistant may be this model.
        try:
            return theirs(input_ids, inputs_tensor=inputs_tensor, **_tapped(driver, rest))
        finally:
            driver.looping = before

    def _beam_search(self: Any, input_ids: Tensor, /, **arguments: Any) -> Any:
        driver = self.fxlathe_driver
        if driver.emit is not None:
            raise ValueError(NO_STREAM)
        driver.host.beams = arguments["generation_config"].num_beams
        output = super()._beam_search(input_ids, **arguments)  # type: ignore[misc]
        driver.host.beams = 1
        if isinstance(output, Tensor):
            return output
        return type(output)(**{name: x for name, x in output.items() if name != "cache"})


def _tapped(driver: Driver, arguments: dict[str, Any]) -> dict[str, Any]:
    if driver.emit is None:
        return arguments
    return arguments | {"streamer": _Tap(driver.emit, arguments.get("streamer"))}


def _decode(
    driver: Driver,
    model: Any,
    ids: Tensor,
    /,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **kwargs: Any,
) -> Any:
    """Tokens that the request has already are fed again, to give the model's own state."""
    crosses, length, tried = model.config.is_encoder_decoder, ids.shape[1], None
    mask = kwargs.get("decoder_attention_mask" if crosses else "attention_mask")
    made = logits_processor, stopping_criteria, generation_config, streamer
    request, emit = driver.request_for(ids, mask, *made), driver.emit or (lambda _: None)
    try:
        outputs = model._prefill(ids, generation_config, kwargs)
        while True:
            kwargs = model._update_model_kwargs_for_generation(
                outputs, kwargs, is_encoder_decoder=crosses
            )
            if length == request.ids.shape[1]:
                logits = outputs.logits[:, -1].to(ids.device, torch.float32, copy=True)
                emit(request.advance(logits))
            length, takeover = length + 1, takeover_of(cache := kwargs.get("cache"))
            if takeover not in (None, tried) and length == request.ids.shape[1]:
                tried = takeover
                if takeover and request.left > 1 and _stays_alike(model, takeover, request, kwargs):
                    with driver.host.falling_back(cache):
                        while request.left:
                            mask = with_ones(takeover.sequence.mask, 1)
                            emit(request.advance(takeover.read(request.ids[:, -1:], mask)))
            if not request.left:
                break
            outputs = model(**_inputs(model, ids.new_tensor(request.ids[:, :length]), kwargs))
    except (IndexError, RuntimeError) as error:
        too_long_past(context_of(model), request.ids.shape[1], error)
    if streamer is not None:
        streamer.end()
    return request.output(crosses)


def _inputs(model: Any, ids: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    count = 1 if kwargs["use_cache"] else None
    inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=count, **kwargs)
    return {**inputs, "return_dict": True}


class _Closed(Cache):
    is_compileable = False

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise UntraceableError("its generate looks at the cache")


def _stays_alike(model: Any, takeover: Takeover, request: Request, kwargs: dict[str, Any]) -> bool:
    """Whether the calls need no more checks, nor even to be prepared.

    That takes transformers' own update of the arguments, and a last step, on other tokens, that is
    prepared as the plan's call without a look at the cache.
    """
    update, (rows, length) = model._update_model_kwargs_for_generation, request.ids.shape
    usual = GenerationMixin._update_model_kwargs_for_generation
    if getattr(update, "__func__", None) is not usual:
        return False
    closed, crosses, steps = _Closed(), model.config.is_encoder_decoder, request.left - 1
    with contextlib.suppress(UntraceableError):
        last = update({"cache": closed}, dict(kwargs), crosses, steps)
        inputs = _inputs(model, request.prompt.new_ones(rows, length + steps), last)
        if inputs.pop("cache", None) is closed:
            text = Text.of(inputs, len((held := takeover.sequence).ids))
            given = takeover.given_for(text, with_ones(held.mask, request.left))
            return given is held.state.given and bool((text.ids == 1).all())
    return False
