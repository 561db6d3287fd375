"""Reading and building the small nodes around an attention: numbers, casts, views and sizes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxlathe.passes.driver import Declined
from fxlathe.passes.effects import op_of
from fxlathe.passes.graphs import attribute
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
        return argument(node, "train") is False or constant(argument(node, "p")) == 0
    if op not in _COPIES:
        return False
    before, after = tensor_of(node.args[0]), tensor_of(node)
    if before is None or after is None or before.device != after.device:
        return False
    floats = before.is_floating_point() and after.is_floating_point()
    kept = before.dtype == after.dtype or (floats and op in _CASTS)
    return kept and shape_of(before) == shape_of(after)


def constant(node: Any) -> float | None:
    """The number that an argument always is, also if it is written as a tensor."""
    if isinstance(node, (int, float)):
        return float(node)
    if not isinstance(node, fx.Node) or node.meta.get("written"):
        return None
    if isinstance(symbol := node.meta.get("val"), SYMBOLIC):
        return float(symbol.node.expr) if symbol.node.expr.is_number else None
    op, number = op_of(node), None
    if node.target is torch.tensor or op == "scalar_tensor":
        number = constant(node.args[0]) if node.args else None
    elif op in ("full", "full_like", "new_full"):
        number = constant(argument(node, "fill_value"))
    elif op == "lift_fresh_copy" and (source := argument(node, "self")).op == "get_attr":
        literal = attribute(node.graph.owning_module, source.target)
        number = float(literal) if literal.dim() == 0 and type(literal) is Tensor else None
    elif op in ("detach", "detach_") or is_copy(node):
        number = constant(node.args[0])
    if number is None or (tensor := tensor_of(node)) is None:
        return None
    if tensor.dtype == torch.bool:
        return float(number != 0)
    return number if tensor.is_floating_point() or number.is_integer() else None


def number(node: Any) -> Number | None:
    """A constant or a run-time Python number. None for any other tensor."""
    if (known := constant(node)) is not None:
        return known
    return node if isinstance(node.meta.get("val"), SYMBOLIC) else None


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

    def call_with_numbers(self, op: Any, *args: Any) -> fx.Node:
        """For an op whose result has the same shape for any value of its run-time numbers."""
        node = self.call(op, *fx.map_arg(args, lambda n: 1.0 if tensor_of(n) is None else n))
        node.args = args
        return node

    def compute(self, op: Any, left: Number, *right: Number) -> Number:
        """Arithmetic on numbers, done now if they are constants."""
        if right == (1,):
            return left
        if not any(isinstance(each, fx.Node) for each in (left, *right)):
            return float(op(left, *right))
        return self._sizes.apply(op, left, *right)

    def item(self, tensor: fx.Node) -> fx.Node:
        node = self.graph.call_function(aten.item.default, (tensor,))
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

    def permute(self, node: fx.Node, order: Sequence[int]) -> fx.Node:
        unchanged = list(order) == sorted(order)
        return node if unchanged else self.call(aten.permute.default, node, list(order))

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


def scaling(node: Any) -> list[tuple[fx.Node, Any, bool]]:
    """The ways to read a node as a tensor, a factor, and whether that divides."""
    op = op_of(node)
    if op in ("mul", "multiply"):
        pairs = (node.args[:2], node.args[1::-1])
        return [(x, factor, False) for x, factor in pairs if tensor_of(x) is not None]
    if op in ("div", "divide", "true_divide") and not node.kwargs and len(node.args) == 2:
        return [(node.args[0], node.args[1], True)] if tensor_of(node.args[0]) is not None else []
    return [(node.args[0], -1.0, False)] if op == "neg" else []


def is_ordinary(factor: float | None) -> bool:
    return factor is not None and factor != 0 and math.isfinite(factor)
