"""`fxlathe.generate` and `fxlathe.stream`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxlathe.backends.dynamo.capture import checked_root
from fxlathe.backends.dynamo.entry import compiled_options
from fxlathe.generation import hosting
from fxlathe.generation.inputs import generation_config, split_inputs
from fxlathe.generation.loop import decode
from fxlathe.generation.outputs import add_logprobs
from fxlathe.generation.planning import checked_kv_dtype, engine_of
from fxlathe.generation.request import Request
from fxlathe.generation.sequence import KVCache
from fxlathe.generation.settings import DRAFTS, Settings
from fxlathe.generation.speculation.assistant import check_sizes, draft_model, warn_unused


def generate(
    model: nn.Module, input_ids: Any = None, max_new_tokens: int | None = None, **rest: Any
) -> Any:
    """What `model.generate` returns: for text, prompts and new tokens as ids. See `stream`.

    With `return_dict_in_generate` or log-probabilities, they are the `sequences` of an output
    such as transformers returns.
    """
    call = _checked(model, input_ids, max_new_tokens=max_new_tokens, **rest)
    if call.is_own:
        return hosting.generate(*call)
    request, start = _prepare(call)
    with request.streaming():
        for _ in start(streams=False):
            pass
    return add_logprobs(request.output(), request.choices)


def stream(
    model: nn.Module,
    input_ids: Any = None,
    max_new_tokens: int | None = None,
    *,
    attention_mask: Tensor | None = None,
    seed: int | list[int | None] | None = None,
    cache: KVCache | None = None,
    kv_dtype: torch.dtype | str | None = None,
    **settings: Any,
) -> Iterator[Any]:
    """Yields each next token of a Hugging Face model, as a tensor with one id per prompt.

    With `return_dict_in_generate` or log-probabilities, that is the `tokens` of a named tuple.

    Args:
        model: Dense, compressed, or compiled by fxlathe, whose options then apply.
        input_ids: [batch, length] or [length] ids, or a tokenizer's or a processor's output.
        max_new_tokens: By default the generation config's, or else 64.
        attention_mask: 0 for padding, which goes on the left.
        seed: For sampling. Without it, torch's global generator is used.
        cache: Keeps keys and values for the next call.
        kv_dtype: "f16", "bf16", "f32" or "int8"; 16 bits by default.
        settings: The arguments of `model.generate`, and OpenAI's presence_penalty,
            frequency_penalty, logprobs and top_logprobs. A number may be a list with one for each
            prompt, and `per_prompt` a list of dicts of settings. Any further input of the model
            goes here too. `assistant_model` is a smaller model that drafts tokens, and
            `speculate=False` turns all drafts off. Neither changes the text.
    """
    settings |= {"attention_mask": attention_mask, "seed": seed}
    call = _checked(model, input_ids, cache, kv_dtype, max_new_tokens=max_new_tokens, **settings)
    if call.is_own:
        return hosting.stream(*call)
    request, start = _prepare(call)
    is_plain = request.settings.streamer is None and not request.settings.return_dict_in_generate
    return start() if is_plain else _streamed(request, start())


def _streamed(request: Request, steps: Any) -> Iterator[Any]:
    with request.streaming(), contextlib.closing(steps):
        for at, tokens in enumerate(steps):
            yield request.choices[at] if request.choices else tokens


class _Call(NamedTuple):
    model: nn.Module
    inputs: dict[str, Any]
    chosen: dict[str, Any]
    cache: KVCache | None
    kv_dtype: torch.dtype | None

    @property
    def is_own(self) -> bool:
        return hosting.is_own(self.model, self.inputs, self.chosen, self.kv_dtype)


def _checked(
    model: nn.Module, given: Any, cache: Any = None, kv_dtype: Any = None, **keywords: Any
) -> _Call:
    root = checked_root(model, "generate")
    generation_config(root)
    if cache is not None and not isinstance(cache, KVCache):
        raise TypeError(f"cache must be an fxlathe.KVCache(), not {type(cache).__name__}.")
    if keywords.get("speculate") is False:  # A model's own generate would follow them.
        keywords |= dict.fromkeys(DRAFTS)
    return _Call(model, *split_inputs(root, given, keywords), cache, checked_kv_dtype(kv_dtype))


def _device_for(root: Any) -> torch.device | None:
    """None for a model whose weights are fetched as they are needed."""
    return None if root.device.type == "meta" else root.device


def _prepare(call: _Call) -> tuple[Request, Callable[..., Iterator[Tensor]]]:
    """The request, and the function that starts it."""
    model, inputs, chosen, cache, kv_dtype = call
    root = checked_root(model, "generate")
    settings = Settings.of(generation_config(root), chosen)
    if (smaller := settings.assistant_model) is not None:
        check_sizes(root, smaller)
    request = Request(inputs, settings, compiled_options(model).mesh, device=_device_for(root))
    is_text = not request.extras and request.mask[:, -1].all()
    engine = engine_of(model, kv_dtype) if is_text else "only the model can read this prompt"
    if smaller is not None and isinstance(engine, str):
        warn_unused(engine)
    elif smaller is not None:
        request.draft_model = draft_model(engine_of(smaller, kv_dtype), cache)
    return request, functools.partial(
        decode, engine, lambda: model, request, cache, kv_dtype=kv_dtype
    )
