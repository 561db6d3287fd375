"""Walks back from a product with the values, through softmax, to that of queries and keys."""

import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import fx

from fxlathe.passes.attention.nodes import DROPOUT, is_copy, is_reshape, scaling, shape, value
from fxlathe.passes.driver import Declined
from fxlathe.passes.effects import is_plain_call, name_of, op_of
from fxlathe.passes.products import Contraction, rank_of, read_product
from fxlathe.passes.values import argument, tensor_of

PRODUCTS = ("matmul", "linalg_matmul", "mm", "bmm", "einsum")
_SOFTMAXES = frozenset({"softmax", "_softmax", "_safe_softmax", "special_softmax"})
_PICKS = (("detach",), ("getitem", 0))
_OF_WEIGHTS = ("softmax", "drop")
_LONGEST_CHAIN = 32
_MOST_UNKNOWN = 3  # Ops. With more, a chain is not reported as an attention.


class Link(NamedTuple):
    """What `node` does to the scores or weights in `source`."""

    kind: str
    """product, copy, reshape, mul, div, tanh, add, fill, sink, shift, softmax, drop or unknown."""
    node: fx.Node
    source: Any
    operand: Any = None
    """The product, a factor, an addend, a mask, a sink, or the nodes that find a row's maximum."""
    amount: Any = 1.0
    """The addend's factor, the value that fills, or the sink's place in a row: 0 or -1."""
    true_hides: bool = True


def as_product(node: fx.Node) -> Contraction | None:
    """A product of two batches of matrices, if it sums over one axis, which both have."""
    is_product = op_of(node) in (*PRODUCTS, "baddbmm") and tensor_of(node) is not None
    found = read_product(node.target, node.args, node.kwargs) if is_product else None
    if found is None or any((rank_of(x) or 0) < 2 for x in (found.x, found.weight)):
        return None
    left, right = set(found.x_axes), set(found.weight_axes)
    summed = (left | right) - set(found.out_axes)
    no_diagonal = len(left) == len(found.x_axes) and len(right) == len(found.weight_axes)
    return found if no_diagonal and len(summed) == 1 and summed <= left & right else None


def _row_maximum(node: Any, scores: Any) -> list[fx.Node]:
    """The nodes by which `node` is the maximum of each row of `scores`. Empty if it is not."""
    nodes = []
    while isinstance(node, fx.Node) and (name_of(node), *node.args[1:]) in _PICKS:
        nodes.append(node)
        node = node.args[0]
    # `max` gives a named tuple, and so stays a Python call in Dynamo's graphs.
    name = name_of(node) if isinstance(node, fx.Node) and is_plain_call(node) else ""
    if name != "amax" and not (name == "max" and nodes):
        return []
    given = dict(zip(("self", "dim", "keepdim"), node.args, strict=False)) | node.kwargs
    if given.get("self") is not scores or not given.get("keepdim"):
        return []
    last = value(scores).dim() - 1
    return [*nodes, node] if given.get("dim") in (-1, last, [-1], [last]) else []


def _on_last_axis(node: fx.Node) -> bool:
    return argument(node, "dim") in (-1, value(node).dim() - 1)


def _readings(node: Any) -> Iterator[Link]:
    """Each way to see a node as a link. In a sum, for one, either side may be the scores."""
    op = op_of(node)
    padded: tuple[Any, ...] = (*node.args, None, None, None)
    first, second, third = padded[:3]
    if is_copy(node):
        yield Link("copy", node, first)
    elif is_reshape(node) and shape(node)[-1:] == shape(first)[-1:]:
        yield Link("reshape", node, first)
    elif op == "tanh" or op in _SOFTMAXES:
        yield Link("tanh" if op == "tanh" else "softmax", node, first)
    elif op == "sub" and argument(node, "alpha") == 1 and (top := _row_maximum(second, first)):
        yield Link("shift", node, first, top)
    elif op in ("add", "sub") and isinstance(alpha := argument(node, "alpha"), (int, float)):
        yield Link("add", node, first, second, alpha if op == "add" else -alpha)
        if op == "add" and alpha == 1:
            yield Link("add", node, second, first)
    elif op in ("cat", "concat", "concatenate") and len(first) == 2 and _on_last_axis(node):
        for place in (-1, 0):
            if shape(first[place])[-1:] == (1,):
                yield Link("sink", node, first[~place], first[place], place)
        yield Link("unknown", node, first[0])
    elif op == "slice" and _on_last_axis(node) and shape(node)[-1] + 1 == shape(first)[-1]:
        last = argument(node, "start") in (0, None) and argument(node, "step") == 1
        kind = "drop" if last or argument(node, "start") == 1 else "unknown"
        yield Link(kind, node, first, amount=-1 if last else 0)
    elif op == "masked_fill":
        yield Link("fill", node, first, second, third)
    elif op == "where" and len(node.args) == 3:
        yield Link("fill", node, second, first, third, true_hides=False)
        yield Link("fill", node, third, first, second)
    elif readings := scaling(node):
        yield from (Link(kind, node, source, factor) for kind, source, factor in readings)
    elif op != "linear" and node.op.startswith("call") and node.all_input_nodes:
        yield Link("unknown", node, node.all_input_nodes[0])


def path_to(end: fx.Node, are_weights: bool, most_unknown: int = 0) -> list[Link]:
    """The links from a product to its scores, or on through softmax to the weights. May be none."""

    @functools.cache  # Each sum or product of two tensors doubles the ways back.
    def walk(node: Any, weights: bool, unknown: int, length: int) -> list[Link]:
        if tensor_of(node) is None or length == 0 or unknown < 0:
            return []
        if product := as_product(node):
            return [] if weights else [Link("product", node, node, product)]
        for link in _readings(node):
            if link.kind == "softmax" and not weights:
                break
            if link.kind not in ("copy", "reshape") and weights != (link.kind in _OF_WEIGHTS):
                link = link._replace(kind="unknown")
            left = unknown - (link.kind == "unknown")
            if before := walk(link.source, weights and link.kind != "softmax", left, length - 1):
                return [*before, link]
        return []

    return walk(end, are_weights, most_unknown, _LONGEST_CHAIN)


def chain_to(weights: fx.Node, users: Collection[fx.Node]) -> list[Link]:
    """All links from a product to `weights`, with one softmax. Empty if this is no attention."""
    paths = (path_to(weights, True, unknown) for unknown in range(_MOST_UNKNOWN + 1))
    links = next(filter(None, paths), [])
    inside = {*users, *(link.node for link in links)}
    inside.update(node for link in links if link.kind == "shift" for node in link.operand)
    what = "scores"
    for link in links:
        what, name = "weights" if link.kind == "softmax" else what, name_of(link.node)
        if link.kind == "unknown":
            raise Declined(DROPOUT if "dropout" in name else f"the {what} pass through {name}")
        if outsider := next((other for other in link.node.users if other not in inside), None):
            where = "returned" if outsider.op == "output" else f"read by {name_of(outsider)}"
            raise Declined(f"the attention {what} are used elsewhere: they are {where}")
    return links
