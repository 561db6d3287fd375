"""Finds or builds the node that holds a symbolic size at run time."""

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


class Sizes:
    """The sizes known so far in a graph that is built from first node to last."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self._nodes: dict[Any, fx.Node] = {}
        self._axes: dict[Any, tuple[fx.Node, int]] = {}

    def note(self, node: fx.Node) -> None:
        """Remembers what a node holds. The first holder wins, which is an input if possible."""
        value = node.meta.get("val")
        if isinstance(value, SYMBOLIC):
            self._nodes.setdefault((type(value), expression(value)), node)
        elif node.op == "placeholder":
            self.note_axes([node])

    def note_axes(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            if (value := tensor_of(node)) is not None and not value.is_nested:
                for axis, size in enumerate(value.shape):
                    if isinstance(size, torch.SymInt):
                        self._axes.setdefault(expression(size), (node, axis))

    def node_for(self, value: Any, nearby: Iterable[fx.Node]) -> Any:
        """A node or a constant for a symbolic number, from known ones and the tensors `nearby`."""
        expr = expression(value)
        if (type(value), expr) in self._nodes and not isinstance(expr, int):
            return self._nodes[type(value), expr]
        if not isinstance(value, torch.SymInt):
            raise UnknownValueError
        self.note_axes(nearby)
        return self._build(expr)

    def _build(self, expr: Any) -> Any:
        if isinstance(expr, int) or expr.is_Integer:
            return int(expr)
        if (known := self._nodes.get((torch.SymInt, expr))) is not None and not known._erased:
            return known
        if expr in self._axes:
            source, axis = self._axes[expr]
            node = self.graph.call_function(torch.ops.aten.sym_size.int, (source, axis))
            node.meta["val"] = source.meta["val"].shape[axis]
        elif (op := _OPERATORS.get(type(expr).__name__)) is not None:
            node = functools.reduce(functools.partial(self._apply, op), map(self._build, expr.args))
        else:
            raise UnknownValueError
        self._nodes[torch.SymInt, expr] = node
        return node

    def _apply(self, op: Any, left: Any, right: Any) -> fx.Node:
        node = self.graph.call_function(op, (left, right))
        node.meta["val"] = op(*fx.map_arg((left, right), lambda n: n.meta["val"]))
        return node
