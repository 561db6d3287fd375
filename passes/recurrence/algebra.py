"""Writes what a loop computes as a sum of products, and builds the factors that hold no state.

A factor is built on the variables that it truly depends on. A value that was expanded before a
pointwise op, or repeated for the heads that share it, is thus computed once.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlathe.passes.driver import Declined
from fxlathe.passes.effects import is_number, must_run, name_of, op_of
from fxlathe.passes.fusion.nodes import is_float, require
from fxlathe.passes.recurrence import indices
from fxlathe.passes.recurrence.editor import Editor, reached
from fxlathe.passes.recurrence.indices import TOKEN, Digit, Index, broadcast, sizes_of
from fxlathe.passes.values import argument

aten = torch.ops.aten

SUMMED = "summed"
"""The variable over which a read of the state sums."""

_PRODUCTS = frozenset({"mul", "neg", "sum", "matmul", "bmm", "mm", "einsum"})
_DEPTH = 12  # Of the ops that a factor is looked into. Beyond them lies the rest of the model.

Grains = dict[str, int]
"""For each variable that a value depends on, how many of its neighbouring values share one."""


@dataclasses.dataclass(eq=False)
class Factor:
    value: Any
    """A node, or a number."""
    index: Index = ()
    parts: Sequence["Factor"] = ()
    """The operands of a pointwise op, a product or a sum."""
    bound: str | None = None
    """The variable of a sum."""

    @functools.cached_property
    def grains(self) -> Grains:
        if not self.parts:
            return _grains(self.index)
        return {name: step for name, step in grains_of(self.parts).items() if name != self.bound}

    @property
    def is_product(self) -> bool:
        op = op_of(self.value) if self.parts and not self.bound else ""
        return op in _PRODUCTS or (op == "div" and bool(_as_product(self.value)))


def _as_product(node: fx.Node) -> tuple[Any, Any] | None:
    """The two factors of a product, a negation, or a division by a number."""
    op, (first, *rest) = op_of(node), node.args
    if op == "div" and isinstance(rest[0], int | float) and rest[0] and not node.kwargs:
        return first, 1 / rest[0]
    return (first, -1) if op == "neg" else (first, rest[0]) if op == "mul" else None


def _grains(index: Index) -> Grains:
    return _common((digit.variable, digit.step) for axis in index for digit in axis)


def _common(pairs: Iterable[tuple[str, int]]) -> Grains:
    grains: Grains = {}
    for variable, step in pairs:
        grains[variable] = math.gcd(grains.get(variable, 0), step)
    return grains


def grains_of(factors: Iterable[Factor]) -> Grains:
    return _common(pair for factor in factors for pair in factor.grains.items())


class Term(NamedTuple):
    factors: tuple[Factor, ...] = ()
    state: Index | None = None
    """The element of the state that the factors multiply."""
    summed: bool = False


class Loop:
    """The nodes between a `carry_in` and its `carry_out`."""

    def __init__(self, editor: Editor, start: fx.Node, end: fx.Node) -> None:
        self.editor, self.start, self.end = editor, start, end
        self.state: Any = start.args[0]
        self.new: Any = argument(end, "new")
        self.tokens = argument(end, "tokens")
        self.dependent = reached(start, lambda node: (x for x in node.users if not is_number(x)))
        self.extents = {TOKEN: sizes_of(start)[0]}
        self._factors: dict[Any, Factor] = {}

    def index(self, node: fx.Node, *variables: str) -> Index:
        """The element of a node whose elements are in the order of `variables`."""
        axes = (indices.whole(name, self.extents[name]) for name in variables)
        found = indices.regrouped(axes, sizes_of(node))
        if found is None:
            raise Declined(f"{node} does not have a value for each of {', '.join(variables)}")
        return found

    def is_steady(self, node: fx.Node) -> bool:
        return not any(map(self.editor.writers, (node, *node.all_input_nodes)))

    def unmoved(self, node: Any, index: Index) -> indices.Element:
        while self.is_steady(node) and (found := indices.moved(node, index)):
            node, index = found
        return node, index

    def factor(self, value: Any, index: Index, depth: int = 0) -> Factor:
        if not isinstance(value, fx.Node):
            return Factor(value)
        require(not is_number(value), f"it computes with the size {value}")
        node, index = self.unmoved(value, index)
        key = node, tuple(indices.digits_of(index))
        if key not in self._factors:
            self._factors[key] = Factor(node, index, *self._parts(node, index, depth + 1))
        return self._factors[key]

    def _parts(self, node: fx.Node, index: Index, depth: int) -> tuple[list[Factor], str | None]:
        is_open = op_of(node) and self.is_steady(node) and not must_run(node) and depth <= _DEPTH
        if not (is_open and all(map(is_float, (node, *node.all_input_nodes)))):
            return [], None
        if torch.Tag.pointwise in node.target.tags:  # type: ignore[union-attr]
            if any(isinstance(x, fx.Node) for x in node.kwargs.values()):
                return [], None
            operands = _as_product(node) or node.args
            return [self.factor(x, broadcast(index, sizes_of(x)), depth) for x in operands], None
        elements, size = indices.contracted(node, index, bound := node.name) or ([], 1)
        if size != 1 and (len(elements) > 1 or indices.spelled([size]) == [-1]):
            return [], None
        self.extents[bound] = size
        parts = [self.factor(*element, depth) for element in elements]
        if size == 1:
            return parts, None
        return (parts, bound) if parts[0].grains.get(bound) == 1 else ([], None)

    def terms(self, node: Any, index: Index, state: fx.Node) -> list[Term]:
        """An element of a node as a sum of terms, each linear in `state` or free of it."""
        if node not in self.dependent:
            return [Term((self.factor(node, index),))]
        require(self.is_steady(node), f"{node} is written to in place")
        if node is state:
            return [Term(state=tuple(tuple(indices.digits_of([axis])) for axis in index))]
        if found := indices.moved(node, index):
            return self.terms(*found, state)
        if contraction := indices.contracted(node, index, SUMMED):
            elements, size = contraction
            terms = functools.reduce(_times, (self.terms(*each, state) for each in elements))
            if size == 1:
                return terms
            once = all(term.state is not None and not term.summed for term in terms)
            require(once, f"{node} sums more than a read of the state")
            require(self.extents.setdefault(SUMMED, size) == size, "it sums along two axes")
            return [term._replace(summed=True) for term in terms]
        factors = _as_product(node)
        op, operands = ("mul", factors) if factors else (op_of(node), node.args)
        linear = op in ("add", "sub", "mul") and len(operands) == 2 and not node.kwargs
        require(linear, f"its state goes through {name_of(node)}, which is not linear")
        a, b = (self.terms(x, broadcast(index, sizes_of(x)), state) for x in operands)
        if op == "mul":
            return _times(a, b)
        return a + (_times(b, [Term((Factor(-1),))]) if op == "sub" else b)

    def build(self, factors: Sequence[Factor], *variables: str, shared: str = "") -> fx.Node:
        """The product in float32, with an axis for each variable: of size 1 if it is not used.

        Along `shared` it has one value for all the neighbours that share it.
        """
        grains = grains_of(factors)
        unknown = grains.keys() - {*variables}
        require(not unknown, f"one of its factors also varies with the {' and '.join(unknown)}")
        return self._product(
            factors, {x: grains.get(x, 1) if x == shared else 1 for x in variables}
        )

    def _product(self, factors: Sequence[Factor], layout: Grains) -> fx.Node:
        scale = math.prod(x.value for x in factors if not isinstance(x.value, fx.Node))
        nodes = [self._built(x, layout) for x in factors if isinstance(x.value, fx.Node)]
        if not nodes:
            shape = [1] * len(layout)
            return self.editor.call(
                aten.new_full.default, self.state, shape, scale, dtype=torch.float32
            )
        first, *rest = sorted(nodes, key=lambda node: math.prod(sizes_of(node)))
        times = functools.partial(self.editor.call, aten.mul.Tensor)
        return functools.reduce(times, rest, first if scale == 1 else times(first, scale))

    def _built(self, factor: Factor, layout: Grains) -> Any:
        call, node = self.editor.call, factor.value
        if not isinstance(node, fx.Node):
            return node
        if factor.grains == _grains(factor.index):
            return self._arranged(factor, layout)
        for axis, (variable, grain) in enumerate(layout.items()):
            if (own := factor.grains.get(variable, grain)) > grain:
                shared = self._built(factor, layout | {variable: own})
                return call(aten.repeat_interleave.self_int, shared, own // grain, axis)
        if factor.is_product:
            return self._product(factor.parts, layout)
        if not factor.bound:
            return call(node.target, *(self._built(x, layout) for x in factor.parts), **node.kwargs)
        # In the place of an unused last axis, so that a norm keeps the form that fusion knows.
        spare = list(layout)[-1] not in factor.grains
        inner = dict(list(layout.items())[: -1 if spare else None]) | {factor.bound: 1}
        return call(aten.sum.dim_IntList, self._product(factor.parts, inner), [-1], spare)

    def _arranged(self, factor: Factor, layout: Grains) -> fx.Node:
        editor, digits = self.editor, indices.digits_of(factor.index)
        wanted: list[Digit] = []
        sizes = []
        for variable, grain in layout.items():
            own = sorted((digit for digit in digits if digit.variable == variable), reverse=True)
            top = self.extents[variable]
            sizes.append(top // grain if own else 1)
            for digit in [*own, Digit(variable, grain, 1)] if own else ():
                end = digit.step * digit.size
                require(top % end == 0, f"{factor.value} is cut in two ways")
                wanted += [
                    each for each in (Digit(variable, end, top // end), digit) if each.size > 1
                ]
                top = digit.step
        x = editor.cast(factor.value, torch.float32)
        order = [digits.index(digit) for digit in wanted if digit in digits]
        if order != sorted(order):
            x = editor.call(
                aten.permute.default, editor.reshaped(x, [d.size for d in digits]), order
            )
        if len(wanted) > len(digits):
            x = editor.reshaped(x, [digit.size if digit in digits else 1 for digit in wanted])
            x = editor.call(aten.expand.default, x, indices.spelled(d.size for d in wanted))
        return editor.reshaped(x, sizes)

    def close(self, old: fx.Node, op: Any, *args: Any, finish: Any = lambda y: y) -> None:
        """Puts `finish(op(state, *args))` in the place of `old`, the one way out of the loop."""
        operands = [x for x in args if isinstance(x, fx.Node)]
        users = [user for user in old.users if user is not self.end]
        place = min(users, default=self.end)
        self.editor.require_movable(operands, place, self.start)
        self.editor.replace(old, self.editor.like(finish(self.editor.call(op, *args)), old), place)
        self.editor.graph.erase_node(self.end)

    def require_only_reader(self, reader: fx.Node) -> None:
        def sources(node: fx.Node) -> list[fx.Node]:
            return [x for x in node.all_input_nodes if x in self.dependent]

        inside = reached(self.end, sources) | reached(reader, sources)
        others = {user for node in inside - {reader} for user in node.users} - inside
        require(not others and not self.editor.writers(reader), "its state is read more than once")


def _times(some: list[Term], others: list[Term]) -> list[Term]:
    pairs = [(a, b) for a in some for b in others]
    require(all(None in (a.state, b.state) for a, b in pairs), "it multiplies its state by itself")
    return [
        Term(a.factors + b.factors, b.state if a.state is None else a.state, a.summed or b.summed)
        for a, b in pairs
    ]
