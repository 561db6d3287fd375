"""Keeps a rewrite from changing strides that later nodes rely on.

Tracing drops a `contiguous()` that had nothing to do, so a later `view` may work only on the
strides that were traced.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxlathe.passes.values import UnknownValueError, Values, shape_of, strides_of, tensor_of

aten = torch.ops.aten

_ANY_STRIDES = frozenset(
    {aten.transpose.int, aten.permute.default, aten.t.default, aten.dropout.default}
    | {aten.contiguous.default, aten.clone.default, aten.reshape.default, aten.flatten.using_ints}
    | {aten.linear.default, aten.matmul.default, aten.mm.default, aten.bmm.default}
)


def _users_adapt(values: Values, node: fx.Node, value: Tensor, changed: dict[fx.Node, Any]) -> bool:
    """Gives `node` a new value, and follows its users until their strides are as before."""
    changed.setdefault(node, node.meta["val"])
    node.meta["val"] = value
    for user in node.users:
        if user.target is aten.sym_size.int:
            continue
        old = tensor_of(user)
        if user.target not in _ANY_STRIDES or old is None or user.meta.get("written"):
            return False
        try:
            new = values.infer(user)
        except UnknownValueError:
            return False
        if strides_of(new) != strides_of(old) and not _users_adapt(values, user, new, changed):
            return False
    return True


def _strides_differ(old: fx.Node, new: fx.Node) -> bool:
    before, after = tensor_of(old), tensor_of(new)
    if before is None or after is None or {before.layout, after.layout} != {torch.strided}:
        return False
    return strides_of(before) != strides_of(after)


def keep_strides(values: Values, old: fx.Node, new: fx.Node) -> fx.Node:
    """`new`, laid out like `old` if its users need that."""
    if not _strides_differ(old, new) or 0 in shape_of(before := old.meta["val"]):
        return new
    changed: dict[fx.Node, Any] = {}
    adapted = _users_adapt(values, old, new.meta["val"], changed)
    for node, value in changed.items():
        node.meta["val"] = value
    if adapted:
        return new
    # Whatever view a tensor with gaps allows, a dense one with its axes in that order allows too.
    with values.running():
        order = list(before.dim_order())
    return in_axis_order(lambda op, *args: old.graph.call_function(op, args), new, order)


def in_axis_order(call: Callable[..., fx.Node], x: fx.Node, order: list[int]) -> fx.Node:
    """`x`, dense with its axes from outermost to innermost. `call(op, *args)` adds a node."""
    if order == sorted(order):
        return call(aten.contiguous.default, x)
    dense = call(aten.contiguous.default, call(aten.permute.default, x, order))
    return call(aten.permute.default, dense, [order.index(axis) for axis in range(len(order))])


def pass_on_strides(values: Values, old: fx.Node, new: fx.Node) -> None:
    """Updates the values downstream of `old`, just before `keep_strides`' result replaces it."""
    if _strides_differ(old, new):
        _users_adapt(values, old, new.meta["val"], {})
