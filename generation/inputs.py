"""What a call of `generate` or `stream` gives the model, checked."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.generation.settings import Settings

# What a tokenizer may add about the text. It is an input only for a model that names it.
_ABOUT_THE_TEXT = {"token_type_ids", "special_tokens_mask", "offset_mapping", "length"}


def generation_config(model: Any) -> dict[str, Any]:
    config = getattr(model, "generation_config", None)
    if config is None or not hasattr(model, "generate"):
        raise ValueError(
            f"{type(model).__name__} is not a Hugging Face model that generates. Load it with "
            "AutoModelForCausalLM, or another class that has generate."
        )
    return dict(vars(config))


def split_inputs(
    model: nn.Module, given: Any, keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """All that is for the model, such as a processor's pixels, and the keywords that are not."""
    # A wrapper's own forward names little, so it is the model inside that counts.
    inner = getattr(model, "get_base_model", lambda: model)()
    takes = inspect.signature(type(inner).forward).parameters.keys()
    main = inner.main_input_name if isinstance(inner.main_input_name, str) else "input_ids"
    if not (isinstance(given, Tensor) and given.is_floating_point()):
        main = "input_ids"
    inputs = dict(given) if isinstance(given, Mapping) else {main: given}
    settings: dict[str, Any] = {}
    for name, value in keywords.items():
        is_setting = hasattr(Settings, name) or hasattr(model.generation_config, name)
        is_input = name in takes or name in _ABOUT_THE_TEXT or isinstance(value, Tensor)
        if value is not None:
            (inputs if is_input and not is_setting else settings)[name] = value
    kinds = inputs.get("mm_token_type_ids")
    unread = _ABOUT_THE_TEXT - takes
    if isinstance(kinds, Tensor) and not kinds.any():  # It says that all is text.
        unread.add("mm_token_type_ids")
    return {n: x for n, x in inputs.items() if x is not None and n not in unread}, settings


def _matrix(name: str, given: Any) -> Tensor:
    if isinstance(given, str):
        raise TypeError(f"{name} is text. Pass tokenizer(text, return_tensors='pt').")
    try:
        matrix: Tensor = torch.atleast_2d(torch.as_tensor(given))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name} must be a tensor, or rows of numbers of one length ({error}). "
            "Pass tokenizer(texts, padding=True, return_tensors='pt')."
        ) from error
    if matrix.is_meta:
        raise ValueError(f"{name} is on the meta device, so it holds no tokens.")
    return matrix


def as_tensors(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """For a model's own `generate`, which takes neither lists nor a single row."""
    if not inputs:
        raise ValueError("the inputs are empty. Pass a prompt, or a processor's output.")
    text = ("input_ids", "attention_mask")
    return {name: _matrix(name, x) if name in text else x for name, x in inputs.items()}


def prompt_of(inputs: Mapping[str, Any], settings: Settings) -> tuple[Tensor, Tensor]:
    ids = _matrix("input_ids", inputs["input_ids"])
    if ids.dim() != 2 or ids.numel() == 0 or ids.is_floating_point() or ids.is_complex():
        raise ValueError(
            "input_ids must be integers of shape [batch, length], with at least one token, "
            f"not {ids.dtype} of shape {tuple(ids.shape)}."
        )
    ids = ids.long().clone()
    if "attention_mask" not in inputs:
        # As in transformers, a pad token is padding unless it also ends a text.
        padded = settings.pad_token_id is not None and settings.pad not in settings.stops
        return ids, ids.ne(settings.pad).long() if padded else torch.ones_like(ids)
    mask = _matrix("attention_mask", inputs["attention_mask"])
    if mask.shape != ids.shape:
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, and input_ids {tuple(ids.shape)}."
        )
    if not mask[:, -1].all():
        raise ValueError("a prompt ends in padding. Set tokenizer.padding_side = 'left'.")
    return ids, mask.to(ids.device).ne(0).long()
