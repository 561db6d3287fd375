"""`fxlathe.trace`: a model as a graph for the passes."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from fxlathe.kernels.torch_private import tree_leaves
from fxlathe.passes.normalise import normalised


def trace(
    model: Callable[..., Any], /, *args: Any, dynamic_shapes: Any = None, **kwargs: Any
) -> fx.GraphModule:
    """Traces a module or a function on example inputs, to a normalised graph of aten ops.

    The graph is called like the model, and shares its parameters under the same names. Shapes are
    fixed except where `dynamic_shapes`, as `torch.export.export` takes it, says otherwise. A
    transformers model is traced as if its configuration had `use_cache=False`.
    """
    if not callable(model):
        raise TypeError(f"trace takes a module or a function, not {type(model).__name__}.")
    module = model if isinstance(model, nn.Module) else nn.Module()
    if module is not model:
        module.forward = model
    with contextlib.ExitStack() as restore:
        # A transformers model returns a cache object unless told not to, and a graph cannot.
        for config in (getattr(each, "config", None) for each in module.modules()):
            if config is not None and getattr(config, "use_cache", None) is True:
                restore.callback(setattr, config, "use_cache", True)
                config.use_cache = False
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    return normalised(program, tree_leaves((args, kwargs)))
