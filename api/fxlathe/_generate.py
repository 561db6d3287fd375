"""`fxlathe.generate` and `fxlathe.stream`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.backends.dynamo.capture import checked_root
from fxlathe.backends.dynamo.entry import compiled_options
from fxlathe.generation.engine import Engine
from fxlathe.generation.loop import decode
from fxlathe.generation.planning import checked_kv_dtype, engine_of
from fxlathe.generation.request import Request, generation_config, split_inputs
from fxlathe.generation.sampling import Processor, Settings
from fxlathe.generation.sequence import KVCache


def generate(
    model: nn.Module, input_ids: Any, max_new_tokens: int | None = None, **rest: Any
) -> Tensor:
    """The prompts and the tokens that follow them, as [batch, length] ids. See `stream`."""
    request, start = _prepare(model, input_ids, max_new_tokens, **rest)
    for _ in start(streams=False):
        pass
    return torch.from_numpy(request.ids).to(request.prompt.device)


def stream(
    model: nn.Module,
    input_ids: Any,
    max_new_tokens: int | None = None,
    *,
    attention_mask: Tensor | None = None,
    logits_processor: Processor | Sequence[Processor] | None = None,
    seed: int | None = None,
    cache: KVCache | None = None,
    kv_dtype: torch.dtype | str | None = None,
    **settings: Any,
) -> Iterator[Tensor]:
    """Yields each next token of a Hugging Face causal model, as a tensor with one id per prompt.

    Args:
        model: Dense, compressed, or compiled by fxlathe, whose options then apply.
        input_ids: [batch, length] or [length] ids, or a tokenizer's or a processor's output.
        max_new_tokens: By default the generation config's, or else 64.
        attention_mask: 0 for padding, which goes on the left.
        logits_processor: Functions of (ids, logits), as in transformers.
        seed: For sampling. Without it, torch's global generator is used.
        cache: Keeps keys and values for the next call.
        kv_dtype: "f16", "bf16", "f32" or "int8"; 16 bits by default.
        settings: These override the generation config: do_sample, temperature, top_k, top_p, min_p,
            repetition_penalty, no_repeat_ngram_size, suppress_tokens, min_new_tokens,
            eos_token_id and pad_token_id. Any further input of the model goes here too.
    """
    settings |= {"attention_mask": attention_mask, "logits_processor": logits_processor}
    settings |= {"seed": seed, "cache": cache, "kv_dtype": kv_dtype}
    return _prepare(model, input_ids, max_new_tokens, **settings)[1]()


def _prepare(
    model: nn.Module,
    given: Any,
    max_new_tokens: int | None,
    logits_processor: Any = None,
    seed: Any = None,
    cache: Any = None,
    kv_dtype: Any = None,
    **keywords: Any,
) -> tuple[Request, Callable[..., Iterator[Tensor]]]:
    """Checks a call. Returns it, and the function that starts it."""
    root = checked_root(model, "generate")
    config = generation_config(root)
    inputs, chosen = split_inputs(root, given, keywords)
    settings = Settings.of(config, {**chosen, "max_new_tokens": max_new_tokens})
    if cache is not None and not isinstance(cache, KVCache):
        raise TypeError(f"cache must be an fxlathe.KVCache(), not {type(cache).__name__}.")
    mesh, kv_dtype = compiled_options(model).mesh, checked_kv_dtype(kv_dtype)
    request = Request(inputs, settings, logits_processor, seed, mesh)
    if request.extras:
        engine: Engine | str = f"a plan takes no {' or '.join(request.extras)}"
    elif not request.mask[:, -1].all():
        engine = "a prompt ends in the pad token, and has no attention_mask"
    else:
        engine = engine_of(model, kv_dtype)
    return request, functools.partial(decode, engine, lambda: model, request, cache)
