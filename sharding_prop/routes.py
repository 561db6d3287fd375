"""The cheapest series of collectives from any placements of a tensor to any others."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fxlathe.sharding_prop.placements import PARTIALS, WHOLE, Mesh, Place, Spec, all_specs
from fxlathe.sharding_prop.problem import Op, Problem, Value
from fxlathe.sharding_prop.strategies import share

LOCAL_KINDS = ("slice", "count_once")


class Step(NamedTuple):
    """A change of placement on one mesh axis."""

    axis: int
    before: Spec
    after: Spec

    @property
    def kind(self) -> str:
        old, new = self.before[self.axis], self.after[self.axis]
        if old == WHOLE:
            return "slice" if isinstance(new, int) else "count_once"
        if isinstance(old, int):
            return "all_gather" if new == WHOLE else "all_to_all"
        return "all_reduce" if new == WHOLE else "reduce_scatter"


def sent(kind: str, held: Any, ranks: Any) -> Any:
    """The bytes that a rank sends in a ring, if it `held` so many before. For sympy too."""
    if kind in LOCAL_KINDS:
        return 0
    if kind == "all_gather":
        return held * (ranks - 1)
    return held * (ranks - 1) / ranks * (2 if kind == "all_reduce" else 1)


Price = Callable[[str, float, int], float]
"""The cost of a step from its kind, the bytes held before it and the size of its axis."""


def by_bytes(kind: str, held: float, ranks: int) -> float:
    """Among routes that send as much, the one with the fewest steps wins."""
    return float(sent(kind, held, ranks)) + (1e-6 if kind in LOCAL_KINDS else 1e-3)


class Routes:
    """All shortest paths between the placements of tensors that are alike."""

    def __init__(self, specs: list[Spec], prices: dict[Step, float]) -> None:
        self.specs, self.index = specs, {spec: at for at, spec in enumerate(specs)}
        self.costs: NDArray[np.float64] = np.full((len(specs),) * 2, math.inf)
        self._next = np.tile(np.arange(len(specs)), (len(specs), 1))
        np.fill_diagonal(self.costs, 0)
        for step, price in prices.items():
            self.costs[self.index[step.before], self.index[step.after]] = price
        for via in range(len(specs)):
            through = self.costs[:, via, None] + self.costs[via]
            better = through < self.costs
            self.costs = np.where(better, through, self.costs)
            self._next = np.where(better, self._next[:, via, None], self._next)

    def cost(self, before: Spec, after: Spec) -> float:
        return float(self.costs[self.index[before], self.index[after]])

    def steps(self, before: Spec, after: Spec) -> list[Step]:
        steps = []
        while before != after:
            following = self.specs[self._next[self.index[before], self.index[after]]]
            axis = next(at for at, place in enumerate(before) if place != following[at])
            steps.append(Step(axis, before, following))
            before = following
        return steps


class Router:
    """Gives each tensor of a graph its `Routes`."""

    def __init__(self, problem: Problem, price: Price, *, static_only: bool) -> None:
        self.mesh: Mesh = problem.mesh
        self._price, self._static_only = price, static_only
        self._routes: dict[Hashable, Routes] = {}

    def of(self, value: Value) -> Routes:
        producer = value.producer
        kinds = {"sum", *(producer.named or ()), *(f.rule.reduction for f in producer.factors)}
        partials = tuple(kind for kind in PARTIALS if kind in kinds or kind == "avg")
        # A weight that the user has not placed is stored where it is needed, and never sent.
        owner = _owner(producer)
        stays = value.layout is not None or (owner.is_weight and owner.is_source)
        stays &= owner.named is None
        key = value.shape, value.units, value.symbolic, value.nbytes, partials, stays
        if key not in self._routes:
            specs = [
                spec
                for spec in all_specs(len(value.shape), self.mesh, partials)
                if not (self._static_only and any(value.symbolic[d] for d in _dims(spec)))
            ]
            prices = {}
            for spec in specs:
                held = value.nbytes * share(value, spec, self.mesh)
                for step in _steps_from(spec, set(specs)):
                    if not stays or step.kind in LOCAL_KINDS:
                        prices[step] = self._price(step.kind, held, self.mesh[step.axis])
            self._routes[key] = Routes(specs, prices)
        return self._routes[key]


def _owner(op: Op) -> Op:
    """For a view of a weight, such as its transpose, the op whose memory it is."""
    viewed = op.operands[op.aliased[0]] if op.is_weight and op.aliased else None
    return op if viewed is None else _owner(viewed.producer)


def _dims(spec: Spec) -> list[int]:
    return [place for place in spec if isinstance(place, int)]


def _steps_from(spec: Spec, specs: set[Spec]) -> Iterator[Step]:
    places: set[Place] = {each[0] for each in specs}
    for (axis, old), new in itertools.product(enumerate(spec), sorted(places, key=str)):
        after = (*spec[:axis], new, *spec[axis + 1 :])
        # A later axis cuts what this one leaves, so it has to let go of the dimension first.
        nested = any(dim in spec[axis + 1 :] for dim in _dims((old, new)))
        if new != old and after in specs and not nested and (old == WHOLE or new not in PARTIALS):
            yield Step(axis, spec, after)
