"""Picks one label for each node of a networkx graph, so that the total time is least.

    minimise    the sum of node["time"][label] and of edge["time"][label, label]
    subject to  the sum of node["memory"][label] <= limit

Variable elimination solves the first line exactly, and quickly because a network's graph is nearly
a chain. The limit becomes a price on memory (a Lagrange multiplier), with branch and bound for what
no price can reach.
"""

import heapq
import itertools
import math
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Allowed = dict[int, Array]

IMPOSSIBLE = 1e30
_LARGEST_TABLE = 4_000_000
# Counted in table entries and not in seconds, so that every rank stops at the same point.
_BUDGET = 600_000_000
_ENTRIES_PER_NODE = 20_000
_TOLERANCE = 1e-12


class Labelling(NamedTuple):
    labels: dict[int, int]
    time: float
    memory: float


class Search:
    """Nodes are numbers. An edge's table has a row for each label of the smaller one.

    `node["axes"][label]` tells what a label does on each mesh axis, and label 0 does nothing.
    """

    def __init__(self, graph: nx.Graph) -> None:
        self.graph = graph
        self.exact = True
        """False once a table was too large, or the search too long, to prove its result best."""
        self._spent = 0
        tables = [each[-1] for each in (*graph.nodes(data="time"), *graph.edges(data="time"))]
        # A price at which one byte outweighs all time.
        self._memory_first = 1 + sum(t.max(where=t < IMPOSSIBLE, initial=0) for t in tables)

    def smallest(self) -> Labelling:
        return self._solve(self._memory_first, {})

    def fastest(self, limit: float = math.inf) -> Labelling | None:
        best: Labelling | None = None
        order = itertools.count()
        open_cases: list[tuple[float, int, Allowed]] = [(0, next(order), {})]
        while open_cases:
            bound, _, allowed = heapq.heappop(open_cases)
            if best and bound >= best.time * (1 - _TOLERANCE):
                break
            if best and self._spent > _BUDGET:
                self.exact = False
                break
            fits, too_large, bound = self._bracket(limit, allowed)
            if fits and (best is None or fits.time < best.time):
                best = fits
            if fits and too_large:
                for case in self._branches(fits, too_large, allowed):
                    heapq.heappush(open_cases, (bound, next(order), case))
        return best

    def _bracket(
        self, limit: float, allowed: Allowed
    ) -> tuple[Labelling | None, Labelling | None, float]:
        """The two labellings between which the best price on memory cannot choose, and a bound."""
        large = self._solve(0, allowed)
        if large.memory <= limit or large.time >= IMPOSSIBLE:
            return (large if large.time < IMPOSSIBLE else None), None, large.time
        small = self._solve(self._memory_first, allowed)
        if small.memory > limit or small.time >= IMPOSSIBLE:
            return None, None, math.inf
        while True:
            price = max(small.time - large.time, 0) / (large.memory - small.memory)
            middle, level = self._solve(price, allowed), large.time + price * large.memory
            better = middle.time + price * middle.memory < level * (1 - _TOLERANCE)
            if not (better and small.memory <= middle.memory <= large.memory):
                return small, large, level - price * limit
            small, large = (middle, large) if middle.memory <= limit else (small, middle)

    def _branches(self, small: Labelling, large: Labelling, allowed: Allowed) -> list[Allowed]:
        memory = nx.get_node_attributes(self.graph, "memory")
        node = max(memory, key=lambda n: memory[n][large.labels[n]] - memory[n][small.labels[n]])
        below = memory[node] <= memory[node][small.labels[node]]
        return [allowed | {node: allowed.get(node, True) & side} for side in (below, ~below)]

    def _solve(self, price: float, allowed: Allowed) -> Labelling:
        nodes = self.graph.nodes
        own = {
            n: np.where(allowed.get(n, True), at["time"] + price * at["memory"], IMPOSSIBLE)
            for n, at in nodes.items()
        }
        labels = dict.fromkeys(nodes, 0)
        rank = next(iter(nodes.values()))["axes"].shape[1]
        self.exact &= rank <= 2
        # Tables grow a hundredfold with each mesh axis, so more than two are taken in pairs.
        for free in itertools.combinations(range(rank), min(rank, 2)):
            held = [axis for axis in range(rank) if axis not in free]
            domains = {
                n: np.flatnonzero((at["axes"][:, held] == at["axes"][labels[n], held]).all(1))
                for n, at in nodes.items()
            }
            labels = self._eliminate(own, domains)
        time = sum(at["time"][labels[n]] for n, at in nodes.items())
        for one, other, table in self.graph.edges(data="time"):
            time += table[labels[min(one, other)], labels[max(one, other)]]
        if not all(mask[labels[node]] for node, mask in allowed.items()):
            time = IMPOSSIBLE
        memory = sum(at["memory"][labels[n]] for n, at in nodes.items())
        return Labelling(labels, float(time), float(memory))

    def _order(self, domains: dict[int, Array]) -> list[int]:
        """The nodes, smallest table first. Cuts a domain to one label if a table is too large."""
        rest = nx.Graph(self.graph.subgraph(n for n in domains if len(domains[n]) > 1).edges)
        order = [node for node in domains if node not in rest]

        def entries(node: int) -> int:
            return math.prod(len(domains[each]) for each in (node, *rest[node]))

        queue = sorted((entries(node), node) for node in rest)
        while queue:
            size, node = heapq.heappop(queue)
            if node not in rest or size != entries(node):
                continue
            if size > _LARGEST_TABLE:
                heapq.heappush(queue, (size, node))
                node = max(sorted(rest), key=rest.degree)
                domains[node], self.exact = domains[node][:1], False
            neighbours = list(rest[node])
            if len(domains[node]) > 1:
                rest.add_edges_from(itertools.combinations(neighbours, 2))
            rest.remove_node(node)
            order.append(node)
            for each in neighbours:
                heapq.heappush(queue, (entries(each), each))
        return order

    def _eliminate(self, own: dict[int, Array], domains: dict[int, Array]) -> dict[int, int]:
        order = self._order(domains)
        position = {node: at for at, node in enumerate(order)}
        buckets: dict[int, list[tuple[list[int], Array]]] = {node: [] for node in order}

        def keep(scope: list[int], table: Array) -> None:
            """`scope` is sorted. Nodes that have one label are left out of it."""
            if scope := [node for node in scope if len(domains[node]) > 1]:
                buckets[min(scope, key=position.__getitem__)].append((scope, table))

        for node in order:
            keep([node], own[node][domains[node]])
        for one, other, table in self.graph.edges(data="time"):
            pair = sorted((one, other))
            keep(pair, table[np.ix_(*(domains[node] for node in pair))])
        choices = []
        for node in order:
            if not buckets[node]:
                continue
            scope = sorted({each for names, _ in buckets[node] for each in names})
            total: Any = sum(
                table.reshape([len(domains[each]) if each in names else 1 for each in scope])
                for names, table in buckets[node]
            )
            self._spent += total.size + _ENTRIES_PER_NODE
            axis = scope.index(node)
            del scope[axis]
            choices.append((node, scope, total.argmin(axis)))
            keep(scope, total.min(axis))
        picked = dict.fromkeys(order, 0)
        for node, scope, best in reversed(choices):
            picked[node] = int(best[tuple(picked[each] for each in scope)])
        return {node: int(domains[node][at]) for node, at in picked.items()}
