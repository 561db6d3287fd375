"""Reading and building the small nodes around an attention: numbers, casts, views and sizes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, fx

from fxlathe.passes.driver import Declined
from fxlathe.passes.effects import op_of
from fxlathe.passes.graphs import attribute
from fxlathe.passes.products import arranged
from fxlathe.passes.sizes import Sizes
from fxlathe.passes.values import (
    SYMBOLIC,
    UnknownValueError,
    Values,
    argument,
    expression,
    shape_of,
    tensor_of,
)

aten = torch.ops.aten

Number = float | fx.Node
"""A constant, or a node that gives a Python number when the graph runs."""

_RESHAPES = frozenset({"view", "reshape", "_unsafe_view", "flatten", "unflatten", "view_as"})
_CASTS = frozenset({"to", "_to_copy", "type_as"})
_COPIES = frozenset({"contiguous", "clone", "alias", "expand", "slice", *_RESHAPES, *_CASTS})
_KEEP_CONSTANTS = frozenset({"scalar_tensor", "detach", "detach_"})

DROPOUT = "dropout is active; call model.eval() to turn it off"


def value(node: Any) -> Tensor:
    if (tensor := tensor_of(node)) is None:
        raise Declined("the graph has no shapes here; make it with fxlathe.trace")
    return tensor


def shape(node: Any) -> tuple[Any, ...]:
    return shape_of(value(node))


def same(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether sizes are equal whatever their symbols stand for."""
    return [*map(expression, sizes)] == [*map(expression, others)]


def is_copy(node: fx.Node) -> bool:
    """Whether a node has the elements of its first argument, perhaps in another float type."""
    op = op_of(node)
    if op == "dropout":
        return argument(node, "train") is False or number(argument(node, "p")) == 0
    if op not in _COPIES:
        return False
    before, after = tensor_of(node.args[0]), tensor_of(node)
    if before is None or after is None or before.device != after.device:
        return False
    floats = before.is_floating_point() and after.is_floating_point()
    kept = before.dtype == after.dtype or (floats and op in _CASTS)
    return kept and shape_of(before) == shape_of(after)


def without_copies(node: Any, *, casts: bool = False) -> Any:
    while is_copy(node) and (casts or value(node).dtype == value(node.args[0]).dtype):
        node = node.args[0]
    return node


def number(node: Any) -> Number | None:
    """The constant that an argument is, even as a tensor, or its node if it is a Python number."""
    if isinstance(node, (int, float)):
        return float(node)
    if isinstance(symbol := getattr(node, "meta", {}).get("val"), SYMBOLIC):
        return float(symbol.node.expr) if symbol.node.expr.is_number else node
    if (tensor := tensor_of(node)) is None or node.meta.get("written"):
        return None
    op, found = op_of(node), None
    if op in ("full", "full_like", "new_full"):
        found = number(argument(node, "fill_value"))
    elif op == "lift_fresh_copy" and (source := node.args[0]).op == "get_attr":
        literal = attribute(node.graph.owning_module, source.target)
        found = float(literal) if literal.dim() == 0 and type(literal) is Tensor else None
    elif node.target is torch.tensor or op in _KEEP_CONSTANTS or is_copy(node):
        found = number(node.args[0]) if node.args else None
    if not isinstance(found, float):
        return None
    if tensor.dtype == torch.bool:
        return float(found != 0)
    return found if tensor.is_floating_point() or found.is_integer() else None


class Builder:
    """Adds nodes at the graph's insertion point. Each has its value at once, for the next step."""

    def __init__(self, root: fx.Node) -> None:
        self.graph, self.root = root.graph, root
        self._values = Values.of(self.graph)

    @functools.cached_property
    def _sizes(self) -> Sizes:
        sizes = Sizes(self.graph)
        for node in self.graph.find_nodes(op="placeholder"):
            sizes.note(node)
        return sizes

    def call(self, op: Any, *args: Any) -> fx.Node:
        node = self.graph.call_function(op, args)
        node.meta["val"] = self._values.infer(node)
        return node

    def compute(self, op: Any, left: Number, *right: Number) -> Number:
        """Arithmetic on numbers, done now if they are constants."""
        if right == (1,):
            return left
        if not any(isinstance(each, fx.Node) for each in (left, *right)):
            return float(op(left, *right))
        return self._sizes.apply(op, left, *right)

    def fill_value(self, amount: Any) -> Number:
        if (known := number(amount)) is not None:
            return known
        if shape(amount) or amount.meta.get("is_parameter"):
            raise Declined("masked scores are replaced by a tensor, not by one number")
        node = self.graph.call_function(aten.item.default, (amount,))
        node.meta["val"] = math.nan
        return node

    def size(self, size: Any, near: fx.Node) -> Any:
        """An int or a node for a size. Never read from the scores, which must not stay alive."""
        if isinstance(expression(size), int):
            return expression(size)
        try:
            return self._sizes.node_for(size, [near])
        except UnknownValueError:
            raise Declined(f"no input gives the size {size}") from None

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if value(node).dtype == dtype else self.call(aten.to.dtype, node, dtype)

    def arrange(self, node: fx.Node, labels: Sequence[Any], order: Sequence[Any]) -> fx.Node:
        return arranged(node, labels, order, self.call)

    def with_rank(self, node: fx.Node, rank: int) -> fx.Node:
        while value(node).dim() < rank:
            node = self.call(aten.unsqueeze.default, node, 0)
        return node

    def expand(self, node: fx.Node, leading: Sequence[Any], kept: int) -> fx.Node:
        """Broadcasts all but the last `kept` axes."""
        node = self.with_rank(node, len(leading) + kept)
        pairs = zip(shape(node), leading, strict=False)
        sizes = [-1 if old != 1 or same([new], [1]) else self.size(new, node) for old, new in pairs]
        if all(size == -1 for size in sizes):
            return node
        return self.call(aten.expand.default, node, [*sizes, *[-1] * kept])

    def reshape(self, node: fx.Node, sizes: Sequence[Any]) -> fx.Node:
        if same(value(node).shape, sizes):
            return node
        if is_reshape(node) and same(shape(node.args[0]), sizes):
            return node.args[0]  # type: ignore[return-value]
        return self.call(aten.reshape.default, node, [self.size(size, node) for size in sizes])


def is_reshape(node: fx.Node) -> bool:
    """Whether a node gives its first argument's elements in the same order, in any shape."""
    if op_of(node) not in (*_RESHAPES, "squeeze", "unsqueeze"):
        return False
    before, after = tensor_of(node.args[0]), tensor_of(node)
    return before is not None and after is not None and before.dtype == after.dtype


def scaling(node: Any) -> list[tuple[str, fx.Node, Any]]:
    """The ways to read a node as "mul" or "div", a tensor, and a factor."""
    op = op_of(node)
    if op in ("mul", "multiply"):
        return [("mul", node.args[side], node.args[1 - side]) for side in (0, 1)]
    if op in ("div", "divide", "true_divide") and not node.kwargs and len(node.args) == 2:
        return [("div", node.args[0], node.args[1])]
    return [("mul", node.args[0], -1.0)] if op == "neg" else []


def is_ordinary(factor: object) -> TypeGuard[float]:
    return isinstance(factor, float) and factor != 0 and math.isfinite(factor)


def multiple(node: fx.Node) -> tuple[fx.Node, float] | None:
    """The tensor of the same shape and type of which a node is a constant multiple."""
    for kind, source, operand in scaling(node):
        tensor, factor = tensor_of(source), number(operand)
        alike = tensor is not None and tensor.dtype == value(node).dtype
        if alike and is_ordinary(factor) and shape(source) == shape(node):
            return source, factor if kind == "mul" else 1 / factor
    return None
