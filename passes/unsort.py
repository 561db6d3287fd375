"""Drops the sort of a mixture's picks, since the experts kernel takes them in any order.

Code for a grouped matmul sorts its rows by expert, works on them row by row, and then puts them
back. Without both moves the result is the same.
"""

import functools
import operator
from typing import Any

import torch
from torch import fx

from fxlathe.formats.experts import packed_experts
from fxlathe.passes.driver import Declined, rewrite, rule
from fxlathe.passes.effects import op_of
from fxlathe.passes.experts import picked_from
from fxlathe.passes.products import call, rank_of, sizes_of
from fxlathe.passes.rows import Alike, Rows
from fxlathe.passes.values import argument, tensor_of

aten = torch.ops.aten

_CASTS = ("to", "_to_copy")


def unsort(gm: fx.GraphModule) -> None:
    """For a packed graph, in place. The caller recompiles it."""
    if gm.graph.find_nodes(op="call_function", target=packed_experts, sort=False):
        rewrite(gm, [_put_back], recompile=False)


def _sort_of(node: Any, result: int = 1) -> Any:
    """The sort of a vector whose values (0) or order (1) a node is."""
    if getattr(node, "target", None) is not operator.getitem or node.args[1] != result:
        return None
    sort = node.args[0]
    return sort if op_of(sort) == "sort" and rank_of(sort.args[0]) == 1 else None


def _tokens_of(node: Any) -> tuple[Any, int]:
    """The order and the number in `order // number`."""
    floors = op_of(node) == "floor_divide"
    floors |= op_of(node) == "div" and node.kwargs.get("rounding_mode") in ("floor", "trunc")
    divides = floors and isinstance(node.args[1], int) and node.args[1] > 0
    return node.args[:2] if divides else (node, 1)


def _uncast(node: Any) -> Any:
    """Looks through casts that keep small integers."""
    exact = (torch.int32, torch.int64, torch.float32, torch.float64)
    while op_of(node) in _CASTS and node.meta["val"].dtype in exact:
        node = node.args[0]
    return node


def _is_count(counts: Any, sort: Any) -> bool:
    """Whether a node counts how often each expert is among the picks that `sort` takes."""
    picks, size = sort.args[0], sizes_of(counts)[0]
    if op_of(counts) in ("histc", "bincount"):
        counted = _uncast(counts.args[0])
        if op_of(counts) == "histc":
            fits = argument(counts, "min") == 0 and argument(counts, "max") in (size - 1, size)
        else:
            fits = argument(counts, "weights") is None
        return fits and (counted is picks or _sort_of(counted, 0) is sort)
    # Ones that are scattered at a top-k's indices, which differ within a row, and summed.
    if counts.target is not aten.sum.dim_IntList or argument(counts, "dim") != [0]:
        return False
    marks = _uncast(counts.args[0])
    if (
        marks.target is not aten.scatter.value
        or marks.args[1] not in (1, -1)
        or rank_of(marks) != 2
    ):
        return False
    blank, _, places, value = marks.args
    flat = op_of(picks) in ("flatten", "view", "reshape") and picks.args[0] is places
    fits = flat and is_zeros(blank) and value == 1 and picked_from(places) == size
    return fits and argument(places.args[0], "dim") in (1, -1)


def _is_group(node: Any, sort: Any) -> bool:
    """Whether a node finds each row's expert again, from where the experts' rows end."""
    if node.target is not aten.searchsorted.Tensor or node.kwargs != {"right": True}:
        return False
    ends, rows = map(_uncast, node.args)
    counts_up = (
        rows.target is aten.arange.default and op_of(ends) == "cumsum" and rank_of(ends) == 1
    )
    ascends = not argument(sort, "descending") and sort.args[0].meta["val"].dtype == torch.int64
    return counts_up and ascends and _is_count(_uncast(ends.args[0]), sort)


def _in_given_order(sort: Any, nodes: Alike) -> Any:
    [node], picks = nodes, sort.args[0]
    if _sort_of(node, 0) is sort or _is_group(node, sort):
        return picks
    if node.target is not aten.index.Tensor or len(node.args[1]) != 1:
        return None
    table, (order, repeats) = node.args[0], _tokens_of(node.args[1][0])
    if _sort_of(order) is not sort or sizes_of(table)[0] * repeats != sizes_of(picks)[0]:
        return None
    return table if repeats == 1 else call(aten.repeat_interleave.self_int, table, repeats, 0)


def is_zeros(node: Any) -> bool:
    return op_of(node) in ("zeros", "zeros_like", "new_zeros")


def added_by_token(base: fx.Node, rows: fx.Node, count: int) -> fx.Node:
    """`base` plus the sum of each `count` rows."""
    if count > 1:
        rows = call(aten.sum.dim_IntList, call(aten.unflatten.int, rows, 0, [-1, count]), [1])
    return rows if is_zeros(base) else call(aten.add.Tensor, base, rows)


@rule(aten.index_copy, aten.index_copy_, aten.index_add, aten.index_add_, aten.index, name="unsort")
def _put_back(node: Any) -> fx.Node | None:
    if op_of(node) == "index":
        base, rows, [inverse, *others] = node, node.args[0], node.args[1]
        if others or op_of(inverse) != "argsort" or argument(inverse, "descending"):
            return None
        order, count = inverse.args[0], 1
    elif tensor_of(node) is None or len(node.args) != 4 or node.args[1] != 0 or node.kwargs:
        return None
    else:
        base, _, index, rows = node.args
        order, count = _tokens_of(index) if "add" in op_of(node) else (index, 1)
    if (sort := _sort_of(order)) is None:
        return None
    if not sizes_of(base)[0] * count == sizes_of(rows)[0] == sizes_of(order)[0]:
        raise Declined("it does not put back every row")
    given = Rows(functools.partial(_in_given_order, sort)).of((rows,))
    return added_by_token(base, given, count) if "add" in op_of(node) else given
