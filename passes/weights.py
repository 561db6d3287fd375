"""Tells weights from activations: a weight is whatever depends on parameters alone."""

import operator

import torch
from torch import fx

from fxlathe.kernels.torch_private import OpOverload
from fxlathe.passes.effects import is_random

# A weight is a few ops away from its parameters. The limit keeps the question cheap for an
# activation, behind which lies the whole graph.
_DEPTH = 32


def _gather(node: fx.Node, depth: int, seen: dict[fx.Node, None], buffers: bool = False) -> bool:
    if node in seen:
        return True
    if node.meta.get("written") or depth == 0:
        return False
    if node.op in ("placeholder", "get_attr"):
        pure = bool(node.meta.get("is_parameter") or (buffers and node.op == "get_attr"))
    elif isinstance(node.target, OpOverload):
        pure = not is_random(node)
    else:
        pure = node.target in (operator.getitem, torch.tensor)
    if pure and all(_gather(n, depth - 1, seen, buffers) for n in node.all_input_nodes):
        seen[node] = None
        return True
    return False


def parameters_of(node: object) -> tuple[str, ...]:
    """The names of the parameters that a weight is computed from. Empty for an activation."""
    seen: dict[fx.Node, None] = {}
    if not isinstance(node, fx.Node) or not _gather(node, _DEPTH, seen):
        return ()
    return tuple(dict.fromkeys(n.meta["source"] for n in seen if n.meta.get("is_parameter")))


def is_fixed(node: fx.Node) -> bool:
    """Whether a node depends on parameters, buffers and literals alone."""
    return _gather(node, _DEPTH, {}, buffers=True)


def is_weight(node: object) -> bool:
    """Whether a node depends on parameters alone, none of which the graph writes to."""
    return bool(parameters_of(node))
