"""Rules that turn every spelling of a linear layer into `aten.linear(x, weight, bias)`."""

import torch
from torch import fx

from fxlathe.formats.experts import unpack_stack
from fxlathe.passes.driver import Declined, rule
from fxlathe.passes.effects import name_of
from fxlathe.passes.products import call, rank_of, read_product, sizes_of, transposed
from fxlathe.passes.values import argument, tensor_of
from fxlathe.passes.weights import is_weight, untransposed

aten = torch.ops.aten

RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
_FLATTENS = (*RESHAPES, aten.flatten.using_ints)
_OF_MATRICES = ("matmul", "linalg_matmul", "mm", "mv", "addmm")
_OF_TENSORS = ("einsum", "tensordot")


def _is_matrix_weight(node: object) -> bool:
    return rank_of(node) == 2 and is_weight(node)


def _types_agree(*nodes: object) -> bool:
    return len({value.dtype for value in map(tensor_of, nodes) if value is not None}) == 1


def in_type_of(product: fx.Node, operand: fx.Node) -> fx.Node:
    """Autocast casts inside an `einsum` or a `tensordot`, where the graph does not show it."""
    result = tensor_of(product)
    if result is None or _types_agree(product, *product.all_input_nodes):
        return operand
    return call(aten.to.dtype, operand, result.dtype)


def product_as_linear(node: fx.Node) -> fx.Node | Declined | None:
    product = read_product(node.target, node.args, node.kwargs)
    if product is None or (first := is_weight(product.x)) == is_weight(product.weight):
        return None
    product = product.swapped() if first else product
    rank, (_, shared, made) = rank_of(product.weight), product.roles
    if not (rank and shared and made) or (rank > 2 and name_of(node) not in _OF_TENSORS):
        return None
    batched = rank == 3 and set(shared) & set(product.out_axes) == {product.weight_axes[0]}
    if batched or untransposed(product.weight)[0].target is unpack_stack:
        return None  # A product with a stack, which is packed as one.
    if reason := product.why_no_linear():
        return Declined(reason)
    weight = in_type_of(node, product.matrix())
    return product.with_linear(
        lambda x: call(aten.linear.default, in_type_of(node, x), weight, None)
    )


@rule(aten.bmm.default)
def broadcast_bmm_as_linear(node: fx.Node) -> fx.Node | None:
    """What `matmul` decomposes to when its rows are unevenly spaced, and `einsum` always."""
    x: fx.Node = argument(node, "self")
    weight = argument(node, "mat2")
    if tensor_of(weight) is None or not _types_agree(node, x, weight):
        return None
    batch, *matrix = sizes_of(weight)
    if batch == 1 and is_weight(weight) and not is_weight(x):
        weight = call(aten.t.default, call(aten.select.int, weight, 0, 0))
        return call(aten.linear.default, x, weight, None)
    while weight.target in (*RESHAPES, aten.expand.default, aten.unsqueeze.default):
        weight = weight.args[0]
        if list(sizes_of(weight)[-2:]) != matrix:
            return None
    if not _is_matrix_weight(weight) or is_weight(x):
        return None
    return call(aten.linear.default, x, transposed(weight), None)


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
            and sizes_of(bias) == sizes_of(weight)[:1]
            and is_weight(bias)
            and _types_agree(node, product, weight, bias)
        ):
            return node.graph.call_function(aten.linear.default, (product.args[0], weight, bias))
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
    x: fx.Node = flat.args[0]
    if not rank_of(x) or not rank_of(node) or (bias is not None and rank_of(bias) != 1):
        return None
    rows, cols = sizes_of(weight)
    if sizes_of(x)[-1] != cols or sizes_of(node) != (*sizes_of(x)[:-1], rows):
        return None
    return call(aten.linear.default, x, weight, bias)


@rule(aten.type_as.default)
def cast_weight(node: fx.Node) -> fx.Node | None:
    """`w.type_as(x)` reads only the type of x, and so is still a weight."""
    weight: fx.Node = argument(node, "self")
    source, result = tensor_of(weight), tensor_of(node)
    if source is None or result is None or source.device != result.device:
        return None
    return call(aten.to.dtype, weight, result.dtype) if is_weight(weight) else None


RULES = [
    rule(getattr(aten, op).default, name=f"{op}_as_linear")(product_as_linear)
    for op in (*_OF_MATRICES, *_OF_TENSORS)
]
RULES += [broadcast_bmm_as_linear, add_as_bias, unflatten_linear, cast_weight]
