"""Splits linear layers: input pieces are summed, and output pieces concatenated."""

import functools
import math
from collections.abc import Callable

import torch
from torch import fx

from fxlathe.formats.cut import column_step, cut_layout, cut_packed
from fxlathe.formats.layout import PANEL_ROWS, Layout
from fxlathe.formats.linear import packed_linear
from fxlathe.kernels.hadamard import hadamard
from fxlathe.passes.cuts import Cuts, NameFilter, chosen_by
from fxlathe.passes.driver import Declined, Rule, rewrite, rule
from fxlathe.passes.graphs import WHOLE, AnyGraph
from fxlathe.passes.linears import LINEAR_OPS, NOT_A_LAYER, Linear, as_linear, find_linears
from fxlathe.passes.normalise import normalised
from fxlathe.passes.pieces import CUT, JOIN, marked, path_to_input
from fxlathe.passes.values import argument, shape_of, tensor_of

aten = torch.ops.aten

Units = Callable[[Linear], tuple[int, int]]
"""What the output and the input cuts of a layer that is not yet packed must be multiples of."""


def split_linear(
    gm: AnyGraph,
    out_target_split_size: int = 1,
    out_max_splits: int = 1,
    in_target_split_size: int = 1,
    in_max_splits: int = 1,
    fqn_filter: NameFilter = None,
) -> fx.GraphModule:
    """A copy of `gm` whose linear layers are split along their output and input features.

    Each dimension has `min(max(features // target_split_size, 1), max_splits)` pieces, or as many
    as its quantisation groups and Hadamard blocks allow. `fqn_filter` picks layers: globs on the
    name of the module or its weight, or a function of the module's name.
    """
    cuts = Cuts(out_target_split_size, out_max_splits, in_target_split_size, in_max_splits)
    copy = normalised(gm, recompile=False)
    linears = find_linears(copy)
    names = [(linear.module or linear.name, *linear.parameters) for linear in linears]
    chosen = chosen_by(fqn_filter, names)
    only = {linear.node for linear, wanted in zip(linears, chosen, strict=True) if wanted}
    rewrite(copy, [split_rule(only=None if fqn_filter is None else only, **vars(cuts))])
    return copy


def split_rule(
    *, units: Units | None = None, only: set[fx.Node] | None = None, **sizes: int
) -> Rule:
    """The rule behind `split_linear`, with the same sizes, for one normalised graph."""
    cuts = Cuts(**sizes)
    pieces: set[fx.Node] = set()

    @rule(*LINEAR_OPS, name="split_linear")
    def split(node: fx.Node) -> fx.Node | Declined | None:
        if node in pieces or (only is not None and node not in only):
            return None
        if (linear := as_linear(node)) is None:
            return NOT_A_LAYER
        if len(cuts.rows(linear.out_features)) * len(cuts.columns(linear.in_features)) == 1:
            return None
        row_unit, column_unit = _units(linear, units)
        rows = cuts.rows(linear.out_features, row_unit)
        columns = cuts.columns(linear.in_features, column_unit)
        if len(rows) * len(columns) == 1:
            return Declined(
                f"{linear.out_features} x {linear.in_features} features leave no room for a cut "
                f"on multiples of {row_unit} x {column_unit}"
            )
        node.meta[WHOLE] = linear.whole_shape
        return _split(linear, rows, columns, pieces)

    return split


def _units(linear: Linear, units: Units | None) -> tuple[int, int]:
    if linear.layout is not None:
        row_unit, column_unit = PANEL_ROWS, column_step(Layout.parse(linear.layout))
    else:
        row_unit, column_unit = units(linear) if units else (1, 1)
    if x := next((x for x in path_to_input(linear.input) if x.target is hadamard), None):
        block = argument(x, "block")
        # One block, or overlapping ones, mix all columns: there is no boundary to prefer.
        if block < x.meta.get("width", linear.in_features) and linear.in_features % block == 0:
            column_unit = math.lcm(column_unit, block)
    return row_unit, column_unit


def _split(
    linear: Linear, rows: list[range], columns: list[range], pieces: set[fx.Node]
) -> fx.Node:
    graph = linear.node.graph
    cut, join = functools.partial(marked, graph, CUT), functools.partial(marked, graph, JOIN)
    value = tensor_of(linear.node if linear.layout else linear.weight)
    dtype = torch.float32 if value is None else value.dtype
    widen = len(columns) > 1 and dtype in (torch.float16, torch.bfloat16)

    def wide(node: fx.Node) -> fx.Node:
        return cut(aten.to.dtype, node, torch.float32) if widen else node

    def part(node: fx.Node, dim: int, span: range, spans: list[range]) -> fx.Node:
        return cut(aten.slice.Tensor, node, dim, span.start, span.stop) if spans[1:] else node

    @functools.cache
    def band(out: range) -> fx.Node:
        return part(linear.weight, 0, out, rows)

    def product(x: fx.Node, out: range, span: range, bias: fx.Node | None) -> fx.Node:
        if linear.layout is None:
            weight = wide(part(band(out), 1, span, columns))
            piece = graph.call_function(aten.linear.default, (x, weight, bias))
        else:
            corners = (out.start, out.stop, span.start, span.stop)
            layout = str(cut_layout(Layout.parse(linear.layout), *corners))
            data = cut(cut_packed, linear.weight, linear.layout, *corners)
            piece = graph.call_function(packed_linear, (x, data, bias, layout))
        pieces.add(piece)
        return piece

    whole_input = wide(linear.input)
    inputs = [part(whole_input, -1, span, columns) for span in columns]
    bias = tensor_of(linear.bias)
    per_feature = bias is not None and shape_of(bias) == (linear.out_features,)
    outputs = []
    for out in rows:
        added = wide(part(linear.bias, 0, out, rows)) if linear.bias and per_feature else None
        total = product(inputs[0], out, columns[0], added)
        for x, span in zip(inputs[1:], columns[1:], strict=True):
            total = join(aten.add.Tensor, total, product(x, out, span, None))
        outputs.append(total)
    result = join(aten.cat.default, outputs, -1) if len(outputs) > 1 else outputs[0]
    if linear.bias is not None and not per_feature:
        result = join(aten.add.Tensor, result, linear.bias)
    return join(aten.to.dtype, result, dtype) if widen else result
