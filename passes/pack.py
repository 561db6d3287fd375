"""Rules that move linear layers onto packed weights.

`linear(x, w, b)` becomes `packed_linear(x, pack(w, layout), b, layout)`. No weight is touched:
`pack` is a node like any other, which the backend evaluates once.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxlathe.formats.experts import unpack_stack
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding, packed_linear, unpack
from fxlathe.formats.pack import pack
from fxlathe.kernels.torch_private import shares_memory
from fxlathe.passes.convolutions import CONVOLUTIONS, read_convolution
from fxlathe.passes.driver import Declined, rewrite, rule
from fxlathe.passes.effects import name_of
from fxlathe.passes.experts import as_stack_product, products_in
from fxlathe.passes.fusion.rowwise import ACTIVATION_OPS
from fxlathe.passes.linears import NOT_A_LAYER, as_linear
from fxlathe.passes.products import call, sizes_of
from fxlathe.passes.spellings import in_type_of
from fxlathe.passes.strides import defer_copies
from fxlathe.passes.values import Values, argument, callable_of, tensor_of
from fxlathe.passes.weights import (
    FLOATS,
    VIEWS,
    before_casts,
    is_weight,
    parameters_of,
    untransposed,
)

aten = torch.ops.aten

_RESHAPES = {"reshape", "view", "unsqueeze"}
_VIEWS = VIEWS | {"reshape", "view"}
_WRITTEN = Declined("the model writes to the weight as it runs")

ChooseFormat = Callable[[tuple[str, ...]], str | Declined | None]
"""The format for a weight made from the named parameters. None keeps it dense, with no record."""


def pack_weights(gm: fx.GraphModule, choose: ChooseFormat, *, rotate: bool = True) -> None:
    """Packs a normalised graph's linear layers and stacks in place. The caller recompiles it."""

    def packed(weight: fx.Node, transposed: bool = False) -> fx.Node | Declined | None:
        if not isinstance(format := choose(parameters_of(weight)), str):
            return format
        if (dtype := weight.meta["val"].dtype) not in FLOATS:
            return Declined(f"no format holds a weight of {dtype}")
        if 0 in (sizes := sizes_of(weight)):
            return Declined("the weight is empty")
        rows, cols = sizes[:-3:-1] if transposed else sizes[-2:]
        weight = call(aten.transpose.int, weight, 1, 2) if transposed else before_casts(weight)
        return call(pack, weight, str(Layout.choose(format, rows, cols, rotate)))

    @rule(*products_in(gm.graph), name="pack")
    def pack_stack(node: fx.Node) -> fx.Node | Declined | None:
        if (product := as_stack_product(node)) is None or product.stack.target is unpack_stack:
            return None
        data = packed(product.stack, product.transposed)
        return product.on_packed(data, data.args[1]) if isinstance(data, fx.Node) else data

    @rule(aten.linear.default, name="pack")
    def pack_linear(node: fx.Node) -> fx.Node | Declined | None:
        if (linear := as_linear(node)) is None:
            return _WRITTEN if argument(node, "weight").meta.get("written") else NOT_A_LAYER
        if not isinstance(data := packed(linear.weight), fx.Node):
            return data
        return _on_packed(node, data, data.args[1], range(linear.out_features))

    def pack_filters(weight: fx.Node) -> tuple[Any, Any] | Declined | None:
        matrix = call(aten.reshape.default, before_casts(weight), [sizes_of(weight)[0], -1])
        data = packed(Values.of(gm.graph).describe(matrix))
        return (data, data.args[1]) if isinstance(data, fx.Node) else data

    for each in (pack_stack, pack_linear, packed_lookup):
        rewrite(gm, [each], recompile=False)
    _move_convolutions(gm, pack_filters)


def read_packed(gm: fx.GraphModule) -> None:
    """Moves the code that reads a compressed module's weights itself onto the packed kernels."""
    rules = [linear_of_unpacked, packed_lookup, rows_of_unpacked]
    if gm.graph.find_nodes(op="call_function", target=unpack_stack, sort=False):
        rules += [unpack_one_matrix, rule(*products_in(gm.graph))(product_of_unpacked)]
    rewrite(gm, rules, recompile=False)
    _move_convolutions(gm, _unpacked_filters)


def _move_convolutions(
    gm: fx.GraphModule, source: Callable[[fx.Node], tuple[Any, Any] | Declined | None]
) -> None:
    """`source` gives the packed data and the layout that stand for a convolution's weight."""

    @rule(*CONVOLUTIONS, name="pack")
    def pack_convolution(node: fx.Node) -> fx.Node | Declined | None:
        found = read_convolution(node.target, node.args, node.kwargs)
        if found is None or not is_weight(found.weight):
            return None
        if reason := found.why_dense():
            return Declined(reason)
        if not isinstance(packed := source(found.weight), tuple):
            return packed
        data, layout = packed
        found = dataclasses.replace(found, x=in_type_of(node, found.x))
        y: fx.Node = found.with_linear(lambda x: call(packed_linear, x, data, found.bias, layout))
        return y

    if rewrite(gm, [pack_convolution], recompile=False):
        defer_copies(gm.graph)
        rewrite(gm, [activate_before_permuting], recompile=False)


@rule(*ACTIVATION_OPS)
def activate_before_permuting(node: fx.Node) -> fx.Node | None:
    """Puts a convolution's activation next to its product, which can then take it in."""
    moved: Any = node.args[0]
    if moved.target is not aten.permute.default or len(moved.users) > 1:
        return None
    y = node.graph.call_function(callable_of(node), (moved.args[0], *node.args[1:]), node.kwargs)
    return call(aten.permute.default, y, moved.args[1])


def _unpacked_filters(weight: fx.Node) -> tuple[Any, Any] | None:
    source = before_casts(weight)
    while source.op == "call_function" and name_of(source) in _RESHAPES:
        source = source.args[0]
    if source.target is not unpack or sizes_of(source)[0] != sizes_of(weight)[0]:
        return None
    return argument(source, "data"), argument(source, "layout")


def _on_packed(node: fx.Node, data: Any, layout: Any, rows: range) -> fx.Node:
    """The linear layer `node`, with `rows` of a packed weight in place of its own."""
    x: fx.Node = argument(node, "input")
    bias = argument(node, "bias")
    whole = len(rows) == Layout.parse(layout).rows
    if whole and (bias is None or sizes_of(bias) == (len(rows),)):
        return call(packed_linear, x, data, bias, layout)
    y = call(packed_linear, x, data, None, layout)
    if not whole:
        y = call(aten.contiguous.default, call(aten.slice.Tensor, y, -1, rows[0], rows.stop))
    return y if bias is None else call(aten.add.Tensor, y, bias)


@rule(aten.embedding.default)
def packed_lookup(node: fx.Node) -> fx.Node | None:
    """An embedding reads a compressed module's table, or the packed copy of a tied head."""
    ids: fx.Node = argument(node, "indices")
    table = argument(node, "weight")
    head = next((user for user in table.users if user.target is pack), None)
    if table.target is unpack and not table.meta.get("written"):
        data, layout = argument(table, "data"), argument(table, "layout")
    elif head is not None and parameters_of(table):
        # The head's node comes later in the graph. Folding merges the two.
        data, layout = call(pack, *head.args), head.args[1]
    else:
        return None
    return call(packed_embedding, ids, data, layout, table.meta["val"].dtype)


@rule(aten.index.Tensor, aten.index_select.default)
def rows_of_unpacked(node: Any) -> fx.Node | None:
    """`table[ids]` is a lookup too, and unpacks only those rows."""
    table, *rest = node.args
    if table.target is not unpack or table.meta.get("written") or tensor_of(node) is None:
        return None
    wraps = node.target is aten.index.Tensor
    ids, *others = rest[0] if wraps else [rest[1]]
    if others or getattr(tensor_of(ids), "dtype", None) not in (torch.int32, torch.int64):
        return None
    if wraps:
        from_end = call(aten.add.Tensor, ids, sizes_of(table)[0])
        ids = call(aten.where.self, call(aten.lt.Scalar, ids, 0), from_end, ids)
    elif rest[0] % 2 or not sizes_of(ids):
        return None
    rows: fx.Node = call(packed_embedding, ids, *table.args)
    return rows


@rule(aten.linear.default)
def linear_of_unpacked(node: fx.Node) -> fx.Node | None:
    """For a weight that is a view of whole rows of an unpacked one."""
    source, views = before_casts(argument(node, "weight")), list[fx.Node]()
    while source.op == "call_function" and name_of(source) in _VIEWS:
        source, views = source.args[0], [source, *views]
    if any(len(each.all_input_nodes) > 1 for each in views):
        return None
    if source.target is not unpack or source.meta.get("written") or tensor_of(source) is None:
        return None
    # Taking the same views of an empty tensor tells where they lie, and whether a reshape copies.
    view = whole = torch.empty(sizes_of(source), device="meta")
    for each in views:
        view = callable_of(each)(view, *each.args[1:], **each.kwargs)
    start, rest = divmod(int(view.storage_offset()), whole.shape[1])
    is_rows = view.shape[1:] == whole.shape[1:] and view.is_contiguous() and len(view) and not rest
    if not is_rows or not shares_memory(view, whole):
        return None
    rows = range(start, start + len(view))
    return _on_packed(node, argument(source, "data"), argument(source, "layout"), rows)


@rule(aten.select.int)
def unpack_one_matrix(node: fx.Node) -> fx.Node | None:
    """`stack[3]` unpacks that matrix alone, and a linear layer then not even that."""
    stack, transposed = untransposed(argument(node, "self"))
    if stack.target is not unpack_stack or argument(node, "dim") % 3 or node.meta.get("written"):
        return None
    data: fx.Node = call(aten.select.int, argument(stack, "data"), 0, argument(node, "index"))
    matrix = call(unpack, data, argument(stack, "layout"), node.meta["val"].dtype)
    return call(aten.t.default, matrix) if transposed else matrix


def product_of_unpacked(node: fx.Node) -> fx.Node | None:
    product = as_stack_product(node)
    if product is None or product.stack.target is not unpack_stack or product.transposed:
        return None
    return product.on_packed(argument(product.stack, "data"), argument(product.stack, "layout"))
