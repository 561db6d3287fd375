"""A sharding problem as the graph that `search` labels.

Its nodes are the ops, labelled by strategy, and its edges price the reshardings between them. A
tensor with several readers has a node of its own, labelled by the placements to which it is brought
once for all of them. The copies of a repeated layer share their nodes.
"""

import dataclasses
import statistics
from collections.abc import Hashable, Sequence
from typing import Any

import networkx as nx
import numpy as np
from torch import nn

from fxlathe.passes.graphs import attribute
from fxlathe.sharding_prop.costs import Costs, Machine
from fxlathe.sharding_prop.placements import WHOLE, Spec, replicated
from fxlathe.sharding_prop.problem import Op, Problem, Value
from fxlathe.sharding_prop.repeats import first_occurrences
from fxlathe.sharding_prop.routes import Router
from fxlathe.sharding_prop.search import IMPOSSIBLE, Array
from fxlathe.sharding_prop.solution import Solution, must_stay
from fxlathe.sharding_prop.strategies import Strategies, Strategy
from fxlathe.sharding_prop.units import choose_units

_WHOLE_MATRIX_PENALTY = 1e3


@dataclasses.dataclass(frozen=True)
class _End:
    """One end of an edge: a node, and the placements that each of its labels stands for."""

    node: int
    specs: Sequence[Spec | None]
    key: Hashable


def is_stored(op: Op) -> bool:
    """Whether a rank's share of it counts towards the memory limit."""
    return op.is_source and bool(op.results) and (op.is_weight or op.results[0].mutable)


class Choices:
    def __init__(
        self, problem: Problem, machine: Machine, *, static_only: bool, cut_matrices: bool = False
    ) -> None:
        """With `cut_matrices`, a large weight stays whole only if it cannot be cut."""
        choose_units(problem)
        self.problem, self.costs = problem, Costs(problem, machine)
        self.router = Router(problem, machine.price, static_only=static_only)
        self.graph = nx.Graph()
        self.options = _options(problem, static_only)
        self.node_of: dict[Op, int] = {}
        self._shared: dict[Value, _End] = {}
        self._nodes: dict[Hashable, int] = {}
        self._tables: dict[Hashable, Any] = {}
        matrices = [op.results[0].nbytes for op in problem.sources if _is_matrix(op)]
        self._large = statistics.median(matrices) / 2 if cut_matrices and matrices else None
        order = _in_order_of_use(problem)
        firsts = first_occurrences([self._signature(op) for op in order])
        for op, first in zip(order, firsts, strict=True):
            self._add_op(op, first)
        for op in order:
            for index, value in enumerate(op.results):
                self._add_uses(value, index)

    def solution(self, labels: dict[int, int]) -> Solution:
        shared: dict[Value, Any] = {
            v: end.specs[labels[end.node]] for v, end in self._shared.items()
        }
        solution = Solution(self.problem, self.router, shared)
        for op in self.problem.ops:
            solution.take(op, self.options[op][labels[self.node_of[op]]])
        return solution

    def _signature(self, op: Op) -> Hashable:
        options = self.options[op]
        if (key := ("options", id(options))) not in self._tables:
            listed = tuple((each.operands, each.results) for each in options)
            self._tables[key] = self._tables.setdefault(listed, len(self._tables))
        target = None if op.is_source else op.node.target
        return target, tuple(value.shape for value in op.results), self._tables[key]

    def _node(self, key: Hashable, columns: Sequence[Sequence[Spec | None]]) -> int:
        """The node for `key`. Each label has some placements, which tell what it does by axis."""
        if key not in self._nodes:
            node = self._nodes[key] = len(self._nodes)
            numbers: dict[Hashable, int] = {}
            axes = [
                [
                    numbers.setdefault(tuple(spec[axis] for spec in specs if spec), len(numbers))
                    for axis in range(len(self.problem.mesh))
                ]
                for specs in columns
            ]
            zeros = np.zeros(len(columns))
            self.graph.add_node(node, time=zeros, memory=zeros.copy(), axes=np.array(axes))
        return self._nodes[key]

    def _add_op(self, op: Op, first: int) -> None:
        options = self.options[op]
        if first not in self._nodes:
            self._node(first, [(*each.operands, *each.results) for each in options])
        node = self.node_of[op] = self._nodes[first]
        kinds = tuple(v and (v.nbytes, v.producer.is_weight) for v in (*op.operands, *op.results))
        if (key := (self._signature(op), id(options), kinds, is_stored(op))) not in self._tables:
            self._tables[key] = self._own_costs(op, options)
        for name, costs in zip(("time", "memory"), self._tables[key], strict=True):
            self.graph.nodes[node][name] += costs

    def _own_costs(self, op: Op, options: list[Strategy]) -> tuple[Array, Array]:
        time = np.array([float(self.costs.compute(op, each)) for each in options])
        if not is_stored(op):
            return time, np.zeros(len(options))
        value, specs = op.results[0], [each.results[0] for each in options]
        if self._large is not None and _is_matrix(op) and value.nbytes >= self._large:
            time += [_WHOLE_MATRIX_PENALTY * spec.count(WHOLE) for spec in specs]
        return time, np.array([round(self.costs.nbytes(value, spec)) for spec in specs], float)

    def _add_uses(self, value: Value, index: int) -> None:
        op, routes = value.producer, self.router.of(value)
        options = self.options[op]
        specs = [each.results[index] for each in options]
        source = _End(self.node_of[op], specs, (id(options), "result", index))
        is_free = specs == [replicated(self.problem.mesh)] or is_stored(op)
        if len(value.uses) > 1 and not is_free and not value.mutable:
            places = {place for spec in specs for place in spec}
            common = [spec for spec in routes.specs if "avg" in places or "avg" not in spec]
            node = self._node((source.node, index, tuple(common)), [[spec] for spec in common])
            shared = self._shared[value] = _End(node, common, len(common))
            self._add_edge(value, source, shared, stays=False)
            source = shared
        for user, slot in value.uses:
            wanted = [each.operands[slot] for each in self.options[user]]
            target = _End(self.node_of[user], wanted, (id(self.options[user]), slot))
            self._add_edge(value, source, target, stays=must_stay(user, slot))

    def _add_edge(self, value: Value, source: _End, target: _End, *, stays: bool) -> None:
        routes = self.router.of(value)
        if (key := (id(routes), source.key, target.key, stays)) not in self._tables:
            rows, columns = (
                [routes.index[s] if s else 0 for s in e.specs] for e in (source, target)
            )
            costs = routes.costs[np.ix_(rows, columns)].clip(max=IMPOSSIBLE)
            costs = np.where(costs > 0, IMPOSSIBLE, 0) if stays else costs
            self._tables[key] = costs * [spec is not None for spec in target.specs]
        table = self._tables[key]
        if source.node == target.node:
            self.graph.nodes[source.node]["time"] += table.diagonal()
            return
        table = table if source.node < target.node else table.T
        before = self.graph.get_edge_data(source.node, target.node, {"time": 0})["time"]
        self.graph.add_edge(source.node, target.node, time=before + table)


def _is_matrix(op: Op) -> bool:
    return op.is_source and op.is_weight and len(op.results[0].shape) > 1


def _options(problem: Problem, static_only: bool) -> dict[Op, list[Strategy]]:
    """Masks, positions and the like stay whole. They cost little, and every layer reads them."""
    strategies = Strategies(problem, static_only=static_only, useful_only=True)
    options: dict[Op, list[Strategy]] = {}
    firsts: dict[int, list[Strategy]] = {}
    matter: set[Op] = set()
    for op in problem.ops:
        operands = [value.producer for value in op.operands if value is not None]
        if _matters(problem, op) if op.is_source else not matter.isdisjoint(operands):
            matter.add(op)
        every = strategies.of(op)
        is_free = op in matter or (op.node.op == "placeholder")
        options[op] = every if is_free else firsts.setdefault(id(every), every[:1])
    return options


def _matters(problem: Problem, op: Op) -> bool:
    if not op.results:
        return False
    value, node = op.results[0], op.node
    if node.meta.get("is_parameter") or value.layout or value.mutable or op.named:
        return True
    if node.op == "get_attr" and len(value.shape) < 2:
        return isinstance(attribute(problem.gm, node.target), nn.Parameter)
    return value.fake.is_floating_point()


def _in_order_of_use(problem: Problem) -> list[Op]:
    """Each weight right before its first reader, so that it falls within its layer."""
    order: dict[Op, None] = {}
    for op in problem.ops:
        if not op.is_source:
            sources = (value.producer for value in op.operands if value is not None)
            order |= dict.fromkeys((*sources, op) if not op.reads_shape_only else (op,))
    return list(order | dict.fromkeys(problem.ops))
