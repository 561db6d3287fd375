"""Models without weights, and how to give them some."""

import importlib
import importlib.util
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.compression.discover import owned_parameters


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
        for name, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    skeleton.initialize_weights()


def assign(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Replaces the named parameters, and those that are tied to them, without copying."""
    places = list(owned_parameters(model))
    new = {
        id(old): nn.Parameter(tensors[name], old.requires_grad)
        for name, _, _, old in places
        if name in tensors
    }
    for _, module, local, old in places:
        if id(old) in new:
            module._parameters[local] = new[id(old)]
