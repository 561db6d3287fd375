"""Finds or builds the node that holds a symbolic size at run time."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from fxlathe.passes.values import SYMBOLIC, UnknownValueError, expression, tensor_of

_OPERATORS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
}
_FUNCTIONS = {
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
}

Axes = dict[Any, tuple[fx.Node, int]]


def _axes_of(nodes: Iterable[fx.Node]) -> Axes:
    """For each symbolic size of these tensors, one that has it and its axis."""
    return {
        expression(size): (node, axis)
        for node in nodes
        if (value := tensor_of(node)) is not None and not value.is_nested
        for axis, size in enumerate(value.shape)
        if isinstance(size, torch.SymInt)
    }


class Sizes:
    """The sizes known so far in a graph that is built from first node to last."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self._nodes: dict[Any, fx.Node] = {}
        self._input_axes: Axes = {}

    def note(self, node: fx.Node, *, from_data: bool = False) -> None:
        """Remembers what a node holds. The first holder wins, which is an input if possible.

        With `from_data` the node may be the only one to have a size, as `nonzero` is.
        """
        value = node.meta.get("val")
        if isinstance(value, SYMBOLIC):
            self._nodes.setdefault(expression(value), node)
        elif node.op == "placeholder":
            self._input_axes = _axes_of([node]) | self._input_axes
        elif from_data:
            for size, holder in _axes_of([node]).items():
                if not isinstance(size, int) and not size.free_symbols <= self._input_axes.keys():
                    self._input_axes.setdefault(size, holder)

    def node_for_expression(self, expr: Any) -> Any:
        """As `node_for`, from the known numbers alone."""
        return self._build(expr, self._input_axes)

    def node_for(self, value: Any, nearby: Iterable[fx.Node]) -> Any:
        """A node or a constant for a symbolic number, from known ones or the tensors `nearby`."""
        if not isinstance(value, SYMBOLIC):
            raise UnknownValueError
        expr = expression(value)
        # Asking a temporary for its size would keep it alive after a rewrite, so that comes last.
        with contextlib.suppress(UnknownValueError):
            return self._build(expr, self._input_axes)
        return self._build(expr, _axes_of(nearby) | self._input_axes)

    def _build(self, expr: Any, axes: Axes) -> Any:
        if isinstance(expr, int) or expr.is_Integer:
            return int(expr)
        if expr.is_Float or type(expr).__name__ in ("BooleanTrue", "BooleanFalse"):
            return float(expr) if expr.is_Float else bool(expr)
        if expr in self._nodes:
            return self._nodes[expr]
        if expr in axes:
            source, axis = axes[expr]
            node = self.graph.call_function(torch.ops.aten.sym_size.int, (source, axis))
            node.meta["val"] = source.meta["val"].shape[axis]
        elif (op := _OPERATORS.get(type(expr).__name__)) is not None:
            terms = [self._build(term, axes) for term in expr.args]
            node = functools.reduce(functools.partial(self.apply, op), terms)
        elif (function := _FUNCTIONS.get(type(expr).__name__)) is not None:
            node = self.apply(function, self._build(expr.args[0], axes))
        else:
            raise UnknownValueError
        self._nodes[expr] = node
        return node

    def apply(self, op: Any, *numbers: Any) -> fx.Node:
        """A node for Python's arithmetic on numbers and their nodes."""
        node = self.graph.call_function(op, numbers)
        node.meta["val"] = op(*fx.map_arg(numbers, lambda n: n.meta["val"]))
        return node
