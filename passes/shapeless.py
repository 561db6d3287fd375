"""The aten ops of linear layers in a graph from `symbolic_trace`, where nothing can be run."""

import operator
from typing import Any

import torch
from torch import fx, nn

from fxlathe.kernels.torch_private import OpOverload, hooks_of
from fxlathe.passes.effects import name_of
from fxlathe.passes.values import tensor_of

aten = torch.ops.aten

_PRODUCTS = {name: getattr(aten, name).default for name in ("linear", "matmul", "mm", "addmm")}
_FIRST_OPERANDS = (*_PRODUCTS.values(), aten.einsum.default)
_KEYWORDS = frozenset({"bias", "weight", "alpha", "beta"})


def is_plain_linear(module: nn.Module) -> bool:
    """Whether calling a module is `F.linear` on its parameters and nothing more."""
    hooks = hooks_of(module, backward=True)
    return type(module) is nn.Linear and not hooks and "forward" not in vars(module)


def aten_call(node: fx.Node, args: Any, kwargs: Any) -> tuple[Any, Any, Any] | None:
    """The op and arguments for a call of torch's that may be part of a linear layer."""
    if isinstance(node.target, OpOverload) or not set(kwargs) <= _KEYWORDS:
        return None
    name = name_of(node)
    if name == "einsum" and isinstance(args[0], str):
        operands = args[1] if isinstance(args[1], (list, tuple)) else args[1:]
        return aten.einsum.default, (args[0], list(operands)), {}
    if not all(isinstance(arg, fx.Node) or arg is None for arg in args):
        return None
    if node.target is operator.add and tensor_of(args[1]) is not None:
        # A number may be on the left, unless that is the product.
        return (aten.add.Tensor, args, {}) if args[0].target in _FIRST_OPERANDS else None
    return (_PRODUCTS[name], args, kwargs) if name in _PRODUCTS else None
