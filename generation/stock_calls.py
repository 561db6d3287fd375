"""Serves a call of a compressed model's own `generate` on a plan, if that keeps all of its meaning.

For text, transformers checks and prepares the arguments, and only its loop is replaced. Beams,
pictures and encoder-decoders go to `hosting`. Any other call runs as transformers has it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.generation import hosting
from fxlathe.generation.adoption import can_fill, fill
from fxlathe.generation.engine import Engine
from fxlathe.generation.errors import CacheOverflowError, UntraceableError
from fxlathe.generation.loop import decode
from fxlathe.generation.own_class import own_class
from fxlathe.generation.planning import engine_of
from fxlathe.generation.probe import check_hooks
from fxlathe.generation.processors import stock_name
from fxlathe.generation.sequence import KVCache
from fxlathe.generation.settings import all_given
from fxlathe.generation.stock_request import StockRequest
from fxlathe.kernels import torch_private
from fxlathe.kernels.torch_private import COMPILED_CALL

_WANTS_THE_MODEL = ("disable_compile", "output_attentions", "output_hidden_states", "is_assistant")
# A hosted call returns no cache, and gains nothing where a step reads several tokens.
_NOT_HOSTED = {*_WANTS_THE_MODEL, "return_dict_in_generate", "custom_generate", "synced_gpus"}
_NOT_HOSTED |= {"cache", "past_key_values", "cache_params", "assistant_model", "use_mtp"}
_NOT_HOSTED |= {"prompt_lookup_num_tokens", "assistant_early_exit"}
_EXACT_CACHES = (None, "dynamic", "hybrid", "static")
_TEXT = ("inputs", "input_ids", "attention_mask", "position_ids", "negative_prompt_ids")


def _is_set(value: Any) -> bool:
    return value is not None and value is not False


def _is_left_alone(model: nn.Module) -> bool:
    """Whether nobody has asked for the model to run in some way of their own."""
    if torch_private.has_active_mode() or torch_private.autocasts():
        return False
    # A plan would not call a replaced method. Compression itself replaces `save_pretrained`.
    names = vars(model).keys() - {"save_pretrained"}
    if any(callable(getattr(type(model), name, None)) for name in names):
        return False
    modules = map(vars, model.modules())
    return not any(own["training"] or own.get(COMPILED_CALL) or "forward" in own for own in modules)


def generate(model: Any, own: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling() or len(args) > 1 or not _is_hosted(model, kwargs):
        return own(model, *args, **kwargs)
    return hosting.run(model, kwargs, StockRequest, None, None, note=lambda _: None, args=args)


def _is_hosted(model: Any, kwargs: Mapping[str, Any]) -> bool:
    given = all_given(vars(model.generation_config), kwargs)
    others = (x for name, x in kwargs.items() if name not in _TEXT and "token_id" not in name)
    is_text = not model.config.is_encoder_decoder and not any(map(torch.is_tensor, others))
    if (is_text and given.get("num_beams", 1) == 1) or given.get("use_cache") is False:
        return False
    if any(_is_set(given.get(name)) for name in _NOT_HOSTED) or model.device.type != "cpu":
        return False
    try:
        check_hooks(model)
    except UntraceableError:
        return False
    return given.get("cache_implementation") in _EXACT_CACHES and _is_left_alone(model)


def sample(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Any:
    """What transformers' loop returns, or None if that has to run. Nothing has then changed."""
    from transformers import GenerationMixin

    ids, config = input_ids, generation_config
    cache: Any = inputs.get("cache")
    if torch.compiler.is_dynamo_compiling() or synced_gpus or model.config.is_encoder_decoder:
        return None
    if any(getattr(config, name) for name in _WANTS_THE_MODEL) or not _is_left_alone(model):
        return None
    is_kept = cache is not None and (
        config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
    )
    mask, past = _mask_of_text(ids, config, inputs), cache.get_seq_length() if is_kept else 0
    if (
        ids.device != model.device
        or mask is None
        or past >= ids.shape[1]
        or config.cache_implementation not in _EXACT_CACHES
    ):
        return None
    functions = (*logits_processor, *stopping_criteria)
    if getattr(cache, "_is_user_defined", False) and not all(map(stock_name, functions)):
        return None  # A function of the caller's may read the cache, which a plan fills at the end.
    if own_class(model)._sample is not GenerationMixin._sample:
        return None
    if isinstance(engine := engine_of(model), str):
        return None
    request = StockRequest(ids, mask, logits_processor, stopping_criteria, config, streamer)
    plan, longest = engine.runner.plan, ids.shape[1] + request.left - 1
    if plan.one_token or plan.is_whole(longest) or longest > (plan.reach or longest):
        return None
    if is_kept and not can_fill(cache, plan.form):
        return None
    held = KVCache()

    def with_the_past(kv_dtype: torch.dtype | None) -> Engine | str:
        found = engine if kv_dtype is None else engine_of(model, kv_dtype)
        if past and not isinstance(found, str):
            text = request.ids[:, :past], request.mask[:, :past]
            held._sequence = found.runner.adopt(cache, *text)
        return found

    def after_an_overflow() -> Any:
        with_the_past(torch.float32)  # It need not be what the ids would give.
        return model

    try:
        with_the_past(None)
    except (CacheOverflowError, UntraceableError):
        return None
    if not past:
        request.copies = 1 if config.token_healing else config.num_return_sequences
    for _ in decode(engine, after_an_overflow, request, held if is_kept else None, streams=False):
        pass
    if is_kept:
        assert held._sequence is not None
        fill(cache, held._sequence.state, past, request.ids.shape[1] - 1, model.dtype)
    if streamer is not None:
        streamer.end()
    output = request.output()
    if isinstance(output, Tensor):
        return output.clone()  # NumPy's memory cannot be resized.
    return type(output)(**{**output, "sequences": output.sequences.clone(), "cache": cache})


def _mask_of_text(ids: Tensor, config: Any, inputs: Mapping[str, Any]) -> Tensor | None:
    """None unless the model's inputs are just those that a plan makes from the ids and the mask."""
    rest = {n: x for n, x in inputs.items() if x is not None and not (type(x) is dict and not x)}
    mask, positions = rest.pop("attention_mask", None), rest.pop("position_ids", None)
    if not (isinstance(keep := rest.pop("logits_to_keep", 1), int) and keep >= 0):
        return None
    if rest.keys() - {"cache", "use_cache", "tokenizer"}:
        return None
    if ids.dim() != 2 or not ids.numel() or ids.is_floating_point():
        return None
    if mask is None:
        # transformers drops a mask of ones. A longer one says that the ids follow the cache's.
        if getattr(config, "_mask_length", None) != ids.shape[1]:
            return None
        mask = torch.ones_like(ids)
    if mask.shape != ids.shape or not (mask[:, -1].all() and mask.eq(mask.bool()).all()):
        return None
    held: Tensor = mask.long()
    if positions is not None:
        fits = positions.shape[-2:] in (ids.shape, (1, ids.shape[1]))
        if not (fits and positions.eq((held.cumsum(1) - 1) * held).all()):
            return None
    return held
