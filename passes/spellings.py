"""Rules that turn every spelling of a linear layer into `aten.linear(x, weight, bias)`."""

import math
from typing import Any, cast

import torch
from torch import fx

from fxlathe.formats.experts import unpack_stack
from fxlathe.passes.driver import Declined, rule
from fxlathe.passes.values import argument, shape_of, tensor_of
from fxlathe.passes.weights import is_weight, swaps_last_axes, untransposed

aten = torch.ops.aten

RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
_FLATTENS = (*RESHAPES, aten.flatten.using_ints)


def _call(near: fx.Node, op: Any, *args: Any) -> fx.Node:
    return near.graph.call_function(op, args)


def _rank(node: object) -> int | None:
    value = tensor_of(node)
    return None if value is None else value.dim()


def _shape(node: fx.Node) -> tuple[Any, ...]:
    return shape_of(node.meta["val"])


def transposed(matrix: fx.Node) -> Any:
    return matrix.args[0] if swaps_last_axes(matrix, 2) else _call(matrix, aten.t.default, matrix)


def _is_matrix_weight(node: Any) -> bool:
    return _rank(node) == 2 and is_weight(node)


def _types_agree(*nodes: Any) -> bool:
    return len({value.dtype for value in map(tensor_of, nodes) if value is not None}) == 1


@rule(aten.matmul.default, aten.linalg_matmul.default, aten.mm.default, aten.mv.default)
def matmul_as_linear(node: fx.Node) -> fx.Node | None:
    left, right = cast(tuple[fx.Node, fx.Node], node.args)
    if not _types_agree(node, left, right) or is_weight(left) == is_weight(right):
        return None
    if _is_matrix_weight(right):
        return _call(node, aten.linear.default, left, transposed(right), None)
    if not _is_matrix_weight(left) or _rank(right) is None:
        return None
    if _rank(right) == 1:
        return _call(node, aten.linear.default, right, left, None)
    columns = _call(node, aten.transpose.int, right, -1, -2)
    product = _call(node, aten.linear.default, columns, left, None)
    return _call(node, aten.transpose.int, product, -1, -2)


@rule(aten.bmm.default)
def broadcast_bmm_as_linear(node: fx.Node) -> fx.Node | None:
    """What `matmul` decomposes to when its rows are unevenly spaced, and `einsum` always."""
    x, weight = (argument(node, name) for name in ("self", "mat2"))
    if tensor_of(weight) is None or not _types_agree(node, x, weight):
        return None
    batch, *matrix = _shape(weight)
    if batch == 1 and is_weight(weight) and not is_weight(x):
        weight = _call(node, aten.t.default, _call(node, aten.select.int, weight, 0, 0))
        return _call(node, aten.linear.default, x, weight, None)
    while weight.target in (*RESHAPES, aten.expand.default, aten.unsqueeze.default):
        weight = weight.args[0]
        if list(_shape(weight)[-2:]) != matrix:
            return None
    if not _is_matrix_weight(weight) or is_weight(x):
        return None
    return _call(node, aten.linear.default, x, transposed(weight), None)


def _is_bias(bias: Any, features: Any) -> bool:
    return _rank(bias) == 1 and _shape(bias) == (features,) and is_weight(bias)


@rule(aten.addmm.default)
def addmm_as_linear(node: fx.Node) -> fx.Node | None:
    added, x, weight = (argument(node, name) for name in ("self", "mat1", "mat2"))
    beta, alpha = argument(node, "beta"), argument(node, "alpha")
    if not _is_matrix_weight(weight) or is_weight(x) or not _types_agree(node, added, x, weight):
        return None
    if beta not in (0, 1):
        added = _call(node, aten.mul.Tensor, argument(node, "self"), beta)
    as_bias = beta != 0 and alpha == 1 and _is_bias(node.args[0], _shape(weight)[1])
    result = _call(node, aten.linear.default, x, transposed(weight), added if as_bias else None)
    if alpha != 1:
        result = _call(node, aten.mul.Tensor, result, alpha)
    # With beta = 0, addmm ignores its first argument, NaNs included.
    return result if as_bias or beta == 0 else _call(node, aten.add.Tensor, result, added)


@rule(aten.add.Tensor)
def add_as_bias(node: fx.Node) -> fx.Node | None:
    for product, bias in (node.args[:2], node.args[1::-1]):
        if (
            isinstance(product, fx.Node)
            and product.target is aten.linear.default
            and argument(product, "bias") is None
            and len(product.users) == 1
            and argument(node, "alpha") == 1
            and _is_matrix_weight(weight := argument(product, "weight"))
            and _is_bias(bias, _shape(weight)[0])
            and _types_agree(node, product, weight, bias)
        ):
            return _call(node, aten.linear.default, product.args[0], weight, bias)
    return None


@rule(*RESHAPES)
def unflatten_linear(node: fx.Node) -> fx.Node | None:
    """GPT-2's Conv1D and `make_fx` flatten the leading axes around the product."""
    product = argument(node, "self")
    if product.target is not aten.linear.default or len(product.users) > 1:
        return None
    flat, weight, bias = (argument(product, name) for name in ("input", "weight", "bias"))
    if flat.target not in _FLATTENS or not _is_matrix_weight(weight):
        return None
    x = flat.args[0]
    if not _rank(x) or not _rank(node) or (bias is not None and _rank(bias) != 1):
        return None
    rows, cols = _shape(weight)
    if _shape(x)[-1] != cols or _shape(node) != (*_shape(x)[:-1], rows):
        return None
    return _call(node, aten.linear.default, x, weight, bias)


@rule(aten.type_as.default)
def cast_weight(node: fx.Node) -> fx.Node | None:
    """`w.type_as(x)` reads only the type of x, and so is still a weight."""
    source, result = tensor_of(node.args[0]), tensor_of(node)
    if source is None or result is None or source.device != result.device:
        return None
    is_cast_weight = is_weight(node.args[0])
    return _call(node, aten.to.dtype, node.args[0], result.dtype) if is_cast_weight else None


def permuted(node: fx.Node, letters: list[str], order: list[str]) -> fx.Node:
    if letters == order:
        return node
    return _call(node, aten.permute.default, node, [letters.index(letter) for letter in order])


def in_type_of(product: fx.Node, operand: fx.Node) -> fx.Node:
    """Autocast casts inside an `einsum` or a `tensordot`, where the graph does not show it."""
    result = tensor_of(product)
    if result is None or _types_agree(product, *product.all_input_nodes):
        return operand
    return _call(operand, aten.to.dtype, operand, result.dtype)


def _contraction(
    node: fx.Node,
    x: fx.Node,
    x_axes: list[str],
    weight: fx.Node,
    weight_axes: list[str],
    out_axes: list[str],
) -> fx.Node | Declined | None:
    """A product over the axes that `x` and `weight` share, each axis given by a label."""
    summed = [axis for axis in x_axes if axis in weight_axes]
    kept = [axis for axis in x_axes if axis not in summed]
    made = [axis for axis in weight_axes if axis not in summed]
    if not summed or not made:
        return None
    batched = set(summed) & set(out_axes)
    is_stack = untransposed(weight)[0].target is unpack_stack
    if is_stack or (len(weight_axes) == 3 and batched == {weight_axes[0]}):
        return None  # A product with a stack, which is packed as one.
    if batched:
        return Declined("the weight has a batch axis, so this is many small products")
    size = dict(zip(weight_axes, _shape(weight), strict=True))
    x_size = dict(zip(x_axes, _shape(x), strict=True)) if _rank(x) else size
    if (
        sorted(kept + made) != sorted(out_axes)
        or len(size) < len(weight_axes)
        or len(set(x_axes)) < len(x_axes)
        or any(x_size[axis] != size[axis] for axis in summed)
    ):
        return Declined("it also sums, broadcasts or takes a diagonal")
    x = permuted(x, x_axes, kept + summed)
    if len(summed) > 1:
        x = _call(x, aten.flatten.using_ints, x, -len(summed), -1)
    if len(weight_axes) == 2:
        weight = weight if weight_axes == made + summed else transposed(weight)
    else:
        shape = [math.prod(size[axis] for axis in axes) for axes in (made, summed)]
        weight = permuted(weight, weight_axes, made + summed)
        weight = _call(x, aten.reshape.default, weight, shape)
    y = _call(x, aten.linear.default, in_type_of(node, x), in_type_of(node, weight), None)
    if len(made) > 1:
        y = _call(x, aten.unflatten.int, y, -1, [size[axis] for axis in made])
    if "..." in out_axes and kept + made != out_axes:
        return Declined("the graph has no shapes, so the axes behind '...' are unknown")
    return permuted(y, kept + made, out_axes)


def einsum_terms(equation: str) -> list[str]:
    """The term of each operand, then that of the result, which an equation may leave out."""
    left, arrow, out = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        out = "..." * ("..." in left) + "".join(once)
    return [*left.split(","), out]


def einsum_axes(term: str, rank: int | None) -> list[str]:
    """The labels of an einsum operand. Those behind `...` count from the right."""
    before, dots, after = term.partition("...")
    if not dots:
        return list(term)
    if rank is None:
        return [*before, dots, *after]
    hidden = rank - len(before) - len(after)
    return [*before, *(f".{index}" for index in range(hidden, 0, -1)), *after]


@rule(aten.einsum.default)
def einsum_as_linear(node: fx.Node) -> fx.Node | Declined | None:
    equation, operands = argument(node, "equation"), argument(node, "tensors")
    if len(operands) != 2 or is_weight(operands[0]) == is_weight(operands[1]):
        return None
    *terms, out = einsum_terms(equation)
    pairs = sorted(zip(operands, terms, strict=True), key=lambda p: is_weight(p[0]))
    (x, x_term), (weight, weight_term) = pairs
    if _rank(weight) is None:
        return None
    x_axes, weight_axes = einsum_axes(x_term, _rank(x)), einsum_axes(weight_term, _rank(weight))
    if "..." in x_axes and "..." in x_axes[1:]:
        return Declined("the graph has no shapes, so the axes behind '...' are unknown")
    return _contraction(node, x, x_axes, weight, weight_axes, einsum_axes(out, _rank(node)))


@rule(aten.tensordot.default)
def tensordot_as_linear(node: fx.Node) -> fx.Node | Declined | None:
    x, weight, x_dims, weight_dims = (
        argument(node, name) for name in ("self", "other", "dims_self", "dims_other")
    )
    x_rank, weight_rank = _rank(x), _rank(weight)
    if not x_rank or not weight_rank or is_weight(x) or not is_weight(weight):
        return None
    x_axes = [f"x{axis}" for axis in range(x_rank)]
    weight_axes = [f"w{axis}" for axis in range(weight_rank)]
    for x_dim, weight_dim in zip(x_dims, weight_dims, strict=True):
        weight_axes[weight_dim] = x_axes[x_dim]
    out_axes = [axis for axis in x_axes + weight_axes if (axis in x_axes) != (axis in weight_axes)]
    return _contraction(node, x, x_axes, weight, weight_axes, out_axes)


RULES = (
    *(matmul_as_linear, broadcast_bmm_as_linear, addmm_as_linear),
    *(einsum_as_linear, tensordot_as_linear, add_as_bias, unflatten_linear, cast_weight),
)
