"""Finds a graph's products with a stack of weights, such as a mixture's experts.

Each comes down to "every row times the weight of its own expert". Its weight is the stack, or
matrices gathered from it.
"""

import dataclasses
import operator
from typing import Any

import torch
from torch import fx

from fxlathe.formats.experts import packed_experts, unpack_stack
from fxlathe.passes.effects import name_of, op_of
from fxlathe.passes.products import Contraction, call, is_product, rank_of, read_product, sizes_of
from fxlathe.passes.spellings import in_type_of
from fxlathe.passes.values import argument, tensor_of
from fxlathe.passes.weights import before_casts, parameters_of, untransposed

aten = torch.ops.aten

_BY_ROW = "experts_by_row"  # In the `meta` of the node that gives each grouped row its expert.
_RESHAPES = frozenset({"view", "reshape", "unflatten", "permute", "transpose", "detach", "slice"})


@dataclasses.dataclass(frozen=True)
class StackProduct:
    node: fx.Node
    stack: fx.Node
    """`[experts, outputs, inputs]`, or `[experts, inputs, outputs]` if `transposed`."""
    transposed: bool
    picks: fx.Node | None
    contraction: Contraction

    def on_packed(self, data: Any, layout: Any) -> fx.Node:
        """A node with the value of `node`, which reads the stack packed."""
        return self.contraction.with_experts(
            self._picked() if self.contraction.ends is None else self._grouped(),
            lambda x, ids: call(packed_experts, in_type_of(self.node, x), data, ids, layout),
        )

    def _arange(self, end: Any, dtype: torch.dtype) -> fx.Node:
        settings = {"dtype": dtype, "device": self.node.meta["val"].device}
        return self.node.graph.call_function(aten.arange.default, (end,), settings)

    def _picked(self) -> fx.Node:
        experts = self._arange(count := sizes_of(self.stack)[0], torch.int64)
        if self.picks is None:
            return experts
        # The look-up counts from the end, and refuses an index out of range.
        checked = picked_from(self.picks) == count
        experts = self.picks if checked else call(aten.index.Tensor, experts, [self.picks])
        # `index_select` keeps an axis for a scalar.
        lacks_axis = len(sizes_of(self.picks)) + 2 < len(self.contraction.weight_axes)
        return call(aten.unsqueeze.default, experts, 0) if lacks_axis else experts

    def _grouped(self) -> fx.Node:
        """Each row's expert. The products of one FFN share it."""
        x, ends = self.contraction.x, self.contraction.ends
        count = sizes_of(x)[0]
        known = (user for user in ends.users if user.meta.get(_BY_ROW) and user < self.node)
        experts: fx.Node | None = next((e for e in known if sizes_of(e) == (count,)), None)
        if experts is None:
            count = count if isinstance(count, int) else call(aten.sym_size.int, x, 0)
            rows = self._arange(count, ends.meta["val"].dtype)
            experts = x.graph.call_function(aten.searchsorted.Tensor, (ends, rows), {"right": True})
            experts.meta[_BY_ROW] = True
        return experts


def picked_from(picks: Any) -> Any:
    """The number of choices, if a node holds the indices of an `argmax`, or of a `topk` by rows."""
    while op_of(picks) in ("view", "reshape", "flatten", "squeeze"):
        if rank_of(picks) != 1 and sizes_of(picks)[-1:] != sizes_of(picks.args[0])[-1:]:
            return None
        picks = picks.args[0]
    if picks.meta.get("written"):
        return None
    top = picks.args[0] if picks.target is operator.getitem and picks.args[1] == 1 else picks
    if op_of(top) not in ("topk", "argmax") or not rank_of(top.args[0]):
        return None
    *outer, count = sizes_of(top.args[0])
    return count if argument(top, "dim") in (-1, len(outer)) else None


def _is_stack(node: fx.Node) -> bool:
    """A parameter's own values, and not a batch of something that is computed from one."""
    if rank_of(node) != 3 or not parameters_of(node):
        return False
    fixed = all(isinstance(size, int) for size in sizes_of(node))
    while node.op == "call_function" and name_of(node) in _RESHAPES:
        node = before_casts(node.args[0])
    return fixed and (node.target is unpack_stack or not node.op.startswith("call"))


def _gathered(node: fx.Node) -> tuple[Any, Any]:
    """The tensor and the indices of `tensor[indices]`. Any other node is itself, whole."""
    if node.target is aten.index_select.default and argument(node, "dim") == 0:
        source, picks = node.args[0], argument(node, "index")
    elif node.target is aten.index.Tensor and len(argument(node, "indices")) == 1:
        source, [picks] = node.args[0], argument(node, "indices")
    else:
        return node, None
    numbers = getattr(tensor_of(picks), "dtype", None) in (torch.int32, torch.int64)
    return (source, picks) if numbers else (node, None)


def _with_stack(node: fx.Node, product: Contraction) -> StackProduct | None:
    if product.weight.meta.get("written") or rank_of(product.x) is None:
        return None
    picked, swapped = untransposed(product.weight)
    whole, picks = _gathered(picked)
    if rank_of(whole) != 3 or (picks is not None and product.ends is not None):
        return None
    stack, swapped_too = untransposed(whole)
    if not _is_stack(stack) or parameters_of(product.x):
        return None
    if (flipped := product.stack_is_transposed()) is None:
        return None
    return StackProduct(node, stack, flipped ^ swapped ^ swapped_too, picks, product)


def as_stack_product(node: fx.Node) -> StackProduct | None:
    if (product := read_product(node.target, node.args, node.kwargs)) is None:
        return None
    return _with_stack(node, product) or _with_stack(node, product.swapped())


def products_in(graph: fx.Graph) -> set[Any]:
    """The ops for which `as_stack_product` may answer."""
    return {aten.linear.default, *filter(is_product, {node.target for node in graph.nodes})}


def find_stack_products(graph: fx.Graph) -> list[StackProduct]:
    return [found for node in graph.nodes if (found := as_stack_product(node))]
