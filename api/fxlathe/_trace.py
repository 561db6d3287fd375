"""`fxlathe.trace`: a model as a graph for the passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from fxlathe.kernels.torch_private import tree_leaves
from fxlathe.passes.normalise import normalised


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def trace(
    model: Callable[..., Any], /, *args: Any, dynamic_shapes: Any = None, **kwargs: Any
) -> fx.GraphModule:
    """Traces a module or a function on example inputs, to a normalised graph of aten ops.

    The graph is called like the model, and shares its parameters under the same names. Shapes are
    fixed except where `dynamic_shapes`, as `torch.export.export` takes it, says otherwise.
    """
    if not callable(model):
        raise TypeError(f"trace takes a module or a function, not {type(model).__name__}.")
    module = model if isinstance(model, nn.Module) else _Function(model)
    program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    return normalised(program, tree_leaves((args, kwargs)))
