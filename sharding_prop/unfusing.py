"""Takes apart a layer whose result is only used in pieces, such as a fused QKV or gate and up.

No one cut of its weight gives a rank the same heads of each piece. So each piece gets a layer of
its own, whose rows of the weight are marked `meta["is_part"]` and are placed as a weight is.
"""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlathe.formats.cut import cut_layout, cut_packed
from fxlathe.formats.layout import PANEL_ROWS
from fxlathe.passes.driver import remove_dead_code
from fxlathe.passes.effects import name_of
from fxlathe.passes.graphs import inherited_meta
from fxlathe.passes.linears import as_linear
from fxlathe.passes.values import Values, argument
from fxlathe.sharding_prop.problem import Op, Problem, Value

aten = torch.ops.aten

_SIZED = frozenset({"view", "reshape", "_unsafe_view", "unflatten"})
_UNSIZED = frozenset(
    {"t", "transpose", "permute", "unsqueeze", "squeeze", "contiguous", "clone", "to", "clamp"}
    | {"hadamard"}
)
_DIVIDES = frozenset({"split", "split_with_sizes", "chunk", "unbind"})
_DROPS_DIMENSION = frozenset({"select", "unbind"})


class _Link(NamedTuple):
    """A tensor, and its dimension along which the layer's output features run."""

    value: Value
    dim: int

    def span(self, start: Fraction, stop: Fraction) -> range | None:
        ends = [end * self.value.shape[self.dim] for end in (start, stop)]
        exact = all(end.denominator == 1 for end in ends) and not self.value.symbolic[self.dim]
        return range(*map(int, ends)) if exact else None


class _Piece(NamedTuple):
    start: Fraction
    stop: Fraction
    value: Value


def _dimensions(op: Op, names: frozenset[str]) -> list[tuple[int, int]]:
    """The dimensions of an op's one operand and of its result that are cut together."""
    if name_of(op.node) not in names or not op.factors or sum(map(bool, op.operands)) != 1:
        return []
    if op.operands[0] is None or (name_of(op.node) == "squeeze" and not _squeezes_one(op)):
        return []
    factors = op.factors[0]
    before, after = factors.operands[0] or (), factors.results[0]
    return [(before.index(x), after.index(x)) for x, _ in factors.grains if x in before]


def _squeezes_one(op: Op) -> bool:
    """Any other squeeze could also remove the dimension of a piece."""
    before, after = op.operands[0], op.results[0]
    drops = before is not None and len(after.shape) < len(before.shape)
    return drops and op.node.target is aten.squeeze.dim


def _onward(result: Value) -> list[_Link]:
    """From a layer's result, through the views that are the only readers."""
    chain = [_Link(result, len(result.shape) - 1)]
    while len((last := chain[-1]).value.uses) == 1:
        user = last.value.uses[0][0]
        if (dim := dict(_dimensions(user, _SIZED | _UNSIZED)).get(last.dim)) is None:
            break
        chain.append(_Link(user.results[0], dim))
    return chain


def _from_source(weight: Value) -> list[_Link] | None:
    """From a parameter to the weight or bias that is a view or a transform of it."""
    chain = [_Link(weight, 0)]
    while not (op := chain[0].value.producer).is_source:
        dims = {after: before for before, after in _dimensions(op, _UNSIZED)}
        if chain[0].dim not in dims or op.operands[0] is None:
            return None
        chain.insert(0, _Link(op.operands[0], dims[chain[0].dim]))
    return chain if op.is_weight and not op.holds_share else None


def _splits_a_block(chain: list[_Link], piece: _Piece) -> bool:
    """Whether a step mixes values across an end of the piece, as a Hadamard transform may."""
    for link in chain[1:]:
        factors = link.value.producer.factors[0]
        grain = dict(factors.grains)[factors.results[0][link.dim] or ""]
        if any(end % grain for end in piece[:2] if end < 1):
            return True
    return False


def _ranges(user: Op, size: int, dim: int) -> Iterator[range]:
    name, node = name_of(user.node), user.node
    if name in _DIVIDES:
        lengths = (1 if name == "unbind" else each.shape[dim] for each in user.results)
        yield from itertools.starmap(range, itertools.pairwise((0, *itertools.accumulate(lengths))))
    elif name == "slice":
        yield range(size)[slice(*(argument(node, each) for each in ("start", "end", "step")))]
    else:
        start = argument(node, "index" if name == "select" else "start") % size
        yield range(start, start + (1 if name == "select" else argument(node, "length")))


def _pieces(whole: _Link) -> list[_Piece]:
    """Empty unless all readers take pieces along the features, and those do not overlap."""
    value, dim, pieces = *whole, []
    for user, _ in value.uses:
        takes_piece = name_of(user.node) in {"slice", "narrow", "select", *_DIVIDES}
        if not (takes_piece and user.factors and len(user.node.all_input_nodes) == 1):
            return []
        if argument(user.node, "dim") % len(value.shape) != dim:
            return []
        size = value.shape[dim]
        for span, result in zip(_ranges(user, size, dim), user.results, strict=True):
            if span.step != 1 or not 0 < len(span) < size:
                return []
            pieces.append(_Piece(Fraction(span.start, size), Fraction(span.stop, size), result))
    pieces.sort(key=lambda piece: piece.start)
    return pieces if all(a.stop <= b.start for a, b in itertools.pairwise(pieces)) else []


def _resized(node: fx.Node, link: _Link, size: int) -> dict[int, Any]:
    """The arguments that change, by position, if a view is of a piece of its operand."""
    if name_of(node) not in _SIZED:
        return {}
    position, at = 1, link.dim
    if name_of(node) == "unflatten":
        rank = len(link.value.shape) - len(argument(node, "sizes")) + 1
        position, at = 2, at - argument(node, "dim") % rank
    sizes: Any = node.args[position]
    return {position: [size if i == at else each for i, each in enumerate(sizes)]}


class _Unfuser:
    def __init__(self, problem: Problem) -> None:
        self._graph = problem.gm.graph
        self._values = Values(self._graph)
        self._nodes: dict[Value, list[fx.Node]] = {}
        for node, value in problem.value_of.items():
            self._nodes.setdefault(value, []).append(node)

    def take_apart(self, op: Op) -> bool:
        onward = _onward(op.results[0])
        if not (pieces := _pieces(onward[-1])):
            return False
        _, weight, bias = op.operands
        if weight is None or (bias is not None and bias.shape != weight.shape[:1]):
            return False
        weights = [_from_source(each) for each in (weight, bias) if each is not None]
        chains = [chain for chain in weights if chain is not None]
        links = [link for chain in (*chains, onward) for link in chain]
        if len(chains) < len(weights) or any(link.value.mutable for link in links):
            return False
        if not all(link.span(*piece[:2]) for link in links for piece in pieces):
            return False
        if any(itertools.starmap(_splits_a_block, itertools.product((*chains, onward), pieces))):
            return False
        starts = (piece.start * weight.shape[0] for piece in pieces)
        stops = (piece.stop * weight.shape[0] for piece in pieces if piece.stop < 1)
        if weight.layout and any(end % PANEL_ROWS for end in (*starts, *stops)):
            return False
        for piece in pieces:
            for old in self._nodes.get(piece.value, ()):
                old.replace_all_uses_with(self._layer_for(piece, chains, onward))
        return True

    def _layer_for(self, piece: _Piece, chains: list[list[_Link]], onward: list[_Link]) -> fx.Node:
        layer, weight = onward[0].value.producer.node, chains[0][-1].value
        parts = (self._along(chain[1:], self._part(chain[0], piece), piece) for chain in chains)
        changes: dict[int, Any] = dict(enumerate(parts, 1))
        if weight.layout:
            rows: Any = chains[0][-1].span(*piece[:2])
            changes[3] = str(cut_layout(weight.layout, rows.start, rows.stop, 0, weight.shape[1]))
        node = self._along(onward[1:], self._like(layer, changes), piece)
        taker = piece.value.producer.node
        if name_of(taker) in _DROPS_DIMENSION:
            node = self._call(taker, aten.select.int, (node, onward[-1].dim, 0), {})
        return node

    def _part(self, source: _Link, piece: _Piece) -> fx.Node:
        value, op = source.value, source.value.producer
        rows: Any = source.span(*piece[:2])
        # Right before its first reader, which may be a view of the weight.
        before = min(user.node for user, _ in value.uses)
        if value.layout:
            corners = rows.start, rows.stop, 0, value.shape[1]
            part = self._call(before, cut_packed, (op.node, str(value.layout), *corners), {})
        else:
            bounds = source.dim, rows.start, rows.stop
            part = self._call(before, aten.slice.Tensor, (op.node, *bounds), {})
        part.meta.update(is_part=True, names=op.names)
        return part

    def _along(self, chain: list[_Link], node: fx.Node, piece: _Piece) -> fx.Node:
        for link in chain:
            old, size = link.value.producer.node, len(link.span(*piece[:2]) or ())
            node = self._like(old, {0: node} | _resized(old, link, size))
        return node

    def _like(self, old: fx.Node, changes: dict[int, Any]) -> fx.Node:
        args = tuple(changes.get(at, arg) for at, arg in enumerate(old.args))
        return self._call(old, old.target, args, old.kwargs)

    def _call(self, before: fx.Node, target: Any, args: Any, kwargs: Any) -> fx.Node:
        with self._graph.inserting_before(before):
            node = self._graph.call_function(target, args, kwargs)
        node.meta.update(inherited_meta(before), val=self._values.infer(node))
        return node


def unfuse(problem: Problem) -> bool:
    """Changes the problem's normalised graph in place, and says whether it did."""
    unfuser, graph = _Unfuser(problem), problem.gm.graph
    layers = [op for op in problem.ops if op.factors and as_linear(op.node)]
    if not sum(map(unfuser.take_apart, layers)):
        return False
    remove_dead_code(graph)
    for op in problem.sources:
        if op.node.users and all(user.meta.get("is_part") for user in op.node.users):
            op.node.meta["names"] = []
    return True
