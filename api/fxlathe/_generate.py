"""`fxlathe.generate` and `fxlathe.stream`."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.backends.dynamo.capture import checked_root
from fxlathe.generation import decoder as decoders
from fxlathe.generation import plain_loop
from fxlathe.generation.cache import Array, KVCache, Past
from fxlathe.generation.decoder import PlannedDecoder
from fxlathe.generation.request import Request, split_inputs
from fxlathe.generation.sampling import Processor, Settings

KV_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "int8": torch.int8}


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
    mesh, kv_dtype = decoders.compiled_options(model).mesh, _kv_dtype(kv_dtype)
    request = Request(inputs, settings, logits_processor, seed, mesh)
    if request.extras:
        decoder: PlannedDecoder | str = f"a plan takes no {' or '.join(request.extras)}"
    elif not request.mask[:, -1].all():
        decoder = "a prompt ends in the pad token, and has no attention_mask"
    else:
        decoder = decoder_of(model, kv_dtype)
    return request, functools.partial(decode, decoder, lambda: model, request, cache)


def generation_config(model: Any) -> dict[str, Any]:
    config = getattr(model, "generation_config", None)
    if config is None or model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError(
            f"{type(model).__name__} is not a Hugging Face causal language model. Load it with "
            "AutoModelForCausalLM, or for an encoder-decoder use model.generate."
        )
    return dict(vars(config))


def _kv_dtype(given: Any) -> torch.dtype | None:
    dtype: torch.dtype | None = KV_DTYPES.get(str(given), given)
    if dtype is not None and dtype not in KV_DTYPES.values():
        raise ValueError(f"kv_dtype must be one of {', '.join(KV_DTYPES)}, not {given!r}.")
    return dtype


def decoder_of(model: Any, kv_dtype: torch.dtype | str | None) -> PlannedDecoder | str:
    """The model's plan, or else why it has none."""
    root: Any = checked_root(model, "generate")
    dtype = _kv_dtype(kv_dtype) or decoders.default_kv_dtype(root.dtype)
    try:
        with decoders.model_lock:
            return decoders.decoder_for(root, decoders.compiled_options(model), dtype)
    except decoders.UntraceableError as error:
        return str(error)


def decode(
    decoder: PlannedDecoder | str,
    model: Callable[[], nn.Module],
    request: Request,
    cache: KVCache | None = None,
    streams: bool = True,
) -> Iterator[Tensor]:
    """Runs a request on the plan for as long as that is right, and from there in the plain loop.

    `model` is called only if the plan does not last. The plain loop yields only if it `streams`.
    """
    cache = KVCache() if cache is None else cache
    while request.left and not isinstance(decoder, str):
        try:
            decoder = yield from _on_plan(decoder, request, cache)
        except decoders.CacheOverflowError:
            decoder = decoder_of(model(), torch.float32)
    if not request.left:
        return
    root = checked_root(model(), "generate")
    if root is not model() and decoders.compiled_options(model()).hadamard == "prerotated":
        raise ValueError(
            f"this needs the model's own generate, because {decoder}. That skips torch.compile's "
            "wrapper, and so the transform of hadamard='prerotated'. Use fxlathe.compile(model)."
        )
    warnings.warn(
        f"fxlathe generates with a slower, plain loop, the model's own, because {decoder}.",
        stacklevel=2 if streams else 3,
    )
    cache._past = None
    if streams:
        yield from plain_loop.stream(root, request)
    else:
        plain_loop.run(root, request)


def _resume(decoder: PlannedDecoder, cache: KVCache, ids: Array, mask: Array) -> Past:
    """Takes the cache over, cut back to what it shares with this prompt."""
    earlier, cache._past = cache._past, None
    past, shared = Past(ids[:, :0], mask[:, :0], decoder.owner), 0
    if earlier and not decoder.whole and (shared := earlier.shared_with(decoder.owner, ids, mask)):
        past = dataclasses.replace(earlier)
    decoder.rewind(past, shared, ids.shape[1])
    past.ids, past.mask, cache._past = ids[:, :shared], mask[:, :shared], past
    return past


def _step(decoder: PlannedDecoder, past: Past, ids: Array, places: Array, mask: Array) -> Tensor:
    try:
        return decoder.step(past, ids, places, mask)
    except (IndexError, RuntimeError) as error:
        if decoder.context is None or ids.shape[1] <= decoder.context:
            raise
        raise decoders.TooLongError(decoder.context, ids.shape[1]) from error


def _on_plan(
    decoder: PlannedDecoder, request: Request, cache: KVCache
) -> Generator[Tensor, None, str]:
    """Returns why it stopped, if the request is not finished."""
    if decoder.whole and not request.settings.use_cache:
        return "use_cache is off, which changes this model's tokens"
    past = _resume(decoder, cache, request.ids, request.mask)
    read = past.ids.shape[1]
    positions = (request.mask.cumsum(1) - 1).clip(min=0)[:, read:]
    chunk = request.prompt.shape[1] if decoder.whole else max(decoder.chunk // len(past.ids), 1)
    while request.left:
        ids, mask = request.ids, request.mask
        if cache._past is not past:
            raise RuntimeError("another call has taken over this stream's cache. Use one each.")
        if decoder.reach is not None and ids.shape[1] > decoder.reach:
            return f"model.generate treats a text of over {decoder.reach} tokens differently"
        while positions.shape[1] > chunk:
            read += chunk
            _step(decoder, past, ids[:, :read], positions[:, :chunk], mask[:, :read])
            positions, chunk = positions[:, chunk:], 1 if decoder.whole else chunk
        logits = _step(decoder, past, ids, positions, mask)
        past.ids, past.mask, positions = ids, mask, positions[:, -1:] + 1
        yield request.advance(logits)
    return ""
