"""What a language model of transformers takes, however its architecture spells it."""

import inspect
from typing import Any

import torch

from fxlathe.compression.inputs import Batch

_STATE_NAMES = {"use_cache", "cache", "past_key_values", "cache_params", "state"}
_CONTEXT_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def is_causal(model: Any) -> bool:
    """Whether a model, or a class of them, continues text."""
    config = getattr(model, "config", None)
    return (
        hasattr(model, "generate")
        and getattr(model, "main_input_name", None) == "input_ids"
        and not getattr(config, "is_encoder_decoder", False)
        and bool(_STATE_NAMES & inspect.signature(model.forward).parameters.keys())
    )


def context_of(model: Any) -> int | None:
    """The number of positions that it was made for."""
    config = model.config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def first_token() -> Batch:
    """An input that any causal language model takes."""
    return Batch((torch.zeros(1, 1, dtype=torch.int64),), {})
