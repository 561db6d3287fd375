"""A strategy for every op, and the cheapest collectives that lead from each to the next."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fxlathe.sharding_prop.placements import (
    PARTIALS,
    WHOLE,
    Mesh,
    Placement,
    Shape,
    ShardingError,
    Spec,
    all_specs,
    along,
    cuts,
    spell,
)
from fxlathe.sharding_prop.problem import Op, Problem, Value
from fxlathe.sharding_prop.strategies import Strategy

LOCAL_KINDS = ("slice", "count_once")

Price = Callable[[str, float, int], float]
"""The cost of a transition from its kind, the bytes held before it and the size of its axis."""


class Transition(NamedTuple):
    """A change of placement on one mesh axis: a collective, or one of `LOCAL_KINDS`."""

    kind: str
    axis: int
    before: Spec
    after: Spec


def _transition(before: Spec, axis: int, new: Placement) -> Transition | None:
    """The one step that gives an axis the placement `new`, if there is one."""
    old, later = before[axis], before[axis + 1 :]
    # A later axis cuts what this one leaves, so it has to let go of the dimension first.
    if new == old or any(isinstance(dim, int) and dim in later for dim in (old, new)):
        return None
    if old == WHOLE:
        kind = "slice" if isinstance(new, int) else "count_once"
    elif new in PARTIALS:
        return None
    elif isinstance(old, int):
        kind = "all_gather" if new == WHOLE else "all_to_all"
    else:
        kind = "all_reduce" if new == WHOLE else "reduce_scatter"
    return Transition(kind, axis, before, (*before[:axis], new, *later))


class _Tensor(NamedTuple):
    """All that the routes of a tensor depend on."""

    shape: Shape
    units: Shape
    nbytes: int
    uncut: tuple[int, ...]
    partials: tuple[str, ...]
    stays: bool


class Routes:
    """All shortest paths between the placements of a tensor, by Floyd and Warshall's method."""

    def __init__(self, tensor: _Tensor, mesh: Mesh, price: Price) -> None:
        every = all_specs(len(tensor.shape), mesh, tensor.partials)
        self.specs = [spec for spec in every if set(spec).isdisjoint(tensor.uncut)]
        self.index = {spec: at for at, spec in enumerate(self.specs)}
        self.costs = np.full((len(self.specs),) * 2, math.inf)
        self._next = np.tile(np.arange(len(self.specs)), (len(self.specs), 1))
        np.fill_diagonal(self.costs, 0)
        self._steps: dict[tuple[int, int], Transition] = {}
        changes = list(itertools.product(range(len(mesh)), {spec[0] for spec in self.specs}))
        for at, spec in enumerate(self.specs):
            sizes = enumerate(zip(tensor.shape, tensor.units, strict=True))
            share = math.prod(float(cuts(*each, along(spec, dim, mesh))[0]) for dim, each in sizes)
            for step in filter(None, (_transition(spec, *change) for change in changes)):
                if step.after in self.index and (not tensor.stays or step.kind in LOCAL_KINDS):
                    self._steps[ends := (at, self.index[step.after])] = step
                    self.costs[ends] = price(step.kind, tensor.nbytes * share, mesh[step.axis])
        for via in range(len(self.specs)):
            through = self.costs[:, via, None] + self.costs[via]
            np.copyto(self._next, self._next[:, via, None].copy(), where=through < self.costs)
            np.minimum(self.costs, through, out=self.costs)

    def cost(self, before: Spec, after: Spec) -> float:
        return float(self.costs[self.index[before], self.index[after]])

    def path(self, before: Spec, after: Spec) -> Iterator[Transition]:
        at, goal = self.index[before], self.index[after]
        while at != goal:
            yield self._steps[at, following := int(self._next[at, goal])]
            at = following


_routes = functools.lru_cache(maxsize=512)(Routes)


def routes_of(value: Value, problem: Problem, price: Price) -> Routes:
    op = value.producer
    kinds = {"sum", "avg", *(op.named or ()), *(each.rule.reduction for each in op.factors)}
    partials = tuple(kind for kind in PARTIALS if kind in kinds)
    uncut = tuple(dim for dim, symbolic in enumerate(value.symbolic) if symbolic and problem.to_run)
    while op.is_weight and op.aliased and (viewed := op.operands[op.aliased[0]]):
        op = viewed.producer
    # A weight that the user has not placed is stored where it is needed, and is never sent, not
    # even through a view such as its transpose.
    stays = op.named is None and (value.layout is not None or (op.is_weight and op.is_source))
    tensor = _Tensor(value.shape, value.units, value.nbytes, uncut, partials, stays)
    return _routes(tensor, problem.mesh, price)


class Solution:
    """Filled op by op, in the order of the graph. A resharded tensor serves its later readers."""

    def __init__(self, problem: Problem, price: Price) -> None:
        self.problem = problem
        self.routes = functools.cache(lambda value: routes_of(value, problem, price))
        self.strategies: dict[Op, Strategy] = {}
        self.transitions: dict[tuple[Op, int], list[Transition]] = {}
        """What has to happen to an operand first. Each starts from placements that exist."""
        self._versions: dict[Value, list[Spec]] = {}
        """The placements in which each tensor exists, its own first."""

    def spec(self, value: Value) -> Spec:
        return self._versions[value][0]

    def cost(self, op: Op, slot: int, wanted: Spec | None) -> float:
        """The price of giving an op its operand as it wants it."""
        value = op.operands[slot]
        if value is None or wanted is None or wanted in self._versions[value]:
            return 0
        if op.must_stay(slot):
            return math.inf
        return min(self.routes(value).cost(spec, wanted) for spec in self._versions[value])

    def take(self, op: Op, strategy: Strategy, shared: Mapping[Value, Any] | None = None) -> None:
        """A tensor in `shared` is first brought to those placements, once for all its readers."""
        self.strategies[op] = strategy
        for slot, (value, wanted) in enumerate(zip(op.operands, strategy.operands, strict=True)):
            if value is None or wanted is None or wanted in self._versions[value]:
                continue
            if self.cost(op, slot, wanted) == math.inf:
                raise ShardingError(
                    f"{op.node.name} writes to or views {value.producer.node.name}, which is "
                    f"{spell(self.spec(value))} and cannot be copied, because the graph "
                    "writes to it. Shard another dimension of it, or name it as Replicate()."
                )
            routes, known = self.routes(value), list(self._versions[value])
            steps = self.transitions[op, slot] = []
            for goal in ((shared or {}).get(value, wanted), wanted):
                path = list(routes.path(min(known, key=lambda spec: routes.cost(spec, goal)), goal))
                steps += path
                known += [step.after for step in path]
            if not value.mutable:  # A later write would leave the copies stale.
                self._versions[value] = known
        for value, spec in zip(op.results, strategy.results, strict=True):
            self._versions[value] = [spec]

    def collectives(self) -> collections.Counter[str]:
        kinds = (step.kind for steps in self.transitions.values() for step in steps)
        return collections.Counter(kind for kind in kinds if kind not in LOCAL_KINDS)
