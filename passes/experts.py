"""Finds the products with a stack of weights, such as a mixture's experts, in any spelling.

Each comes down to "every row times the weight of its own expert". The spellings are a grouped
matmul, and a `bmm`, `matmul`, `einsum` or `linear` of the stack or of matrices gathered from it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxlathe.formats.experts import unpack_stack
from fxlathe.passes.effects import name_of
from fxlathe.passes.spellings import einsum_axes, einsum_terms, in_type_of, permuted
from fxlathe.passes.values import argument, shape_of, tensor_of
from fxlathe.passes.weights import before_casts, parameters_of, untransposed

aten = torch.ops.aten

Routed = Callable[[fx.Node, fx.Node], fx.Node]
"""Builds the product of some rows and the index of each row's expert."""

IN_ORDER = "experts_in_order"
"""In the `meta` of a node that gives each row of a matrix its expert, in ascending order."""

_MATMULS = (aten.bmm.default, aten.baddbmm.default, aten.matmul.default, aten.linalg_matmul.default)
_ADDED: dict[Any, str] = {aten.linear.default: "bias", aten.baddbmm.default: "self"}
# transformers traces its own op wherever torch's takes only bfloat16.
GROUPED_MATMULS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
_RESHAPES = frozenset({"view", "reshape", "unflatten", "permute", "transpose", "detach", "slice"})


@dataclasses.dataclass(frozen=True)
class StackProduct:
    node: fx.Node
    stack: fx.Node
    """`[experts, outputs, inputs]`, or `[experts, inputs, outputs]` if `transposed`."""
    transposed: bool
    rebuild: Callable[[Routed], fx.Node]
    """Builds a node with the value of `node` around one routed product."""

    @property
    def parameters(self) -> tuple[str, ...]:
        return parameters_of(self.stack)


def stack_readers(graph: fx.Graph) -> set[Any]:
    """The ops for which `as_stack_product` may answer."""
    grouped = {node.target for node in graph.nodes if _is_grouped(node)}
    return {*_MATMULS, aten.einsum.default, aten.linear.default, *grouped}


def _is_grouped(node: fx.Node) -> bool:
    return "grouped_mm" in name_of(node) and str(node.target) in GROUPED_MATMULS


def _is_stack(node: fx.Node) -> bool:
    """A parameter's own values, and not a batch of something that is computed from one."""
    value = tensor_of(node)
    if value is None or value.dim() != 3 or not parameters_of(node):
        return False
    while node.op == "call_function" and name_of(node) in _RESHAPES:
        node = before_casts(node.args[0])
    fixed = all(isinstance(size, int) for size in shape_of(value))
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


def _stack_behind(weight: Any) -> tuple[fx.Node, bool, fx.Node | None] | None:
    """The stack, whether `weight` has its last two axes swapped, and the experts that it picks."""
    if not isinstance(weight, fx.Node) or weight.meta.get("written"):
        return None
    picked, swapped = untransposed(weight)
    whole, picks = _gathered(picked)
    if picks is not None and getattr(tensor_of(whole), "ndim", 0) != 3:
        return None
    stack, swapped_too = untransposed(whole)
    return (stack, swapped != swapped_too, picks) if _is_stack(stack) else None


def _arange(node: fx.Node, end: Any, dtype: torch.dtype) -> fx.Node:
    settings = {"dtype": dtype, "device": node.meta["val"].device}
    return node.graph.call_function(aten.arange.default, (end,), settings)


def _grouped(node: fx.Node) -> StackProduct | None:
    """Rows in order of their experts, and where each expert's rows end."""
    x: Any = node.args[0]
    weight, ends = node.args[1], argument(node, "offs")
    found, rows = _stack_behind(weight), tensor_of(x)
    extras = (*node.args[3:], node.kwargs.get("bias"), node.kwargs.get("out_dtype"))
    if not found or found[2] or rows is None or rows.dim() != 2 or not ends or any(extras):
        return None

    def rebuild(routed: Routed) -> fx.Node:
        call, count = node.graph.call_function, shape_of(rows)[0]
        known = (user for user in ends.users if user.meta.get(IN_ORDER) and user < node)
        experts = next((each for each in known if shape_of(each.meta["val"]) == (count,)), None)
        if experts is None:
            count = count if isinstance(count, int) else call(aten.sym_size.int, (x, 0))
            places = _arange(node, count, ends.meta["val"].dtype)
            experts = call(aten.searchsorted.Tensor, (ends, places), {"right": True})
            experts.meta[IN_ORDER] = True
        return routed(x, experts)

    return StackProduct(node, found[0], not found[1], rebuild)


def _labelled(node: fx.Node) -> tuple[list[tuple[fx.Node, list[str]]], list[str]] | None:
    """The two operands of a product, each with a label for each axis, and the result's labels."""
    operands: Any = node.args[1] if node.target is aten.einsum.default else node.args[:2]
    if node.target is aten.baddbmm.default:
        unscaled = argument(node, "alpha") == argument(node, "beta") == 1
        operands = node.args[1:3] if unscaled else ()
    ranks = [value.dim() for value in map(tensor_of, (*operands, node)) if value is not None]
    if len(operands) != 2 or len(ranks) != 3:
        return None
    if node.target is aten.einsum.default:
        terms = einsum_terms(argument(node, "equation"))
    elif node.target is aten.linear.default:
        terms = ["...k", "nk", "...n"] if ranks[1] == 2 else []
    else:
        rows, columns = "m" * (ranks[0] > 1), "n" * (ranks[1] > 1)
        terms = [f"...{rows}k", f"...k{columns}", f"...{rows}{columns}"]
    axes = [einsum_axes(term, rank) for term, rank in zip(terms, ranks, strict=False)]
    return (list(zip(operands, axes[:2], strict=True)), axes[2]) if axes else None


def _aligned(node: fx.Node, axes: list[str], order: list[str]) -> fx.Node:
    """`node` with its axes in `order`, and one of size 1 for each that it lacks."""
    node = permuted(node, axes, [axis for axis in order if axis in axes])
    for place, axis in enumerate(order):
        if axis not in axes:
            node = node.graph.call_function(aten.unsqueeze.default, (node, place))
    return node


def _contraction(
    node: fx.Node, x: fx.Node, x_axes: list[str], weight: fx.Node, axes: list[str], out: list[str]
) -> StackProduct | None:
    found = _stack_behind(weight)
    if found is None or any(len(set(each)) < len(each) for each in (x_axes, axes)):
        return None
    stack, swapped, picks = found
    *leading, made, summed = axes
    if flipped := made in x_axes:
        made, summed = summed, made
    rows = [axis for axis in dict.fromkeys(out + leading) if axis != made]
    if made not in out or summed in out or summed not in x_axes or set(x_axes) - {*rows, summed}:
        return None
    if shape_of(x.meta["val"])[x_axes.index(summed)] != shape_of(weight.meta["val"])[-1 - flipped]:
        return None

    def rebuild(routed: Routed) -> fx.Node:
        call = node.graph.call_function
        experts = _arange(node, len(stack.meta["val"]), torch.int64)
        if picks is not None:  # This also counts from the end, and refuses an index out of range.
            experts = call(aten.index.Tensor, (experts, [picks]))
            if picks.meta["val"].dim() < len(leading):  # `index_select` keeps an axis for a scalar.
                experts = call(aten.unsqueeze.default, (experts, 0))
        inputs = in_type_of(node, _aligned(x, x_axes, [*rows, summed]))
        y = routed(inputs, _aligned(experts, leading, rows))
        if dropped := [place for place, axis in enumerate(rows) if axis not in out]:
            y = call(aten.sum.dim_IntList, (y, dropped))
        y = permuted(y, [*(axis for axis in rows if axis in out), made], out)
        bias = argument(node, _ADDED[node.target]) if node.target in _ADDED else None
        return y if bias is None else call(aten.add.Tensor, (y, bias))

    return StackProduct(node, stack, swapped != flipped, rebuild)


def as_stack_product(node: fx.Node) -> StackProduct | None:
    """A node that calls one of `stack_readers`, as a product with a stack if it is one."""
    if _is_grouped(node):
        return _grouped(node)
    if (labelled := _labelled(node)) is None:
        return None
    operands, out = labelled
    for (x, x_axes), (weight, axes) in (operands, operands[::-1]):
        if (product := _contraction(node, x, x_axes, weight, axes, out)) and not parameters_of(x):
            return product
    return None


def find_stack_products(graph: fx.Graph) -> list[StackProduct]:
    readers = stack_readers(graph)
    return [found for n in graph.nodes if n.target in readers and (found := as_stack_product(n))]
