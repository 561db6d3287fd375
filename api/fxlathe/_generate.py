"""`fxlathe.generate` and `fxlathe.stream`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxlathe._sampling import Processor, Sampler, Settings
from fxlathe.backends.capture import checked_root
from fxlathe.backends.decoding import decoder as decoders
from fxlathe.backends.decoding.cache import Array, KVCache, Past

KV_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "int8": torch.int8}


def generate(
    model: nn.Module, input_ids: Any, max_new_tokens: int | None = None, **rest: Any
) -> Tensor:
    """The prompts and the tokens that follow them, as [batch, length] ids. See `stream`."""
    tokens = [token[:, None] for token in stream(model, input_ids, max_new_tokens, **rest)]
    return torch.cat([_prompt(input_ids, rest.get("attention_mask"))[0], *tokens], 1)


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
        input_ids: [batch, length] or [length] ids, or a tokenizer's output.
        max_new_tokens: By default the generation config's, or else 64.
        attention_mask: 0 for padding, which goes on the left.
        logits_processor: Functions of (ids, logits), as in transformers.
        seed: For sampling. Without it, torch's global generator is used.
        cache: Keeps keys and values for the next call.
        kv_dtype: "f16", "bf16", "f32" or "int8"; 16 bits by default.
        settings: These override the generation config: do_sample, temperature, top_k, top_p, min_p,
            repetition_penalty, no_repeat_ngram_size, suppress_tokens, min_new_tokens,
            eos_token_id and pad_token_id.
    """
    root = checked_root(model, "generate")
    ids, mask = _prompt(input_ids, attention_mask)
    chosen = Settings.of(generation_config(root), {**settings, "max_new_tokens": max_new_tokens})
    if cache is not None and not isinstance(cache, KVCache):
        raise TypeError(f"cache must be an fxlathe.KVCache(), not {type(cache).__name__}.")
    extra = logits_processor or ()
    with decoders.model_lock:
        mesh = decoders.compiled_options(model).mesh
    seed = decoders.seed_on(mesh, seed)
    sampler = Sampler(chosen, mask, extra if isinstance(extra, Sequence) else [extra], seed)
    return decode(decoder_of(model, kv_dtype), ids, mask, chosen, sampler, cache)


def generation_config(model: Any) -> dict[str, Any]:
    config = getattr(model, "generation_config", None)
    if config is None or model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError(
            f"{type(model).__name__} is not a Hugging Face causal language model. Load it with "
            "AutoModelForCausalLM, or for an encoder-decoder use model.generate."
        )
    return dict(vars(config))


def decoder_of(model: Any, kv_dtype: torch.dtype | str | None) -> decoders.Decoder:
    root: Any = checked_root(model, "generate")
    dtype: Any = KV_DTYPES.get(str(kv_dtype), kv_dtype)
    if dtype and dtype not in KV_DTYPES.values():
        raise ValueError(f"kv_dtype must be one of {', '.join(KV_DTYPES)}, not {kv_dtype!r}.")
    with decoders.model_lock:
        dtype = dtype or decoders.default_kv_dtype(root.dtype)
        return decoders.decoder_for(root, decoders.compiled_options(model), dtype)


def _prompt(given: Any, mask: Any) -> tuple[Tensor, Tensor]:
    if isinstance(given, Mapping):
        given, mask = given["input_ids"], given.get("attention_mask") if mask is None else mask
    if isinstance(given, str):
        raise TypeError("input_ids is text. Pass tokenizer(text, return_tensors='pt').")
    ids = torch.atleast_2d(torch.as_tensor(given))
    if ids.is_meta:
        raise ValueError("input_ids is on the meta device, so it holds no tokens.")
    if ids.dim() != 2 or ids.numel() == 0 or ids.is_floating_point() or ids.is_complex():
        raise ValueError(
            "input_ids must be integers of shape [batch, length], with at least one token, "
            f"not {ids.dtype} of shape {tuple(ids.shape)}."
        )
    mask = torch.ones_like(ids) if mask is None else torch.atleast_2d(torch.as_tensor(mask))
    if mask.shape != ids.shape:
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, and input_ids {tuple(ids.shape)}."
        )
    if not mask[:, -1].all():
        raise ValueError("a prompt ends in padding. Set tokenizer.padding_side = 'left'.")
    return ids.long().clone(), mask.to(ids.device).ne(0).long()


def _resume(decoder: decoders.Decoder, cache: KVCache, ids: Array, mask: Array) -> Past:
    """Takes the cache over, cut back to what it shares with this prompt."""
    earlier, cache._past = cache._past, None
    past, shared = Past(ids[:, :0], mask[:, :0], decoder.owner), 0
    if earlier is not None and (shared := earlier.shared_with(decoder.owner, ids, mask)):
        past = dataclasses.replace(earlier)
    shared = decoder.rewind(past, shared, ids.shape[1])
    past.ids, past.mask, cache._past = ids[:, :shared], mask[:, :shared], past
    return past


def _step(decoder: decoders.Decoder, past: Past, ids: Array, places: Array, mask: Array) -> Tensor:
    try:
        return decoder.step(past, ids, places, mask)
    except (IndexError, RuntimeError) as error:
        if decoder.context is None or ids.shape[1] <= decoder.context:
            raise
        raise decoders.TooLongError(decoder.context, ids.shape[1]) from error


def decode(
    decoder: decoders.Decoder,
    prompt: Tensor,
    prompt_mask: Tensor,
    settings: Settings,
    sampler: Sampler,
    cache: KVCache | None = None,
) -> Iterator[Tensor]:
    """The loop itself, on checked arguments.

    It keeps its books in NumPy: with cold caches, a few torch ops cost a small model a tenth.
    """
    ids, mask = prompt.cpu().numpy(), prompt_mask.cpu().numpy()
    cache = KVCache() if cache is None else cache
    past = _resume(decoder, cache, ids, mask)
    stops, batch, read = set(settings.stops), len(ids), past.ids.shape[1]
    pad = next(iter(settings.stops), 0) if settings.pad_token_id is None else settings.pad_token_id
    positions = (mask.cumsum(1) - 1).clip(min=0)[:, read:]
    chunk, ones, finished = (
        max(decoder.chunk // batch, 1),
        np.ones((batch, 1), np.int64),
        set[int](),
    )
    for _ in range(settings.max_new_tokens):
        if cache._past is not past:
            raise RuntimeError("another call has taken over this stream's cache. Use one each.")
        while positions.shape[1] > chunk:
            read += chunk
            _step(decoder, past, ids[:, :read], positions[:, :chunk], mask[:, :read])
            positions = positions[:, chunk:]
        logits = _step(decoder, past, ids, positions, mask)
        past.ids, past.mask = ids, mask
        chosen = [pad if row in finished else t for row, t in enumerate(sampler(ids, logits))]
        tokens = np.array(chosen, np.int64)
        ids, mask = np.concatenate([ids, tokens[:, None]], 1), np.concatenate([mask, ones], 1)
        positions = positions[:, -1:] + 1
        yield torch.from_numpy(tokens) if prompt.is_cpu else prompt.new_tensor(chosen)
        finished.update(row for row, token in enumerate(chosen) if token in stops)
        if len(finished) == batch:
            return
