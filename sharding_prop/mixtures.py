"""Finds each mixture's routed layers, which are placed as one op that leaves a partial sum.

A rank keeps some of the experts (the factor `e`), or some hidden channels of each (`i`). Either way
its result is one term of the whole, up to and including the sum under the router's weights. Op by
op that cannot be seen: the activation between two layers is linear in nothing.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlathe.formats.cut import column_step, cut_packed
from fxlathe.formats.experts import packed_experts, unpack_stack
from fxlathe.formats.layout import PANEL_ROWS, Layout
from fxlathe.formats.linear import packed_embedding
from fxlathe.kernels.torch_private import size_hint
from fxlathe.passes.effects import Effects, is_random, name_of, op_of, written_by
from fxlathe.passes.experts import as_stack_product
from fxlathe.passes.products import rank_of, sizes_of
from fxlathe.passes.values import argument, tensor_of
from fxlathe.passes.weights import is_weight, parameters_of
from fxlathe.sharding_prop.rule import READS_SHAPE, Rule

aten = torch.ops.aten

_COPIES = {"to", "_to_copy", "contiguous", "clone", "detach", "alias"}
_SIZED = {"view", "reshape", "_unsafe_view"}
_TRANSPOSES = {"permute", "transpose", "mT"}
_VIEWS = _SIZED | _TRANSPOSES | {"squeeze", "unsqueeze"}
_ELEMENTWISE = _COPIES | {"gelu", "silu", "clamp"}
_SPLITS = {"chunk", "split", "split_with_sizes"}
_LINEAR = _COPIES | _VIEWS | {"flatten", "unflatten", "sum", "index", "index_select"}
_BILINEAR = {"mul", "bmm", "matmul"}
_BLANKS = {"empty_like", "new_empty", "zeros", "zeros_like", "new_zeros"}


class Product(NamedTuple):
    """A product with a stack: packed if it has a `layout`, and then on the rows' `ids`."""

    node: fx.Node
    x: fx.Node
    stack: fx.Node
    shape: tuple[int, ...]
    """Of the stack, or of the one that it stands for."""
    outputs_at: int = 1
    layout: Layout | None = None
    ids: Any = None
    views: tuple[fx.Node, ...] = ()
    """What lies between a dense stack and the product."""


def _wide(node: Any) -> list[Any]:
    return [size for size in sizes_of(node) if size != 1]


def _channels(node: Any) -> int:
    """The axis of a row's values, from the right: the last that has several."""
    return next((-at for at, size in enumerate(sizes_of(node)[::-1], 1) if size != 1), -1)


def _product(node: fx.Node) -> Product | None:
    if node.target is packed_experts:
        x, data, ids, text = (argument(node, name) for name in ("x", "data", "experts", "layout"))
        layout = Layout.parse(text)
        shape = sizes_of(data)[0], layout.rows, layout.cols
        return Product(node, x, data, shape, 1, layout, ids) if is_weight(data) else None
    found = as_stack_product(node) if node.op == "call_function" else None
    if found is None or found.stack.target is unpack_stack or found.contraction.added is not None:
        return None
    product, views = found.contraction, list[fx.Node]()
    made, summed = product.weight_axes[-2:][:: -1 if product.stack_is_transposed() else 1]
    last = product.out_axes[_channels(node)], product.x_axes[_channels(product.x)]
    # Without a router it is a batched product, which has rules of its own.
    if last != (made, summed) or (found.picks is None and product.ends is None):
        return None
    view = product.weight
    while view is not found.stack:
        views, view = [*views, view], view.args[0]
    shape = sizes_of(found.stack)
    return Product(node, product.x, found.stack, shape, 1 + found.transposed, views=tuple(views))


def _readers(node: fx.Node) -> set[fx.Node]:
    return {user for user in node.users if name_of(user) not in READS_SHAPE}


def _piece(node: Any) -> tuple[fx.Node, int, int] | None:
    """The source, the first channel and the step, if a node takes some channels of each row."""
    is_item = node.target is operator.getitem and op_of(node.args[0]) in _SPLITS
    if not is_item and node.target is not aten.slice.Tensor:
        return None
    taker = node.args[0] if is_item else node
    source, axis = taker.args[0], _channels(taker.args[0])
    if len(taker.all_input_nodes) > 1 or (argument(taker, "dim") - axis) % len(sizes_of(source)):
        return None
    if type(width := sizes_of(source)[axis]) is not int or sizes_of(node)[axis] < 2:
        return None
    if is_item:
        return source, sum(each.shape[axis] for each in taker.meta["val"][: node.args[1]]), 1
    taken = range(width)[slice(*(argument(node, name) for name in ("start", "end", "step")))]
    return source, taken.start, taken.step


def _row_sources(node: Any) -> list[fx.Node]:
    """The inputs whose rows and channels a node keeps in their order."""
    op = op_of(node)
    if tensor_of(node) is None or written_by(node) or is_random(node):
        return []
    if piece := _piece(node):
        return [piece[0]]
    if op and (op in _ELEMENTWISE or torch.Tag.pointwise in node.target.tags):
        return [each for each in node.all_input_nodes if sizes_of(each) == sizes_of(node)]
    if op not in _VIEWS or _wide(node)[-1:] != _wide(node.args[0])[-1:]:
        return []
    # Which axes a transposition moves shows on a tensor whose sizes are their numbers.
    numbers = [1 if size == 1 else at + 2 for at, size in enumerate(sizes_of(node.args[0]))]
    if op in _TRANSPOSES:
        numbers = node.target(torch.empty(numbers, device="meta"), *node.args[1:]).shape
    return [node.args[0]] if (wide := [n for n in numbers if n > 1]) == sorted(wide) else []


def _same(one: Any, other: Any) -> bool:
    """Whether two arguments are computed alike."""
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if one is other or not (isinstance(one, fx.Node) and isinstance(other, fx.Node)):
        return bool(one == other)
    alike = bool(op_of(one)) and one.target is other.target and not is_random(one)
    return alike and one.kwargs == other.kwargs and _same(one.args, other.args)


def _is_bias(node: Any, rows: fx.Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs or node.args[0] is not rows:
        return False
    added, before, after = node.args[1], rows.meta["val"], node.meta["val"]
    fits = sizes_of(rows) == sizes_of(node) and before.dtype == after.dtype
    is_lookup = getattr(added, "target", None) in (aten.index.Tensor, packed_embedding)
    return fits and is_lookup and any(map(is_weight, added.all_input_nodes))


def _next_in_sum(rows: fx.Node) -> list[fx.Node]:
    """The node that takes a term of a sum on as one, after the blank that it fills, if any."""
    blanks = {user for user in _readers(rows) if op_of(user) in _BLANKS}
    if len(users := _readers(rows) - blanks) != 1:
        return []
    node: Any = users.pop()
    op, value = op_of(node), tensor_of(node)
    # A term can overflow float16 where the sum does not.
    narrows = value is not None and value.dtype == torch.float16 != rows.meta["val"].dtype
    if value is None or not value.is_floating_point() or narrows or node.args.count(rows) != 1:
        return []
    if op.rstrip("_") in ("index_copy", "index_add") and node.args[3:] == (rows,):
        blank = node.args[0]
        fits = op_of(blank) in _BLANKS and _readers(blank) == {node} and blanks <= {blank}
        return [blank, node] if fits else []
    is_linear = op in _BILINEAR or (op in _LINEAR and node.args[0] is rows)
    return [node] if (is_linear or _is_bias(node, rows)) and not blanks else []


@dataclasses.dataclass(frozen=True)
class Mixture:
    last: Product
    """The layer whose inputs are the hidden channels."""
    firsts: list[Product]
    """Those that make the hidden channels."""
    hidden: set[fx.Node]
    """All from those up to `last`."""
    summing: list[fx.Node]
    """All after `last`."""

    @property
    def result(self) -> fx.Node:
        return (self.summing or [self.last.node])[-1]

    @property
    def picks(self) -> int:
        """The rows of each product, in the traced example."""
        last = self.last
        return size_hint(last.node.meta["val"].numel()) // last.shape[last.outputs_at]

    @functools.cached_property
    def products(self) -> dict[fx.Node, Product]:
        return {each.node: each for each in (self.last, *self.firsts)}

    @functools.cached_property
    def nodes(self) -> set[fx.Node]:
        views = (view for each in self.products.values() for view in each.views)
        return {self.last.node, *self.hidden, *self.summing, *views}

    @functools.cached_property
    def operands(self) -> list[fx.Node]:
        """Each product's stack, and then the other tensors that it reads."""
        stacks = [each.stack for each in self.products.values()]
        read = (source for node in sorted(self.nodes) for source in node.all_input_nodes)
        others = (x for x in dict.fromkeys(read) if x not in self.nodes and x not in stacks)
        return [*stacks, *(x for x in others if tensor_of(x) is not None)]

    @property
    def rule(self) -> Rule:
        last, terms = self.last, []
        for each in self.products.values():
            terms.append("ei1" if (each.outputs_at == 1) != (each is last) else "e1i")
        terms += ["1" * len(sizes_of(each)) for each in self.operands[len(terms) :]]
        # Only the kernel passes over the rows of experts that it does not have.
        routed_alike = all(
            each.layout
            and _same(each.ids, last.ids)
            and each.shape[0] == last.shape[0]
            and sizes_of(each.node)[:-1] == sizes_of(last.node)[:-1]
            for each in self.products.values()
        )
        starts = (piece[1] for piece in map(_piece, self.hidden) if piece)
        streams = any(each.layout and each.layout.spec.stream_group for each in self.firsts)
        on_panels = not streams or all(start % PANEL_ROWS == 0 for start in starts)
        return Rule(
            f"{','.join(terms)}->{'1' * len(sizes_of(self.result))}",
            summed="ei",
            whole="e" * (not routed_alike) + "i" * (not on_panels),
            units={"i": column_step(last.layout) if last.layout else PANEL_ROWS},
        )

    def local(
        self, graph: fx.Graph, given: Callable[[fx.Node], Any], spans: Mapping[str, range]
    ) -> fx.Node:
        """Builds one rank's term, from the whole of each operand."""
        experts, adds = spans.get("e"), not any(span.start for span in spans.values())

        def call(op: Any, *args: Any) -> fx.Node:
            return graph.call_function(op, args)

        def cut(x: fx.Node, axis: int, part: range | None) -> fx.Node:
            return x if part is None else call(aten.slice.Tensor, x, axis, part.start, part.stop)

        @functools.cache
        def own_ids() -> fx.Node:
            return call(aten.sub.Tensor, given(self.last.ids), spans["e"].start)

        def product(each: Product, rows: range | None, columns: range | None) -> fx.Node:
            x = made(each.x, columns) if each is self.last else given(each.x)
            if (layout := each.layout) is None:
                stack = cut(given(each.stack), each.outputs_at, rows)
                new = {each.x: x, each.stack: cut(stack, 3 - each.outputs_at, columns)}
                for old in (*each.views[::-1], each.node):
                    new[old] = graph.node_copy(old, lambda n: new.get(n) or given(n))
                return new[each.node]
            data, ids = given(each.stack), own_ids() if experts else given(each.ids)
            if spans:
                rows, columns = rows or range(layout.rows), columns or range(layout.cols)
                corners = rows.start, rows.stop, columns.start, columns.stop
                data = call(cut_packed, cut(data, 0, experts), str(layout), *corners)
                layout = dataclasses.replace(layout, rows=len(rows), cols=len(columns))
            return call(packed_experts, x, data, ids, str(layout))

        @functools.cache
        def made(node: Any, part: range | None) -> fx.Node:
            """Only a `part` of the channels, or all."""
            if node not in self.nodes:
                return cut(given(node), _channels(node) if part else 0, part)
            if node is self.last.node:
                return product(self.last, None, spans.get("i"))
            if node in self.products:
                return product(self.products[node], part, None)
            if not adds and node in self.summing and node.target is aten.add.Tensor:
                return made(node.args[0], None)
            if part is None:
                return graph.node_copy(node, lambda source: made(source, None))
            axis = _channels(node)
            if piece := _piece(node):
                source, start, step = piece
                skip, first = start % step, start - start % step + part.start * step
                stop = min(first + len(part) * step, sizes_of(source)[axis])
                x = made(source, range(first, stop))
                return call(aten.slice.Tensor, x, axis, skip, 2**63 - 1, step) if step > 1 else x
            if op_of(node) in _SIZED:
                sizes = [*fx.map_arg(node.args[1], given)]
                sizes[axis] = len(part)
                return call(aten.reshape.default, made(node.args[0], part), sizes)
            if op_of(node) in _VIEWS:
                return graph.node_copy(node, lambda source: made(source, part))

            def operand(x: fx.Node) -> fx.Node:
                has_channels = (rank_of(x) or 0) >= -axis and sizes_of(x)[axis] != 1
                return made(x, part if has_channels else None)

            return graph.node_copy(node, operand)

        return made(self.result, None)


def find_mixtures(graph: fx.Graph) -> list[Mixture]:
    products = {node: found for node in graph.nodes if (found := _product(node))}
    if not products:
        return []
    effects, claimed, mixtures = Effects(graph), set[fx.Node](), list[Mixture]()
    inputs = graph.find_nodes(op="placeholder")
    placed = {node.meta.get("source") for node in inputs if node.meta.get("placements")}
    products = {n: p for n, p in products.items() if placed.isdisjoint(parameters_of(p.stack))}

    @functools.cache
    def behind(node: fx.Node) -> frozenset[fx.Node]:
        """The nodes that lead row by row from products to `node`."""
        if node in products:
            return frozenset({node})
        found = frozenset[fx.Node]().union(*map(behind, _row_sources(node)))
        split = node.all_input_nodes if node.target is operator.getitem else []
        return found and found.union([node], split)

    def is_closed(mixture: Mixture) -> bool:
        """Whether it can all run where its result stands, with nothing else reading its parts."""
        start, end = (effects.position[n] for n in (min(mixture.nodes), mixture.result))
        if any(effects.written_in(x, start, end) for x in mixture.operands):
            return False
        private = all(_readers(n) <= mixture.nodes for n in mixture.nodes - {mixture.result})
        free = claimed.isdisjoint(mixture.nodes) and not mixture.result.meta.get("written")
        writes = any(node.meta.get("written") for node in mixture.hidden)
        return private and free and not writes and not effects.switched_in(start, end)

    for last in reversed(products.values()):
        tails = [list[fx.Node]()]
        while more := _next_in_sum((tails[-1] or [last.node])[-1]):
            tails.append(tails[-1] + more)
        firsts = [products[node] for node in sorted(behind(last.x)) if node in products]
        candidates = (
            Mixture(last, *before, tail)
            for before in ((firsts, set(behind(last.x))), ([], set()))
            for tail in reversed(tails)
        )
        if mixture := next(filter(is_closed, candidates), None):
            mixtures.append(mixture)
            claimed |= mixture.nodes
    return mixtures
