"""Walks back from a product with the values, through softmax, to that of queries and keys."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Literal

from torch import fx

from fxlathe.passes.attention.nodes import (
    UnfusableError,
    is_copy,
    is_reshape,
    op_of,
    scaling,
    shape,
    value,
)
from fxlathe.passes.attention.products import as_product
from fxlathe.passes.effects import name_of
from fxlathe.passes.values import argument, tensor_of

_SOFTMAXES = frozenset({"softmax", "_softmax", "_safe_softmax", "special_softmax"})
_LONGEST_CHAIN = 24
_MOST_UNKNOWN = 3

Kind = Literal[
    "copy", "reshape", "mul", "div", "tanh", "add", "fill", "shift", "softmax", "unknown"
]


@dataclasses.dataclass(frozen=True)
class Step:
    """What `node` does to the scores or weights in `source`."""

    kind: Kind
    node: fx.Node
    source: fx.Node
    operand: Any = None
    """A factor, an addend, a mask, or the nodes that find a row's maximum."""
    amount: Any = 1.0
    """The addend's factor, or the value that fills."""
    true_hides: bool = True


def _row_maximum(node: Any, scores: fx.Node) -> list[fx.Node]:
    """The nodes by which `node` is the maximum of each row of `scores`. Empty if it is not."""
    nodes = []
    while isinstance(node, fx.Node) and (
        op_of(node) == "detach" or (name_of(node) == "getitem" and node.args[1] == 0)
    ):
        nodes.append(node)
        node = node.args[0]
    is_maximum = op_of(node) == "amax" or (op_of(node) == "max" and nodes and len(node.args) > 1)
    if not is_maximum or node.args[0] is not scores or not argument(node, "keepdim"):
        return []
    last = value(scores).dim() - 1
    return [*nodes, node] if argument(node, "dim") in (-1, last, [-1], [last]) else []


def _readings(node: fx.Node) -> Iterator[Step]:
    """Each way to see a node as a step. In a sum, for one, either side may be the scores."""
    op = op_of(node)
    first: Any = node.args[0] if node.args else None
    if is_copy(node):
        yield Step("copy", node, first)
    elif is_reshape(node) and shape(node)[-1:] == shape(first)[-1:]:
        yield Step("reshape", node, first)
    elif op in _SOFTMAXES:
        yield Step("softmax", node, first)
    elif op == "tanh":
        yield Step("tanh", node, first)
    elif (
        op == "sub" and argument(node, "alpha") == 1 and (top := _row_maximum(node.args[1], first))
    ):
        yield Step("shift", node, first, top)
    elif op in ("add", "sub") and isinstance(alpha := argument(node, "alpha"), (int, float)):
        other: Any = node.args[1]
        yield Step("add", node, first, other, alpha if op == "add" else -alpha)
        if op == "add" and alpha == 1:
            yield Step("add", node, other, first)
    elif op == "masked_fill":
        yield Step("fill", node, first, node.args[1], node.args[2])
    elif op == "where" and len(node.args) == 3:
        if_true: Any = node.args[1]
        if_false: Any = node.args[2]
        yield Step("fill", node, if_true, first, if_false, true_hides=False)
        yield Step("fill", node, if_false, first, if_true)
    elif readings := scaling(node):
        for source, factor, divides in readings:
            yield Step("div" if divides else "mul", node, source, factor)
    elif op != "linear" and node.op.startswith("call") and node.all_input_nodes:
        yield Step("unknown", node, node.all_input_nodes[0])


def _path(end: fx.Node, weights: bool, most_unknown: int) -> list[Step] | None:
    """The steps to `end`, from the product before it, or from the softmax if these are weights."""

    @functools.cache  # Each sum or product of two tensors doubles the ways back.
    def walk(node: Any, unknown: int, length: int) -> list[Step] | None:
        if tensor_of(node) is None or length == 0:
            return None
        if as_product(node) is not None:
            return None if weights else []
        for step in _readings(node):
            if step.kind == "softmax":
                return [step] if weights else None
            if weights and step.kind not in ("copy", "reshape"):
                step = Step("unknown", node, step.source)
            left = unknown - (step.kind == "unknown")
            if left >= 0 and (before := walk(step.source, left, length - 1)) is not None:
                return [*before, step]
        return None

    return walk(end, most_unknown, _LONGEST_CHAIN)


def _best_path(node: fx.Node, weights: bool) -> list[Step] | None:
    known = _path(node, weights, 0)
    return known if known is not None else _path(node, weights, _MOST_UNKNOWN)


def comes_from_product(node: fx.Node) -> bool:
    """Whether a node could be the scores of an attention."""
    return _path(node, False, 0) is not None


def chain_to(weights: fx.Node, user: fx.Node) -> list[Step] | None:
    """All steps from a product to `weights`, with one softmax. None if this is no attention."""
    after = _best_path(weights, True)
    before = None if after is None else _best_path(after[0].source, False)
    if after is None or before is None:
        return None
    steps = [*before, *after]
    inside = {user, *(step.node for step in steps)}
    inside.update(node for step in steps if step.kind == "shift" for node in step.operand)
    for index, step in enumerate(steps):
        what = "scores" if index < len(before) else "weights"
        if step.kind == "unknown" and "dropout" in name_of(step.node):
            raise UnfusableError("dropout is active; call model.eval() to turn it off")
        if step.kind == "unknown":
            raise UnfusableError(f"the {what} pass through {name_of(step.node)}")
    for index, node in enumerate((steps[0].source, *(step.node for step in steps))):
        if outsider := next((other for other in node.users if other not in inside), None):
            what = "scores" if index <= len(before) else "weights"
            where = "returned" if outsider.op == "output" else f"read by {name_of(outsider)}"
            raise UnfusableError(f"the attention {what} are used elsewhere: they are {where}")
    return steps
