"""A sharding problem as the graph that `search` labels.

Its nodes are the ops, labelled by strategy, and its edges price the reshardings between them. A
tensor with several readers has a node of its own, labelled by the placements to which it is brought
once for all of them. The copies of a repeated layer share their nodes.
"""

import functools
import statistics
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import networkx as nx
import numpy as np
from torch import nn

from fxlathe.passes.graphs import attribute
from fxlathe.sharding_prop.costs import Costs, Machine
from fxlathe.sharding_prop.placements import WHOLE, Spec
from fxlathe.sharding_prop.problem import Op, Problem, Value
from fxlathe.sharding_prop.search import IMPOSSIBLE, Array
from fxlathe.sharding_prop.solution import Routes, Solution
from fxlathe.sharding_prop.strategies import Strategies, Strategy
from fxlathe.sharding_prop.units import choose_units

_WHOLE_MATRIX_PENALTY = 1e3
# Fewer repeated ops than this are searched one by one at no cost.
_LEAST_SAVING = 32

_End = tuple[int, tuple[Spec | None, ...]]
"""One end of an edge: a node, and the placements that each of its labels stands for."""


class StrategyGraph:
    def __init__(self, problem: Problem, machine: Machine, *, cut_matrices: bool = False) -> None:
        """With `cut_matrices`, a large weight stays whole only if it cannot be cut."""
        choose_units(problem)
        self.graph = nx.Graph()
        self._solution, self._costs = Solution(problem, machine.price), Costs(problem, machine)
        self._options = _options(problem)
        self._shared: dict[Value, _End] = {}
        self._nodes: dict[Hashable, int] = {}
        self._node_of: dict[Op, int] = {}
        self._edge_table = functools.cache(_edge_table)
        matrices = [op.results[0].nbytes for op in problem.sources if _is_matrix(op)]
        self._large = statistics.median(matrices) / 2 if cut_matrices and matrices else None
        self._add_ops(order := _in_order_of_use(problem))
        for op in order:
            for index, value in enumerate(op.results):
                self._add_uses(value, index)

    def solution(self, labels: dict[int, int]) -> Solution:
        shared = {value: specs[labels[node]] for value, (node, specs) in self._shared.items()}
        for op, options in self._options.items():
            self._solution.take(op, options[labels[self._node_of[op]]], shared)
        return self._solution

    def _node(self, key: Hashable, labels: Iterable[Iterable[Spec | None]]) -> int:
        """The node for `key`. Each label has some placements, which tell what it does by axis."""
        if key not in self._nodes:
            self._nodes[key] = node = len(self._nodes)
            rank = len(self._costs.mesh)
            by_axis = (
                tuple(x[axis] for x in specs if x) for specs in labels for axis in range(rank)
            )
            axes = _numbered(by_axis).reshape(-1, rank)
            self.graph.add_node(
                node, time=np.zeros(len(axes)), memory=np.zeros(len(axes)), axes=axes
            )
        return self._nodes[key]

    def _add_ops(self, order: list[Op]) -> None:
        lists = {id(options): options for options in self._options.values()}
        contents = _numbered(tuple(each[:2] for each in options) for options in lists.values())
        numbers, priced = dict(zip(lists, contents, strict=True)), {}
        shapes = (tuple(value.shape for value in op.results) for op in order)
        signatures = [
            (None if op.is_source else op.node.target, shape, numbers[id(self._options[op])])
            for op, shape in zip(order, shapes, strict=True)
        ]
        for op, signature, first in zip(order, signatures, _first_copies(signatures), strict=True):
            options = self._options[op]
            node = self._node_of[op] = self._node(first, (x.operands + x.results for x in options))
            kinds = (v and (v.nbytes, v.producer.is_weight) for v in (*op.operands, *op.results))
            if (key := (signature, id(options), op.is_stored, *kinds)) not in priced:
                priced[key] = self._own_costs(op, options)
            self.graph.nodes[node]["time"] += priced[key][0]
            self.graph.nodes[node]["memory"] += priced[key][1]

    def _own_costs(self, op: Op, options: list[Strategy]) -> tuple[Array, Array | int]:
        time = np.array([self._costs.compute(op, each) for each in options], float)
        if not op.is_stored:
            return time, 0
        value, specs = op.results[0], [each.results[0] for each in options]
        if self._large is not None and _is_matrix(op) and value.nbytes >= self._large:
            time += [_WHOLE_MATRIX_PENALTY * spec.count(WHOLE) for spec in specs]
        return time, np.array([round(self._costs.nbytes(value, spec)) for spec in specs], float)

    def _add_uses(self, value: Value, index: int) -> None:
        op, routes = value.producer, self._solution.routes(value)
        specs = tuple([each.results[index] for each in self._options[op]])
        source: _End = self._node_of[op], specs
        is_free = specs == (self._solution.problem.whole,) or op.is_stored
        if len(value.uses) > 1 and not is_free and not value.mutable:
            averages = any("avg" in spec for spec in specs)
            common = tuple(spec for spec in routes.specs if averages or "avg" not in spec)
            node = self._node((source[0], index, common), ([spec] for spec in common))
            self._add_edge(routes, source, (node, common), stays=False)
            source = self._shared[value] = node, common
        for user, slot in value.uses:
            wanted = tuple([each.operands[slot] for each in self._options[user]])
            self._add_edge(routes, source, (self._node_of[user], wanted), user.must_stay(slot))

    def _add_edge(self, routes: Routes, source: _End, target: _End, stays: bool) -> None:
        (one, given), (other, wanted) = source, target
        table = self._edge_table(routes, given, wanted, stays)
        if one == other:
            self.graph.nodes[one]["time"] += table.diagonal()
        else:
            before = self.graph.get_edge_data(one, other, {"time": 0})["time"]
            self.graph.add_edge(one, other, time=before + (table if one < other else table.T))


def _edge_table(routes: Routes, given: Any, wanted: Any, stays: bool) -> Array:
    ends = ([routes.index[spec] if spec else 0 for spec in specs] for specs in (given, wanted))
    costs = routes.costs[np.ix_(*ends)].clip(max=IMPOSSIBLE)
    costs = np.where(costs > 0, IMPOSSIBLE, 0) if stays else costs
    return np.where([spec is None for spec in wanted], 0, costs)


def _numbered(items: Iterable[Hashable]) -> Array:
    """Equal numbers for equal items."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(each, len(numbers)) for each in items], dtype=int)


def _is_matrix(op: Op) -> bool:
    return op.is_source and op.is_weight and len(op.results[0].shape) > 1


def _options(problem: Problem) -> dict[Op, list[Strategy]]:
    """Masks, positions and the like stay whole. They cost little, and every layer reads them."""
    strategies = Strategies(problem, useful_only=True)
    options: dict[Op, list[Strategy]] = {}
    firsts: dict[int, list[Strategy]] = {}
    matter = {op for op in problem.sources if _matters(problem, op)}
    for op in problem.ops:
        if any(value and value.producer in matter for value in op.operands):
            matter.add(op)
        every = strategies.of(op)
        is_free = op in matter or op.node.op == "placeholder"
        options[op] = every if is_free else firsts.setdefault(id(every), every[:1])
    return options


def _matters(problem: Problem, source: Op) -> bool:
    value, node = source.results[0], source.node
    if node.meta.get("is_parameter") or value.layout or value.mutable or source.named:
        return True
    if node.op == "get_attr" and len(value.shape) < 2:
        return isinstance(attribute(problem.gm, node.target), nn.Parameter)
    return value.fake.is_floating_point()


def _in_order_of_use(problem: Problem) -> list[Op]:
    """Each weight right before its first reader, so that it falls within its layer."""
    order: list[Op] = []
    for op in problem.ops:
        if not op.is_source:
            order += [x.producer for x in op.operands if x and not op.reads_shape_only] + [op]
    return list(dict.fromkeys(order + problem.ops))


def _first_copies(signatures: Sequence[Hashable]) -> list[int]:
    """For each position, the matching one in the first copy of its repeated stretch, or itself."""
    codes, firsts = _numbered(signatures), list(range(len(signatures)))
    while True:
        saving, period, start = 0, 0, 0
        for shift in range(1, len(codes) // 2 + 1):
            if len(codes) - shift <= saving:
                break
            differing = np.flatnonzero(codes[shift:] != codes[:-shift])
            edges = np.concatenate(([-1], differing, [len(codes) - shift]))
            runs = np.diff(edges) - 1
            if (longest := int(runs.max())) > saving and longest >= shift:
                saving, period, start = longest, shift, int(edges[runs.argmax()]) + 1
        if saving < _LEAST_SAVING:
            return firsts
        stop = start + period + saving
        for position in range(start + period, stop):
            firsts[position] = firsts[position - period]
        codes[start:stop] = -1 - np.arange(start, stop)
