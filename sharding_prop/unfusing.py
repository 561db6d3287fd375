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
from fxlathe.passes.driver import remove_dead_code
from fxlathe.passes.effects import name_of
from fxlathe.passes.graphs import inherited_meta
from fxlathe.passes.linears import as_linear
from fxlathe.passes.values import Values, argument
from fxlathe.sharding_prop.problem import Op, Problem, Value

aten = torch.ops.aten

_SIZED = frozenset({"view", "reshape", "_unsafe_view", "unflatten"})
_UNSIZED = frozenset(
    {"t", "transpose", "permute", "unsqueeze", "contiguous", "clone", "to", "clamp", "hadamard"}
)
_DIVIDES = frozenset({"split", "split_with_sizes", "chunk", "unbind"})
_TAKES_PIECES = _DIVIDES | {"slice", "narrow", "select"}


class _Features(NamedTuple):
    """A tensor, its dimension along which a layer's features run, and its operands with them."""

    value: Value
    dim: int
    operands: dict[int, "_Features"]


def _pieces(value: Value) -> tuple[int, dict[Value, range]]:
    """A dimension and its pieces. None unless all readers take some, and those do not overlap."""
    users = [user for user, _ in value.uses]
    simple = all(user.factors and len(user.node.all_input_nodes) == 1 for user in users)
    if not (users and simple and all(name_of(user.node) in _TAKES_PIECES for user in users)):
        return 0, {}
    dim, *others = {argument(user.node, "dim") % len(value.shape) for user in users}
    size, pieces = value.shape[dim], {}
    if others:
        return 0, {}
    for user in users:
        pieces.update(zip(user.results, _ranges(user, size, dim), strict=True))
    spans = sorted(pieces.values(), key=lambda span: span.start)
    apart = all(one.stop <= other.start for one, other in itertools.pairwise(spans))
    proper = all(span.step == 1 and 0 < len(span) < size for span in spans)
    return dim, pieces if apart and proper else {}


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


def _traced_back(value: Value, dim: int, ends: set[Fraction], in_weight: bool) -> _Features | None:
    """Follows the features through views to one layer, and on to its parameters.

    None if anything on the way cannot be cut at the fractions `ends`.
    """
    op, name = value.producer, name_of(value.producer.node)
    if value.mutable or value.symbolic[dim] or any(end * value.shape[dim] % 1 for end in ends):
        return None
    if op.is_source:
        is_parameter = in_weight and op.is_weight and not op.holds_share
        return _Features(value, dim, {}) if is_parameter else None
    if not op.factors or (letter := op.factors[0].results[0][dim]) not in op.factors[0].grains:
        return None
    # A Hadamard transform mixes values within its blocks, and a packed weight has panels.
    if any(end % op.factors[0].grains[letter] for end in ends - {1}):
        return None
    if is_layer := not in_weight and as_linear(op.node) is not None:
        slots = [slot for slot in (1, 2) if op.operands[slot]]
    elif name in _UNSIZED or (name in _SIZED and not in_weight) or _squeezes_one(op):
        slots = [0] if sum(map(bool, op.operands)) == 1 else []
    else:
        return None
    operands = {}
    for slot in slots:
        operand, term = op.operands[slot], op.factors[0].operands[slot] or ()
        if operand is None or letter not in term or (is_layer and term.index(letter)):
            return None
        if not (is_layer or in_weight) and len(operand.uses) > 1:
            return None
        if not (found := _traced_back(operand, term.index(letter), ends, in_weight or is_layer)):
            return None
        operands[slot] = found
    return _Features(value, dim, operands) if operands else None


def _squeezes_one(op: Op) -> bool:
    """Any other squeeze could also remove the dimension of a piece."""
    before = op.operands[0] if op.node.target is aten.squeeze.dim else None
    return before is not None and len(op.results[0].shape) < len(before.shape)


def _piece(features: _Features, start: Fraction, stop: Fraction, values: Values) -> fx.Node:
    """Builds the nodes for the features between two fractions."""
    value, dim, operands = features
    op, old = value.producer, value.producer.node
    low, high = (int(end * value.shape[dim]) for end in (start, stop))
    if op.is_source:
        # Right before its first reader, which may be a view of the weight.
        before = min(user.node for user, _ in value.uses)
        if value.layout:
            corners = low, high, 0, value.shape[1]
            part = _call(values, before, cut_packed, old, str(value.layout), *corners)
        else:
            part = _call(values, before, aten.slice.Tensor, old, dim, low, high)
        part.meta.update(is_part=True, names=op.names)
        return part
    args: list[Any] = list(old.args)
    for slot, operand in operands.items():
        args[slot] = _piece(operand, start, stop, values)
        if (layout := operand.value.layout) is not None:
            args[3] = str(cut_layout(layout, low, high, 0, layout.cols))
    if name_of(old) == "unflatten":
        dim -= argument(old, "dim") % len(operands[0].value.shape)
    if name_of(old) in _SIZED:
        args[-1] = [high - low if at == dim else size for at, size in enumerate(args[-1])]
    return _call(values, old, old.target, *args, **old.kwargs)


def _call(values: Values, before: fx.Node, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta.update(inherited_meta(before), val=values.infer(node))
    return node


def unfuse(problem: Problem) -> bool:
    """Changes the problem's normalised graph in place, and says whether it did."""
    values, found = Values(problem.gm.graph), {}
    for value in dict.fromkeys(problem.value_of.values()):
        dim, pieces = _pieces(value)
        ends = {
            piece: (Fraction(span.start, value.shape[dim]), Fraction(span.stop, value.shape[dim]))
            for piece, span in pieces.items()
        }
        if ends and (features := _traced_back(value, dim, set().union(*ends.values()), False)):
            found |= {piece: (features, *ends[piece]) for piece in pieces}
    for old, value in problem.value_of.items():
        if value in found:
            new, taker = _piece(*found[value], values), value.producer.node
            if name_of(taker) in ("select", "unbind"):
                new = _call(values, taker, aten.select.int, new, found[value][0].dim, 0)
            old.replace_all_uses_with(new)
    if found:
        remove_dead_code(problem.gm.graph)
    for op in problem.sources:
        if op.node.users and all(user.meta.get("is_part") for user in op.node.users):
            op.node.meta["names"] = []
    return bool(found)
