"""Tells weights from activations: a weight is whatever depends on parameters alone."""

import operator
from typing import Any

import torch
from torch import fx

from fxlathe.kernels.torch_private import OpOverload
from fxlathe.passes.effects import is_random, op_of
from fxlathe.passes.values import argument, tensor_of

aten = torch.ops.aten

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
VIEWS = frozenset(
    {"t", "transpose", "permute", "numpy_T", "mT", "detach", "alias"}
    | {"slice", "select", "narrow", "split", "split_with_sizes", "chunk", "getitem"}
)
_CASTS = (aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten._to_copy.default)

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


def before_casts(weight: Any) -> Any:
    """So that a weight has one packed copy with and without autocast."""
    while weight.target in _CASTS:
        values = [tensor_of(weight), tensor_of(weight.args[0])]
        devices = [value.device for value in values if value is not None and value.dtype in FLOATS]
        if len(devices) != 2 or devices[0] != devices[1]:
            break
        weight = weight.args[0]
    return weight


def permutation(node: Any, rank: int) -> list[int] | None:
    """For each axis of a transposed tensor, the axis of its source. None for any other node."""
    op, order = op_of(node), list(range(rank))
    if op == "permute":
        return [axis % rank for axis in argument(node, "dims")]
    if op == "numpy_T":
        return order[::-1]
    if op not in ("transpose", "swapaxes", "swapdims", "mT", "t") or rank < 2:
        return None
    one, other = node.args[1:] or (-2, -1)
    order[one], order[other] = order[other], order[one]
    return order


def swaps_last_axes(node: fx.Node, rank: int) -> bool:
    return permutation(node, rank) == [*range(rank - 2), rank - 1, rank - 2]


def untransposed(weight: Any) -> tuple[Any, bool]:
    """What lies behind the casts and transposes of matrices, and whether it is transposed."""
    swapped, rank = False, getattr(tensor_of(weight), "ndim", 0)
    while rank > 1 and swaps_last_axes(weight := before_casts(weight), rank):
        weight, swapped = weight.args[0], not swapped
    return weight, swapped
