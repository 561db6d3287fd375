"""Takes apart a layer whose result is only used in pieces, such as a fused QKV or gate and up.

No one cut of its weight gives a rank the same heads of each piece. So each piece gets a layer of
its own, whose rows of the weight are marked `meta["is_part"]` and are placed as a weight is.
"""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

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


def _pieces(value: Value) -> tuple[int, dict[Value, range]]:
    """A dimension and its pieces. None unless all readers take some, and those do not overlap."""
    users = [user for user, _ in value.uses]
    simple = all(user.factors and len(user.node.all_input_nodes) == 1 for user in users)
    if not (users and simple and all(name_of(user.node) in _TAKES_PIECES for user in users)):
        return 0, {}
    dim, *others = {argument(user.node, "dim") % len(value.shape) for user in users}
    size, pieces = value.shape[dim], dict[Value, range]()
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


def _sources(op: Op, dim: int) -> dict[int, int]:
    """For each operand from which a dimension of the result comes: its slot, and its dimension."""
    letter, terms = op.factors[0].results[0][dim], enumerate(op.factors[0].operands)
    return {slot: term.index(letter) for slot, term in terms if term and letter in term}


def _can_cut(value: Value, dim: int, ends: set[Fraction], in_weight: bool = False) -> bool:
    """Whether a dimension leads through views to a layer's parameters, with room for these cuts."""
    op, name = value.producer, name_of(value.producer.node)
    if value.mutable or value.symbolic[dim] or any(end * value.shape[dim] % 1 for end in ends):
        return False
    if op.is_source:
        return in_weight and op.is_weight and not op.holds_share
    grain = op.factors and op.factors[0].grains.get(op.factors[0].results[0][dim] or "")
    # A Hadamard transform mixes values within its blocks, and a packed weight has panels.
    if not grain or any(end % grain for end in ends - {1}):
        return False
    operands: list[Any] = op.operands
    if not in_weight and as_linear(op.node) is not None:
        in_weight = True
    else:
        # Any other squeeze could also remove the dimension of a piece.
        squeezes = op.node.target is aten.squeeze.dim and value.shape != operands[0].shape
        is_view = squeezes or name in _UNSIZED or (name in _SIZED and not in_weight)
        if not is_view or any(operands[1:]) or (len(operands[0].uses) > 1 and not in_weight):
            return False
    found = [
        _can_cut(operands[slot], at, ends, in_weight) for slot, at in _sources(op, dim).items()
    ]
    return bool(found) and all(found)


def _piece(value: Value, dim: int, ends: list[Fraction], values: Values) -> fx.Node:
    """Builds the nodes for what lies between two fractions of a dimension."""
    op, old = value.producer, value.producer.node
    low, high = (int(end * value.shape[dim]) for end in ends)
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
    operands: list[Any] = op.operands
    for slot, at in _sources(op, dim).items():
        args[slot] = _piece(operands[slot], at, ends, values)
        if layout := operands[slot].layout:
            args[3] = str(cut_layout(layout, low, high, 0, layout.cols))
    if name_of(old) == "unflatten":
        dim -= argument(old, "dim") % len(operands[0].shape)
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
    values, found = Values(problem.gm.graph), dict[Value, tuple[Value, int, list[Fraction]]]()
    for value in dict.fromkeys(problem.value_of.values()):
        dim, pieces = _pieces(value)
        ends = {
            piece: [Fraction(end, value.shape[dim]) for end in (span.start, span.stop)]
            for piece, span in pieces.items()
        }
        if ends and _can_cut(value, dim, set().union(*ends.values())):
            found |= {piece: (value, dim, ends[piece]) for piece in pieces}
    for old, value in problem.value_of.items():
        if value in found:
            new, taker = _piece(*found[value], values), value.producer.node
            if name_of(taker) in ("select", "unbind"):
                new = _call(values, taker, aten.select.int, new, found[value][1], 0)
            old.replace_all_uses_with(new)
    if found:
        remove_dead_code(problem.gm.graph)
    for op in problem.sources:
        if op.node.users and all(user.meta.get("is_part") for user in op.node.users):
            op.node.meta["names"] = []
    return bool(found)
