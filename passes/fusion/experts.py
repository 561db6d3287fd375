"""Joins a product with experts with its repeated or gated input and its biases."""

from typing import Any

import torch
from torch import fx

from fxlathe.formats.experts import packed_experts
from fxlathe.passes.driver import rule
from fxlathe.passes.effects import op_of
from fxlathe.passes.experts import picked_from
from fxlathe.passes.fusion import rowwise
from fxlathe.passes.fusion.nodes import SAME_ORDER, call_like, fused_op, shape, source_of
from fxlathe.passes.values import argument
from fxlathe.passes.weights import permutation

aten = torch.ops.aten

# Each row of `activation(x) * factor` comes `repeats` times, and `bias` has a row for each expert.
# With a bias, the result may have any shape, with its elements in the same order.
_REST = (
    "Tensor experts, str layout, *, int repeats=1, str? activation=None, Tensor? factor=None, "
    "Tensor? bias=None"
)
experts = fused_op(f"experts(Tensor x, Tensor data, {_REST}) -> Tensor")
listed_experts = fused_op(f"listed_experts(Tensor x, Tensor[] data, {_REST}) -> Tensor")


def _reorders(node: Any) -> bool:
    """For a transpose, whether it moves more than axes of size 1."""
    order = permutation(node, len(shape(node))) or ()
    moved = [axis for axis, size in zip(order, shape(node), strict=True) if size != 1]
    return moved != sorted(moved)


def _behind(node: Any, *, private: bool = True) -> Any:
    """Looks through reshapes and casts, since a plan holds its temporaries in float32."""
    while (source := source_of(node, {*SAME_ORDER, "permute"})) and not node.meta.get("written"):
        if (private and len(node.users) > 1) or (op_of(node) == "permute" and _reorders(node)):
            break
        node = source
    return node


def _is_private(node: Any, *ops: Any) -> bool:
    return isinstance(node, fx.Node) and node.target in ops and len(node.users) == 1


@rule(packed_experts, name="fuse_experts")
def _fuse_input(node: fx.Node) -> fx.Node | None:
    given, *rest = (argument(node, name) for name in ("x", "data", "experts", "layout"))
    x = _behind(given, private=False)
    if shape(x)[-1:] != shape(given)[-1:] or shape(given)[:-1] != shape(node)[:-1]:
        return None
    if x.target is aten.repeat_interleave.self_int:
        repeats, dim = argument(x, "repeats"), argument(x, "dim")
        fits = isinstance(repeats, int) and dim in (-2, len(shape(x)) - 2)
        return call_like(node, experts, x.args[0], *rest, repeats=repeats) if fits else None
    is_gate = _is_private(x, aten.mul.Tensor) and shape(x.args[0]) == shape(x.args[1])
    for first, factor in (x.args, x.args[::-1]) if is_gate else [(x, None)]:
        if _is_private(first, *rowwise.ACTIVATION_OPS):
            kind = rowwise.activation_of(first)
            return call_like(node, experts, first.args[0], *rest, activation=kind, factor=factor)
    return None


@rule(aten.add.Tensor, name="fuse_experts")
def _fuse_bias(node: fx.Node) -> fx.Node | None:
    """packed_experts(x, data, ids) + table[ids]"""
    product, added = map(_behind, node.args[:2])
    if not _is_private(product, packed_experts, experts) or "bias" in product.kwargs or node.kwargs:
        return None
    if op_of(added) != "index" or not shape(node.args[0]) == shape(node.args[1]) == shape(node):
        return None
    table, [ids, *others] = added.args
    own, count = argument(product, "experts"), shape(argument(product, "data"))[0]
    if others or _behind(ids, private=False) is not _behind(own, private=False):
        return None
    fits = shape(table) == (count, shape(product)[-1]) and shape(own) == shape(product)[:-1]
    # Any other index might count from the end of the table.
    if not fits or picked_from(_behind(own, private=False)) != count:
        return None
    return call_like(node, experts, *product.args, **product.kwargs, bias=table)


@rule(packed_experts, experts, name="fuse_experts")
def _fuse_stack(node: Any) -> fx.Node | None:
    """Weights that a loop kept apart need not be copied into one stack."""
    x, data, *rest = node.args
    if op_of(data) != "stack" or argument(data, "dim") != 0:
        return None
    return call_like(node, listed_experts, x, data.args[0], *rest, **node.kwargs)


STAGES = ((_fuse_input, _fuse_bias), (_fuse_stack,))
