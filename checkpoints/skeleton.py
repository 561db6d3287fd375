"""transformers, which is optional, and its models without weights."""

import importlib
import importlib.util
from typing import Any

import torch


def import_transformers() -> Any:
    """The `transformers` module, or an error that says what to install."""
    if importlib.util.find_spec("transformers") is None:
        raise ImportError(
            "this needs transformers: pip install transformers, or fxlathe with its hf extra."
        )
    return importlib.import_module("transformers")


def hf_skeleton(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """A transformers model on the meta device, with its weights tied."""
    with torch.device("meta"):
        return model_class._from_config(config, dtype=dtype)


def compute_buffers(skeleton: Any) -> None:
    """Gives a transformers skeleton the buffers that follow from its config, as loading does."""
    for module in skeleton.modules():
        vars(module).pop("_is_hf_initialized", None)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    skeleton.initialize_weights()
