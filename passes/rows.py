"""Computes again, on other rows, what a part of a graph computes row by row.

The rows are along the first axis. Several parts that are alike, one for each expert, become one.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxlathe.formats.experts import packed_experts
from fxlathe.formats.linear import packed_embedding, packed_linear
from fxlathe.passes.driver import Declined
from fxlathe.passes.effects import is_random, name_of, op_of, written_by
from fxlathe.passes.products import call, rank_of, sizes_of
from fxlathe.passes.values import argument
from fxlathe.passes.weights import is_fixed

aten = torch.ops.aten

Alike = tuple[Any, ...]
"""The same node, or argument, of each part."""

_ELEMENTWISE = {"to", "_to_copy", "type_as", "contiguous", "clone", "detach", "alias", "dropout"}
_ELEMENTWISE |= {"masked_fill", "floor_divide", "where", "gelu", "silu", "clamp", "rsub"}
_ALONG_A_DIM = {"slice", "select", "chunk", "split", "split_with_sizes", "unsqueeze", "squeeze"}
_ALONG_A_DIM |= {"sum", "mean", "softmax", "linalg_vector_norm"}
_ALONG_THE_LAST = (aten.linear.default, aten.layer_norm.default, aten.rms_norm.default)


def are_same(values: Alike) -> bool:
    """Whether arguments are equal. A loop computes again in each turn what does not change."""
    first = values[0]
    if isinstance(first, list | tuple):
        fits = all(isinstance(each, list | tuple) and len(each) == len(first) for each in values)
        return fits and all(map(are_same, zip(*values, strict=True)))
    if all(type(each) is type(first) and each == first for each in values):
        return True
    if not _call_alike(values) or is_random(first) or any(n.meta.get("written") for n in values):
        return False
    return are_same(tuple((node.args, [*node.kwargs.items()]) for node in values))


def _call_alike(nodes: Alike) -> bool:
    if not all(isinstance(node, fx.Node) and node.op == "call_function" for node in nodes):
        return False
    return len({(node.target, len(node.args), *node.kwargs) for node in nodes}) == 1


def _stacked(nodes: Alike) -> fx.Node:
    if _call_alike(nodes) and op_of(nodes[0]) == "select":
        whole = [node.args[0] for node in nodes]
        in_order = [node.args[1:] for node in nodes] == [(0, i) for i in range(len(nodes))]
        if in_order and are_same(tuple(whole)) and sizes_of(whole[0])[0] == len(nodes):
            source: fx.Node = whole[0]
            return source
    if len({(sizes_of(node), node.meta["val"].dtype) for node in nodes}) > 1:
        raise Declined("its experts differ in shape")
    stack: fx.Node = nodes[0].graph.call_function(aten.stack.default, (list(nodes),))
    return stack


class Rows:
    """`leaf` gives the new rows where the parts begin, or None. `experts` is each row's part."""

    def __init__(self, leaf: Callable[[Alike], fx.Node | None], experts: Any = None) -> None:
        self._leaf, self._experts = leaf, experts
        self.of = functools.cache(self._rebuilt)

    def _rebuilt(self, nodes: Alike) -> fx.Node:
        if (found := self._leaf(nodes)) is not None:
            return found
        if not _call_alike(nodes):
            raise Declined("its experts do not compute alike")
        node = nodes[0]
        if op_of(node) in ("view", "reshape", "slice") and sizes_of(node) == sizes_of(node.args[0]):
            return self.of(tuple(each.args[0] for each in nodes))
        if node.target is packed_linear and not are_same(tuple(each.args[1] for each in nodes)):
            return self._product(nodes)
        by_row = _operands_by_row(node)
        if not by_row or written_by(node) or is_random(node):
            raise Declined(f"{name_of(node)} may not work row by row")

        def operand(*given: Any) -> Any:
            if isinstance(given[0], fx.Node) and given[0] in by_row:
                return self.of(given)
            if isinstance(given[0], list | tuple):
                return list(map(operand, *given))
            if are_same(given):
                return given[0]
            if not _is_elementwise(node) or not all(map(rank_of, given)):
                raise Declined(f"its experts differ in an argument of {name_of(node)}")
            return self._own(given, len(sizes_of(node)))

        args = tuple(map(operand, *(each.args for each in nodes)))
        kwargs = {name: operand(*(each.kwargs[name] for each in nodes)) for name in node.kwargs}
        copy: fx.Node = node.graph.call_function(node.target, args, kwargs)
        return copy

    def _own(self, nodes: Alike, rank: int) -> fx.Node:
        """For each row its own expert's vector, such as a bias."""
        if rank != 2 or not all(is_fixed(node) and rank_of(node) == 1 for node in nodes):
            raise Declined("its experts differ in more than their weights")
        return call(aten.index.Tensor, _stacked(nodes), [self._experts])

    def _product(self, nodes: Alike) -> fx.Node:
        x, data, bias, layout = zip(*(node.args for node in nodes), strict=True)
        if not are_same(layout) or rank_of(x[0]) != 2 or (None in bias and any(bias)):
            raise Declined("its experts differ in shape or format")
        y = call(packed_experts, self.of(x), _stacked(data), self._experts, layout[0])
        return call(aten.add.Tensor, y, self._own(bias, 2)) if any(bias) else y


def _is_elementwise(node: Any) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or op_of(node) in _ELEMENTWISE


def _operands_by_row(node: Any) -> Sequence[Any]:
    """Those of which a node's row reads only the same row. Empty unless it works that way."""
    op, first = op_of(node), node.args[0]
    if node.target is operator.getitem:
        return [first]
    if _is_elementwise(node) and (rank := rank_of(node)):
        whole = (each for each in node.all_input_nodes if rank_of(each) == rank)
        return [each for each in whole if sizes_of(each)[0] != 1 or sizes_of(node)[0] == 1]
    if node.target is packed_experts:
        aligned = sizes_of(first)[:-1] == sizes_of(node.args[2]) != ()
        return [first, node.args[2]] if aligned else []
    if node.target is aten.index.Tensor:
        return node.args[1] if all(rank_of(each) == 1 for each in node.args[1]) else []
    if not (rank := rank_of(first)):
        return []
    if node.target is packed_embedding:
        return [first]
    if node.target is packed_linear or node.target in _ALONG_THE_LAST:
        width = len(argument(node, "normalized_shape")) if "norm" in op else 1
        return [first] if rank > width else []
    if op in _ALONG_A_DIM and node.target not in (aten.sum.default, aten.mean.default):
        dims = [] if node.target is aten.squeeze.default else argument(node, "dim")
        dims, rank = [dims] if isinstance(dims, int) else dims, rank + (op == "unsqueeze")
        return [first] if dims and all(dim % rank for dim in dims) else []
    return []
