"""Keeps a rewrite from changing strides that later nodes rely on.

Tracing drops a `contiguous()` that had nothing to do, so a later `view` may work only on the
strides that were traced.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxlathe.passes.effects import is_random, name_of
from fxlathe.passes.graphs import inherited_meta
from fxlathe.passes.values import UnknownValueError, Values, shape_of, strides_of, tensor_of

aten = torch.ops.aten

_ANY_STRIDES = frozenset(
    {aten.transpose.int, aten.permute.default, aten.t.default, aten.dropout.default}
    | {aten.contiguous.default, aten.clone.default, aten.reshape.default, aten.flatten.using_ints}
    | {aten.linear.default, aten.matmul.default, aten.mm.default, aten.bmm.default}
)
_FOLLOWS_STRIDES = {"layer_norm", "batch_norm", "conv2d", "cat", "gelu", "silu", "slice", "select"}
_FOLLOWS_STRIDES |= {"max_pool2d", "adaptive_avg_pool2d", "mean", "unsqueeze", "to", "windows"}
_RESTORES = "restores_strides"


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
    return _laid_out(values, new, before)


def _laid_out(values: Values, x: fx.Node, like: Tensor) -> fx.Node:
    # Whatever view a tensor with gaps allows, a dense one with its axes in that order allows too.
    with values.running():
        order = list(like.dim_order())
    copy = in_axis_order(lambda op, *args: x.graph.call_function(op, args), x, order)
    copy.meta[_RESTORES] = True
    return copy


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


def defer_copies(graph: fx.Graph) -> None:
    """Moves each copy that `keep_strides` made on to the first nodes that need it, if any do.

    A packed convolution's channels are dense, which is how the layers after it would have them.
    """
    values, traced = Values.of(graph), dict[fx.Node, Tensor]()
    copies: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        sources = [source for source in node.all_input_nodes if source in traced]
        restores = node.meta.get(_RESTORES) and node.target is aten.contiguous.default
        if (
            restores
            and len((source := node.all_input_nodes[0]).users) == 1
            and not node.meta.get("written")
        ):
            traced[source] = node.meta["val"]
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif sources and node.target is not aten.sym_size.int:
            old = tensor_of(node)
            if (new := _followed(values, node)) is not None and old is not None:
                node.meta["val"] = new
                if strides_of(new) != strides_of(old):
                    traced[node] = old
                continue
            for source in sources:
                if source not in copies:
                    anchor = node.prev
                    with graph.inserting_before(node):
                        copies[source] = _laid_out(values, source, traced[source])
                    while (anchor := anchor.next) is not node:
                        values.describe(anchor).meta.update(inherited_meta(source) | anchor.meta)
                node.replace_input_with(source, copies[source])


def _followed(values: Values, node: fx.Node) -> Tensor | None:
    """The value of a node on its inputs' new strides, if it computes the same on any."""
    op, old = node.target, tensor_of(node)
    if old is None or not hasattr(op, "tags") or node.meta.get("written") or is_random(node):
        return None
    if op in _ANY_STRIDES or torch.Tag.pointwise in op.tags or name_of(node) in _FOLLOWS_STRIDES:
        # Under autocast the types may differ, and the op may then not run without it.
        with contextlib.suppress(UnknownValueError, RuntimeError):
            new: Tensor = values.infer(node)
            return new if new.dtype == old.dtype else None
    return None
