"""`fxlathe.trace`: a model as a graph for the passes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn

from fxlathe.kernels.torch_private import tree_leaves
from fxlathe.passes.normalise import normalised


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


@contextlib.contextmanager
def _without_default_cache(model: nn.Module) -> Iterator[None]:
    """A transformers model returns a cache object unless told not to, and a graph cannot."""
    configs = [getattr(module, "config", None) for module in model.modules()]
    caching: list[Any] = [c for c in configs if getattr(c, "use_cache", None) is True]
    try:
        for config in caching:
            config.use_cache = False
        yield
    finally:
        for config in caching:
            config.use_cache = True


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
    module = model if isinstance(model, nn.Module) else _Function(model)
    with _without_default_cache(module):
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    return normalised(program, tree_leaves((args, kwargs)))
