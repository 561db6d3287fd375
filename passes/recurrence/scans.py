"""Closes a loop that is linear in its state."""

import functools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import fx

from fxlathe.kernels.recurrent import running, scan
from fxlathe.passes.driver import Declined
from fxlathe.passes.effects import op_of
from fxlathe.passes.fusion.nodes import is_float, require
from fxlathe.passes.recurrence.algebra import SUMMED, Factor, Loop, Term, grains_of
from fxlathe.passes.recurrence.editor import can_reshape_to
from fxlathe.passes.recurrence.indices import TOKEN, broadcast, contracted, sizes_of

aten = torch.ops.aten

_HEAD, _ROW, _COLUMN, _ELEMENT = "head", "row", "column", "element"
_MOST_KEPT = 1 << 14  # The elements of a state that may be written out for each token.


def close_pointwise(loop: Loop) -> str:
    """Gives the rest of the loop the state before each token, so it may be read in any way."""
    require(is_float(loop.start), f"no kernel takes a state of {loop.state.meta['val'].dtype}")
    loop.extents[_ELEMENT] = size = math.prod(sizes_of(loop.start)[1:])
    require(size <= _MOST_KEPT, "its state is too large to keep for each token")
    node, index = loop.unmoved(loop.new, loop.index(loop.new, TOKEN, _ELEMENT))
    own = loop.index(loop.start, TOKEN, _ELEMENT)

    def total(terms: Iterable[Term]) -> fx.Node:
        nodes = [loop.build(term.factors, TOKEN, _ELEMENT) for term in terms]
        add = functools.partial(loop.editor.call, aten.add.Tensor)
        return functools.reduce(add, nodes or [loop.build([Factor(0)], TOKEN, _ELEMENT)])

    maximum = node.target in (aten.maximum.default, aten.max.other) and loop.is_steady(node)
    if maximum:
        sides = sorted(node.all_input_nodes, key=loop.dependent.__contains__)
        b, *rest = (loop.terms(x, broadcast(index, sizes_of(x)), loop.start) for x in sides)
        terms = [term for side in rest for term in side]
        a = [term for term in terms if term.state is None]
        bare = [term for term in (*b, *terms) if term.state is not None] == [Term(state=own)]
        require(bare and sides[0] not in loop.dependent, "it is no maximum of a sum and an input")
    else:
        terms = loop.terms(node, index, loop.start)
        a = [term for term in terms if term.state is not None]
        b = [term for term in terms if term.state is None]
        require(all(term[1:] == (own, False) for term in a), "it mixes the elements of its state")
    loop.close(loop.start, running, loop.state, total(a), total(b), loop.tokens, maximum)
    return "running"


def _separated(factors: Iterable[Factor], variable: str) -> tuple[list[Factor], list[Factor]]:
    """Those that vary with a variable, and the rest, with as few of the first as can be."""
    first: list[Factor] = []
    second: list[Factor] = []
    for factor in factors:
        if variable in factor.grains and factor.is_product:
            some, rest = _separated(factor.parts, variable)
            first, second = first + some, second + rest
        else:
            (first if variable in factor.grains else second).append(factor)
    return first, second


def _decay(factors: Sequence[Factor]) -> tuple[Sequence[Factor], list[Factor]]:
    """The factors of the scan's `decay` and `rates`."""
    if not {_ROW, _COLUMN} <= grains_of(factors).keys():
        return factors, []
    is_power = len(factors) == 1 and op_of(factors[0].value) == "exp" and factors[0].parts
    require(is_power, "each element has a decay of its own, which is not exp(step * rate)")
    rates, steps = _separated(factors[0].parts, _ROW)
    return steps, rates


def _read_out(loop: Loop, *variables: str) -> tuple[fx.Node, fx.Node]:
    """The node that makes the new state, and the first sum of products after that."""
    core = loop.unmoved(loop.new, loop.index(loop.new, TOKEN, *variables))[0]
    frontier = set(core.users)
    while frontier:
        frontier.remove(node := min(frontier))
        if contracted(node, ((),) * len(sizes_of(node)), SUMMED):
            return core, node
        frontier |= set(node.users)
    raise Declined("its state is not read by a product with a vector")


def close_matrix(loop: Loop, transposed: bool) -> str:
    """The state is only ever held once, so its one read has to be part of the op."""
    require(is_float(loop.start), f"no kernel takes a state of {loop.state.meta['val'].dtype}")
    _, *heads, rows, cols = sizes = sizes_of(loop.start)
    rows, cols = (cols, rows) if transposed else (rows, cols)
    loop.extents |= {_HEAD: math.prod(heads), _ROW: rows, _COLUMN: cols, SUMMED: rows}

    def order(row: str) -> tuple[str, ...]:
        return (_HEAD, _COLUMN, row) if transposed else (_HEAD, row, _COLUMN)

    core, reader = _read_out(loop, *order(_ROW))
    require(can_reshape_to(reader), "the batch is split where its state is read")
    reads = loop.terms(reader, loop.index(reader, TOKEN, _HEAD, _COLUMN), core)
    stored = loop.terms(loop.new, loop.index(loop.new, TOKEN, *order(SUMMED)), core)
    along_rows = [term[1:] for term in reads] == [(stored[0].state, True)]
    require(along_rows, "its state is not read by a product with a vector")
    loop.require_only_reader(reader)

    own, probed = (loop.index(loop.start, TOKEN, *order(row)) for row in (_ROW, SUMMED))
    terms = loop.terms(loop.new, own, loop.start)
    kinds = ((own, False), (None, False), (probed, True))
    kept, added, taken = ([term.factors for term in terms if term[1:] == kind] for kind in kinds)
    fits = len(kept) == len(added) == 1 >= len(taken) == len(terms) - 2
    require(fits, "its update is not a decay and one outer product")

    def operand(factors: Sequence[Factor], variable: str) -> fx.Node:
        x = loop.build(factors, TOKEN, _HEAD, variable, shared=_HEAD)
        return loop.editor.call(aten.unsqueeze.default, x, 2 if variable == _COLUMN else 3)

    key, others = _separated(added[0], _ROW)
    value, weight = _separated(others, _COLUMN)
    query, scale = _separated(reads[0].factors, SUMMED)
    probe, rest = _separated(taken[0] if taken else (), SUMMED)
    again, gain = _separated(rest, _ROW)
    require(
        key and query and (probe or not taken),
        "a vector of its products is constant",
    )
    require(
        not taken or sorted(map(id, again)) == sorted(map(id, key)), "it adds two outer products"
    )
    decay, rates = _decay(kept[0])
    table = rates and loop.build(rates, *order(_ROW))
    require(
        not table or math.prod(sizes_of(table)) == math.prod(sizes[1:]), "its rates are broadcast"
    )
    operands = (
        operand(decay, _ROW if _ROW in grains_of(decay) else _COLUMN),
        *(operand(key, _ROW), operand(value[:1], _COLUMN), operand(query, SUMMED)),
        *(operand(x, _COLUMN) if x else None for x in (weight + value[1:], scale)),
        *((operand(probe, SUMMED), operand(gain, _COLUMN)) if taken else (None, None)),
        loop.editor.reshaped(table, sizes[1:]) if table else None,
    )
    loop.close(reader, scan, loop.state, *operands, loop.tokens, transposed)
    return "scan"
