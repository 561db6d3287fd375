"""Finds or builds the node that holds a symbolic size at run time."""

import contextlib
import functools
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

    def note(self, node: fx.Node) -> None:
        """Remembers what a node holds. The first holder wins, which is an input if possible."""
        value = node.meta.get("val")
        if isinstance(value, SYMBOLIC):
            self._nodes.setdefault((type(value), expression(value)), node)
        elif node.op == "placeholder":
            self._input_axes = _axes_of([node]) | self._input_axes

    def node_for(self, value: Any, nearby: Iterable[fx.Node]) -> Any:
        """A node or a constant for a symbolic number, from known ones or the tensors `nearby`."""
        expr = expression(value)
        if (type(value), expr) in self._nodes and not isinstance(expr, int):
            return self._nodes[type(value), expr]
        if not isinstance(value, torch.SymInt):
            raise UnknownValueError
        # Asking a temporary for its size would keep it alive after a rewrite, so that comes last.
        with contextlib.suppress(UnknownValueError):
            return self._build(expr, self._input_axes)
        return self._build(expr, _axes_of(nearby) | self._input_axes)

    def _build(self, expr: Any, axes: Axes) -> Any:
        if isinstance(expr, int) or expr.is_Integer:
            return int(expr)
        if (torch.SymInt, expr) in self._nodes:
            return self._nodes[torch.SymInt, expr]
        if expr in axes:
            source, axis = axes[expr]
            node = self.graph.call_function(torch.ops.aten.sym_size.int, (source, axis))
            node.meta["val"] = source.meta["val"].shape[axis]
        elif (op := _OPERATORS.get(type(expr).__name__)) is not None:
            terms = [self._build(term, axes) for term in expr.args]
            node = functools.reduce(functools.partial(self.apply, op), terms)
        else:
            raise UnknownValueError
        self._nodes[torch.SymInt, expr] = node
        return node

    def apply(self, op: Any, *numbers: Any) -> fx.Node:
        """A node for Python's arithmetic on numbers and their nodes."""
        node = self.graph.call_function(op, numbers)
        node.meta["val"] = op(*fx.map_arg(numbers, lambda n: n.meta["val"]))
        return node
