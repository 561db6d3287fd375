"""Rules that move linear layers onto packed weights.

`linear(x, w, b)` becomes `packed_linear(x, pack(w, layout), b, layout)`. No weight is touched:
`pack` is a node like any other, which the backend evaluates once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxlathe.formats.experts import packed_experts, unpack_stack
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding, packed_linear, unpack
from fxlathe.formats.pack import pack
from fxlathe.kernels.torch_private import shares_memory
from fxlathe.passes.driver import Declined, Rule, rewrite, rule
from fxlathe.passes.effects import name_of
from fxlathe.passes.experts import StackProduct, as_stack_product, products_in
from fxlathe.passes.linears import NOT_A_LAYER, as_linear
from fxlathe.passes.products import call, sizes_of
from fxlathe.passes.values import argument, tensor_of
from fxlathe.passes.weights import FLOATS, VIEWS, before_casts, parameters_of, untransposed

aten = torch.ops.aten

_VIEWS = VIEWS | {"reshape", "view"}

ChooseFormat = Callable[[tuple[str, ...]], str | Declined | None]
"""The format for a weight made from the named parameters. None keeps it dense, with no record."""


def pack_weights(gm: fx.GraphModule, choose: ChooseFormat, *, rotate: bool = True) -> None:
    """Packs a normalised graph's linear layers and stacks in place. The caller recompiles it."""
    rewrite(gm, [_pack_stack(choose, rotate, gm.graph)], recompile=False)
    rewrite(gm, [_pack_linear(choose, rotate)], recompile=False)
    rewrite(gm, [share_tied_embedding], recompile=False)


def _packed_product(node: fx.Node, data: fx.Node, layout: str, rows: range) -> fx.Node:
    """The linear layer `node`, with `rows` of a packed weight in place of its own."""
    x, bias = argument(node, "input"), argument(node, "bias")
    whole = len(rows) == Layout.parse(layout).rows
    if whole and (bias is None or sizes_of(bias) == (len(rows),)):
        return call(packed_linear, x, data, bias, layout)
    y = call(packed_linear, x, data, None, layout)
    if not whole:
        y = call(aten.contiguous.default, call(aten.slice.Tensor, y, -1, rows[0], rows.stop))
    return y if bias is None else call(aten.add.Tensor, y, bias)


def _layout_for(
    weight: fx.Node, rows: int, cols: int, choose: ChooseFormat, rotate: bool
) -> str | Declined | None:
    if not isinstance(format := choose(parameters_of(weight)), str):
        return format
    if (dtype := weight.meta["val"].dtype) not in FLOATS:
        return Declined(f"no format holds a weight of {dtype}")
    if 0 in sizes_of(weight):
        return Declined("the weight is empty")
    return str(Layout.choose(format, rows, cols, rotate))


def _pack_linear(choose: ChooseFormat, rotate: bool) -> Rule:
    @rule(aten.linear.default, name="pack")
    def pack_linear(node: fx.Node) -> fx.Node | Declined | None:
        linear = as_linear(node)
        if linear is None:
            if argument(node, "weight").meta.get("written"):
                return Declined("the model writes to the weight as it runs")
            return NOT_A_LAYER
        layout = _layout_for(linear.weight, linear.out_features, linear.in_features, choose, rotate)
        if not isinstance(layout, str):
            return layout
        data = call(pack, before_casts(linear.weight), layout)
        return _packed_product(node, data, layout, range(linear.out_features))

    return pack_linear


def _routed(product: StackProduct, data: fx.Node, layout: str) -> fx.Node:
    return product.rebuild(lambda x, experts: call(packed_experts, x, data, experts, layout))


def _pack_stack(choose: ChooseFormat, rotate: bool, graph: fx.Graph) -> Rule:
    @rule(*products_in(graph), name="pack")
    def pack_stack(node: fx.Node) -> fx.Node | Declined | None:
        if (product := as_stack_product(node)) is None or product.stack.target is unpack_stack:
            return None
        stack, (_, *matrix) = product.stack, sizes_of(product.stack)
        rows, cols = matrix[::-1] if product.transposed else matrix
        if not isinstance(layout := _layout_for(stack, rows, cols, choose, rotate), str):
            return layout
        if product.transposed:
            stack = call(aten.transpose.int, stack, 1, 2)
        return _routed(product, call(pack, stack, layout), layout)

    return pack_stack


@rule(aten.embedding.default)
def share_tied_embedding(node: fx.Node) -> fx.Node | None:
    """An embedding reads the packed copy of a head that has the same weight."""
    table = argument(node, "weight")
    head = next((user for user in table.users if user.target is pack), None)
    if head is None or not parameters_of(table):
        return None
    # The head's node comes later in the graph. Folding merges the two.
    data, layout = call(pack, *head.args), head.args[1]
    return call(packed_embedding, argument(node, "indices"), data, layout, table.meta["val"].dtype)


def _unpacked_rows(weight: Any) -> tuple[fx.Node, range] | None:
    """The `unpack` node of which `weight` is a view of whole rows, and those rows."""
    source, views = before_casts(weight), []
    while source.target is not unpack:
        if source.op != "call_function" or name_of(source) not in _VIEWS:
            return None
        source, views = source.args[0], [source, *views]
    if any(len(node.all_input_nodes) > 1 for node in views) or tensor_of(source) is None:
        return None
    # Taking the same views of an empty tensor tells where they lie, and whether a reshape copies.
    view = whole = torch.empty(sizes_of(source), device="meta")
    for node in views:
        view = node.target(view, *node.args[1:], **node.kwargs)
    start, rest = divmod(view.storage_offset(), whole.shape[1])
    is_rows = view.shape[1:] == whole.shape[1:] and view.is_contiguous() and len(view) and not rest
    if not is_rows or not shares_memory(view, whole) or before_casts(weight).meta.get("written"):
        return None
    return source, range(start, start + len(view))


@rule(aten.linear.default)
def linear_of_unpacked(node: fx.Node) -> fx.Node | None:
    """Code that reads a compressed module's `weight` itself still gets the packed kernel."""
    if (found := _unpacked_rows(argument(node, "weight"))) is None:
        return None
    source, rows = found
    return _packed_product(node, argument(source, "data"), argument(source, "layout"), rows)


@rule(aten.embedding.default)
def embedding_of_unpacked(node: fx.Node) -> fx.Node | None:
    table = argument(node, "weight")
    if table.target is not unpack or table.meta.get("written"):
        return None
    arguments = (argument(table, name) for name in ("data", "layout", "dtype"))
    return call(packed_embedding, argument(node, "indices"), *arguments)


@rule(aten.select.int)
def unpack_one_matrix(node: fx.Node) -> fx.Node | None:
    """`stack[3]` unpacks that matrix alone, and a linear layer then not even that."""
    stack, transposed = untransposed(argument(node, "self"))
    if stack.target is not unpack_stack or argument(node, "dim") % 3 or node.meta.get("written"):
        return None
    data = call(aten.select.int, argument(stack, "data"), 0, argument(node, "index"))
    matrix = call(unpack, data, argument(stack, "layout"), node.meta["val"].dtype)
    return call(aten.t.default, matrix) if transposed else matrix


def product_of_unpacked(node: fx.Node) -> fx.Node | None:
    product = as_stack_product(node)
    if product is None or product.stack.target is not unpack_stack or product.transposed:
        return None
    return _routed(product, argument(product.stack, "data"), argument(product.stack, "layout"))


def read_packed(gm: fx.GraphModule) -> None:
    """Moves the code that reads a compressed module's weights itself onto the packed kernels."""
    rules = [linear_of_unpacked, embedding_of_unpacked]
    if gm.graph.find_nodes(op="call_function", target=unpack_stack, sort=False):
        rules += [unpack_one_matrix, rule(*products_in(gm.graph))(product_of_unpacked)]
    rewrite(gm, rules, recompile=False)
