"""Every place in a model that holds a tensor."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from fxlathe.compression.modules import packed_weights
from fxlathe.kernels.torch_private import buffers_of, non_persistent_of, parameters_of


class Place(NamedTuple):
    module: nn.Module
    local: str
    """The name within the module."""
    role: str
    """One of the manifest's ROLES."""
    tensor: Tensor | None
    """For a packed weight, its data."""


def places_of(model: nn.Module) -> dict[str, Place]:
    """By full name. A tied tensor, or a module that is used twice, appears under each name."""
    packed, places = packed_weights(model), {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        dot = f"{prefix}." if prefix else ""
        for local, parameter in parameters_of(module).items():
            places[dot + local] = Place(module, local, "parameter", parameter)
        for local, buffer in buffers_of(module).items():
            weight = local.removesuffix("_packed")
            if weight != local and dot + weight in packed:
                places[dot + weight] = Place(module, weight, "packed", buffer)
            else:
                role = "derived" if local in non_persistent_of(module) else "buffer"
                places[dot + local] = Place(module, local, role, buffer)
        for local, value in vars(module).items():
            if type(value) is Tensor:
                places[dot + local] = Place(module, local, "derived", value)
    return places


def with_extra_state(model: nn.Module) -> dict[str, Any]:
    """The modules that add state of their own to a state dict."""
    stock = nn.Module.get_extra_state
    return {n: m for n, m in model.named_modules() if type(m).get_extra_state is not stock}
