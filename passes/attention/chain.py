"""Walks back from a product with the values, through softmax, to that of queries and keys."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Literal

from torch import fx

from fxlathe.passes.attention.nodes import DROPOUT, is_copy, is_reshape, scaling, shape, value
from fxlathe.passes.attention.products import as_product
from fxlathe.passes.driver import Declined
from fxlathe.passes.effects import name_of, op_of
from fxlathe.passes.values import argument, tensor_of

_SOFTMAXES = frozenset({"softmax", "_softmax", "_safe_softmax", "special_softmax"})
_LONGEST_CHAIN = 24
_MOST_UNKNOWN = 3

Kind = Literal[
    "copy", "reshape", "mul", "div", "tanh", "add", "fill", "shift", "softmax", "unknown"
]


@dataclasses.dataclass(frozen=True)
class Link:
    """What `node` does to the scores or weights in `source`."""

    kind: Kind
    node: fx.Node
    source: fx.Node
    operand: Any = None
    """A factor, an addend, a mask, or the nodes that find a row's maximum."""
    amount: Any = 1.0
    """The addend's factor, or the value that fills."""
    true_hides: bool = True


def _row_maximum(node: Any, scores: Any) -> list[fx.Node]:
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


def _readings(node: Any) -> Iterator[Link]:
    """Each way to see a node as a link. In a sum, for one, either side may be the scores."""
    op = op_of(node)
    first, second, third = (*node.args, None, None, None)[:3]
    if is_copy(node):
        yield Link("copy", node, first)
    elif is_reshape(node) and shape(node)[-1:] == shape(first)[-1:]:
        yield Link("reshape", node, first)
    elif op in _SOFTMAXES:
        yield Link("softmax", node, first)
    elif op == "tanh":
        yield Link("tanh", node, first)
    elif op == "sub" and argument(node, "alpha") == 1 and (top := _row_maximum(second, first)):
        yield Link("shift", node, first, top)
    elif op in ("add", "sub") and isinstance(alpha := argument(node, "alpha"), (int, float)):
        yield Link("add", node, first, second, alpha if op == "add" else -alpha)
        if op == "add" and alpha == 1:
            yield Link("add", node, second, first)
    elif op == "masked_fill":
        yield Link("fill", node, first, second, third)
    elif op == "where" and len(node.args) == 3:
        yield Link("fill", node, second, first, third, true_hides=False)
        yield Link("fill", node, third, first, second)
    elif readings := scaling(node):
        for source, factor, divides in readings:
            yield Link("div" if divides else "mul", node, source, factor)
    elif op != "linear" and node.op.startswith("call") and node.all_input_nodes:
        yield Link("unknown", node, node.all_input_nodes[0])


def _path(end: fx.Node, weights: bool, most_unknown: int) -> list[Link] | None:
    """The links to `end`, from the product before it, or from the softmax if these are weights."""

    @functools.cache  # Each sum or product of two tensors doubles the ways back.
    def walk(node: Any, unknown: int, length: int) -> list[Link] | None:
        if tensor_of(node) is None or length == 0:
            return None
        if as_product(node) is not None:
            return None if weights else []
        for link in _readings(node):
            if link.kind == "softmax":
                return [link] if weights else None
            if weights and link.kind not in ("copy", "reshape"):
                link = Link("unknown", node, link.source)
            left = unknown - (link.kind == "unknown")
            if left >= 0 and (before := walk(link.source, left, length - 1)) is not None:
                return [*before, link]
        return None

    return walk(end, most_unknown, _LONGEST_CHAIN)


def _best_path(node: fx.Node, weights: bool) -> list[Link] | None:
    known = _path(node, weights, 0)
    return known if known is not None else _path(node, weights, _MOST_UNKNOWN)


def comes_from_product(node: fx.Node) -> bool:
    """Whether a node could be the scores of an attention."""
    return _path(node, False, 0) is not None


def chain_to(weights: fx.Node, user: fx.Node) -> list[Link] | None:
    """All links from a product to `weights`, with one softmax. None if this is no attention."""
    after = _best_path(weights, True)
    before = None if after is None else _best_path(after[0].source, False)
    if after is None or before is None:
        return None
    links = [*before, *after]
    inside = {user, *(link.node for link in links)}
    inside.update(node for link in links if link.kind == "shift" for node in link.operand)
    for index, link in enumerate(links):
        what = "scores" if index < len(before) else "weights"
        if link.kind == "unknown" and "dropout" in name_of(link.node):
            raise Declined(DROPOUT)
        if link.kind == "unknown":
            raise Declined(f"the {what} pass through {name_of(link.node)}")
    for index, node in enumerate((links[0].source, *(link.node for link in links))):
        if outsider := next((other for other in node.users if other not in inside), None):
            what = "scores" if index <= len(before) else "weights"
            where = "returned" if outsider.op == "output" else f"read by {name_of(outsider)}"
            raise Declined(f"the attention {what} are used elsewhere: they are {where}")
    return links
