"""Turns an unrolled loop over experts into one product in which each row has its own expert.

Each turn of such a loop takes the rows that picked one expert, so its sizes depend on the data.
It finds them with a mask and writes its results back, or it takes one piece of the sorted rows.
"""

import contextlib
import dataclasses
import functools
import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fxlathe.formats.linear import packed_linear
from fxlathe.passes.driver import Declined, remove_dead_code, rewrite, rule
from fxlathe.passes.effects import aliased_by, is_number, op_of
from fxlathe.passes.experts import picked_from
from fxlathe.passes.products import call, rank_of, sizes_of
from fxlathe.passes.rows import Alike, Rows, are_same
from fxlathe.passes.unsort import added_by_token
from fxlathe.passes.values import UnknownValueError, Values, argument

aten = torch.ops.aten

_MOST_SLOTS = 16  # A slot that is not used reads no weight, but it has rows in every temporary.
_FINDERS = ("where", "nonzero_numpy")
_CHECKS = ("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")
_OUT_OF_PLACE = {
    aten.index_add_.default: aten.index_add.default,
    aten.index_put_.default: aten.index_put.default,
}


@dataclasses.dataclass(frozen=True)
class Cells:
    """A mask of the picks that one expert got."""

    source: Any
    """The picks, `[tokens]` or `[tokens, slots]`, or masks of `[experts, slots, tokens]`."""
    expert: int
    axes: tuple[str, ...]
    count: int
    """How many experts can be picked."""


def _cells_of_masks(masks: Any, expert: int) -> Cells | None:
    if op_of(masks) != "permute" or masks.args[1] != [2, 1, 0]:
        return None
    source, count = masks, sizes_of(masks)[0]
    if op_of(masks.args[0]) == "one_hot":
        source = masks.args[0].args[0]
        count = picked_from(source) or count
    fits = isinstance(count, int) and not masks.meta["val"].is_floating_point()
    return Cells(source, expert, ("slot", "token"), count) if fits else None


def cells_of(mask: Any) -> Cells | None:
    if op_of(mask) == "squeeze" and op_of(mask.args[0]) == "unsqueeze":
        mask = mask.args[0].args[0] if sizes_of(mask) == sizes_of(mask.args[0].args[0]) else mask
    if op_of(mask) not in ("select", "eq") or type(expert := mask.args[-1]) is not int:
        return None
    source = mask.args[0]
    if op_of(mask) == "select":
        return _cells_of_masks(source, expert) if mask.args[1] == 0 else None
    if (count := picked_from(source)) is None or rank_of(source) not in (1, 2):
        return None
    return Cells(source, expert, ("token", "slot")[: rank_of(source)], count)


def experts_behind(hits: Any) -> int | None:
    """How many experts there are, if a node is `(masks.sum((1, 2)) > 0).nonzero()`."""
    picked: Any = hits.args[0] if op_of(hits) == "nonzero" else None
    if op_of(picked) not in ("gt", "greater") or picked.args[1] != 0:
        return None
    counts = picked.args[0]
    if op_of(counts) != "sum" or rank_of(counts) != 1 or rank_of(counts.args[0]) != 3:
        return None
    cells = _cells_of_masks(counts.args[0], 0)
    return cells.count if cells and all(dim % 3 for dim in argument(counts, "dim")) else None


def _places(index: Any) -> tuple[Cells, tuple[str, ...]] | None:
    """The cells that an index takes, and which of their axes it stands for."""
    if getattr(index, "target", None) is operator.getitem and op_of(index.args[0]) in _FINDERS:
        cells = cells_of(index.args[0].args[0])
        return (cells, (cells.axes[index.args[1]],)) if cells else None
    cells = cells_of(index)
    return (cells, cells.axes) if cells and index.meta["val"].dtype == torch.bool else None


def _counted(size: Any) -> tuple[Any, int] | None:
    """The tensor and the place of a number from `tolist`."""
    read: Any = size.args[0] if op_of(size) in ("item", "_local_scalar_dense") else None
    if op_of(read) == "select":
        return read.args[0], read.args[2]
    if getattr(read, "target", None) is operator.getitem and op_of(read.args[0]) == "unbind":
        return read.args[0].args[0], read.args[1]
    return None


def _counts_of(split: Any) -> Any:
    """The vector of the sizes into which a node cuts rows."""
    if op_of(split) != "split_with_sizes" or argument(split, "dim") != 0:
        return None
    found = [_counted(size) for size in split.args[1]]
    counts = found[0] and found[0][0]
    whole = found == [(counts, i) for i in range(len(found))] and sizes_of(counts) == (len(found),)
    return counts if whole else None


def drop_size_checks(graph: fx.Graph) -> bool:
    """Erases what a trace asserts of the experts' numbers of rows. Says whether it has a loop."""
    sized: set[fx.Node] = set()
    for node in graph.nodes:
        if op_of(node) in (*_FINDERS, "index"):
            masks = node.args[1] if op_of(node) == "index" else node.args[:1]
            sized.update([node] if any(map(cells_of, masks)) else [])
        elif experts_behind(node):
            sized.add(node)
        elif _counts_of(node) is not None:
            sized.update(node.args[1])
    stack, found = list(sized), bool(sized)
    while stack:
        for user in list(stack.pop().users):
            if op_of(user) in _CHECKS:
                graph.erase_node(user)
            elif user not in sized and (is_number(user) or user.target is operator.getitem):
                sized.add(user)
                stack.append(user)
    return found


def reroll(gm: fx.GraphModule) -> None:
    """For a packed graph, in place. The caller recompiles it."""
    graph = gm.graph
    if not graph.find_nodes(op="call_function", target=packed_linear, sort=False):
        return
    if not drop_size_checks(graph):
        return
    for node in graph.nodes:
        if node.target in _OUT_OF_PLACE and _turn_of(node) and _is_last_use(node):
            node.target = _OUT_OF_PLACE[node.target]
    remove_dead_code(graph)
    if rewrite(gm, [_reroll_masked, _reroll_split], recompile=False):
        _forget_counts(graph)


def _is_last_use(node: Any) -> bool:
    """Whether nothing else can see what a node writes."""
    base = node.args[0]
    others = (user for user in base.users if user is not node)
    unseen = all(user < node and base not in aliased_by(user) for user in others)
    return base.op == "call_function" and not aliased_by(base) and unseen


def _forget_counts(graph: fx.Graph) -> None:
    """Works out again the sizes that were the sum of the experts' numbers of rows."""
    values = Values.of(graph)
    for node in graph.nodes:
        if node.op == "call_function" and has_free_unbacked_symbols(node.meta.get("val", 0)):
            with contextlib.suppress(UnknownValueError):
                node.meta["val"] = values.infer(node)


@dataclasses.dataclass(frozen=True)
class _Turn:
    cells: Cells
    rows: fx.Node
    adds: bool


def _turn_of(node: Any) -> _Turn | None:
    """For a node that adds or assigns one expert's rows to those of its tokens."""
    if op_of(node).rstrip("_") == "index_add" and node.args[1] == 0 and not node.kwargs:
        index, rows, adds = node.args[2], node.args[3], True
    elif op_of(node).rstrip("_") == "index_put" and len(node.args[1]) == 1:
        [index], rows, adds = node.args[1], node.args[2], argument(node, "accumulate")
    else:
        return None
    cells, axes = _places(index) or (None, ())
    if cells is None or axes != ("token",):
        return None
    before: Any = rows.args[0] if op_of(rows) == "add" and not rows.kwargs else None
    # `y[tokens] += rows` is a sum as long as no token picks one expert twice.
    if not adds and op_of(before) == "index" and are_same((before.args, (node.args[0], [index]))):
        return _Turn(cells, rows.args[1], True) if picked_from(cells.source) else None
    return _Turn(cells, rows, adds) if adds or cells.axes == ("token",) else None


@rule(*_OUT_OF_PLACE.values(), name="reroll")
def _reroll_masked(node: Any) -> fx.Node | None:
    if (last := _turn_of(node)) is None or any(map(_turn_of, node.users)):
        return None
    turns, base = list[_Turn](), node
    while (turn := _turn_of(base)) and len(turns) <= last.cells.expert:
        turns, base = [turn, *turns], base.args[0]
    source, count = last.cells.source, last.cells.count
    if [(each.cells, each.adds) for each in turns] != [
        (dataclasses.replace(last.cells, expert=expert), last.adds) for expert in range(count)
    ]:
        raise Declined("its loop does not take each expert once, in order")
    if any(sizes_of(each.rows)[1:] != sizes_of(base)[1:] for each in turns):
        raise Declined("its rows are broadcast")
    sparse = rank_of(source) == 3
    slots = (*sizes_of(source), 1)[1]
    tokens = sizes_of(source)[2 if sparse else 0]
    if not isinstance(slots, int) or sizes_of(base)[0] != tokens or (sparse and slots != 1):
        raise Declined("its picks are not a fixed number for each token")
    if sparse and count > _MOST_SLOTS:
        raise Declined("its masks may give each token to any of many experts")
    if sparse:  # Any expert may get any token, so each token has a slot for each.
        taken = call(aten.ne.Scalar, call(aten.permute.default, source, [2, 1, 0]), 0)
        slots, device = count, node.meta["val"].device
        every = node.graph.call_function(aten.arange.default, (count,), {"device": device})
        source = call(aten.where.ScalarOther, taken, every, -1)
    experts = call(aten.reshape.default, source, [-1])
    leaf = functools.partial(_by_token, [each.cells for each in turns], tokens, slots)
    rows = Rows(leaf, experts).of(tuple(each.rows for each in turns))
    if sparse:
        unused = call(aten.reshape.default, call(aten.lt.Scalar, experts, 0), [-1, 1])
        rows = call(aten.masked_fill.Scalar, rows, unused, 0)
    return added_by_token(base, rows, slots) if last.adds else rows


def _by_token(cells: list[Cells], tokens: Any, slots: int, nodes: Alike) -> fx.Node | None:
    """For look-ups at the experts' cells, the same for every cell in order."""
    if all(op_of(each) in ("view", "reshape") and _has_unit_batch(each.args[0]) for each in nodes):
        fits = all(sizes_of(each) == sizes_of(each.args[0])[1:] for each in nodes)
        nodes, skipped = tuple(each.args[0] for each in nodes) if fits else nodes, int(fits)
    else:
        skipped = 0
    if any(op_of(each) != "index" for each in nodes):
        return None
    found: list[Any] = [[_places(index) for index in each.args[1][skipped:]] for each in nodes]
    if not all(map(all, found)):
        return None
    axes = {sum((axes for _, axes in places), ()) for places in found}
    own = [{each for each, _ in places} for places in found] == [{each} for each in cells]
    table, sizes = nodes[0].args[0], sizes_of(nodes[0].args[0])[skipped:]
    if not own or sizes[0] != tokens or not are_same(tuple(each.args[0] for each in nodes)):
        raise Declined("its experts do not read the same tokens' rows")
    table = call(aten.select.int, table, 0, 0) if skipped else table
    if axes == {("token", "slot")} and sizes[1] in (slots, 1):
        table, slots = call(aten.flatten.using_ints, table, 0, 1), slots // sizes[1]
    elif axes != {("token",)}:
        raise Declined("it looks up neither by token, nor by token and slot")
    rows: fx.Node = table if slots == 1 else call(aten.repeat_interleave.self_int, table, slots, 0)
    return rows


def _has_unit_batch(node: Any) -> bool:
    """Whether a node is `x[None, tokens]`."""
    return op_of(node) == "index" and node.args[1][0] is None and sizes_of(node)[0] == 1


@rule(aten.cat.default, name="reroll")
def _reroll_split(node: Any) -> fx.Node | None:
    results = tuple(node.args[0])
    split = results[0]
    while _counts_of(split) is None:
        if not has_free_unbacked_symbols(split.meta.get("val", 0)) or not split.all_input_nodes:
            return None
        split = split.all_input_nodes[0]
    x, counts = split.args[0], _counts_of(split)
    if argument(node, "dim") != 0 or len(results) != sizes_of(counts)[0]:
        raise Declined("it does not join the rows of every expert")

    def leaf(nodes: Alike) -> Any:
        pieces = [(each.target, each.args) for each in nodes]
        return x if pieces == [(operator.getitem, (split, i)) for i in range(len(nodes))] else None

    count = sizes_of(x)[0]
    count = count if isinstance(count, int) else call(aten.sym_size.int, x, 0)
    settings = {"device": x.meta["val"].device}
    rows = node.graph.call_function(aten.arange.default, (count,), settings)
    ends = call(aten.cumsum.default, counts, 0)
    experts = node.graph.call_function(aten.searchsorted.Tensor, (ends, rows), {"right": True})
    return Rows(leaf, experts).of(results)
