"""Chooses the multiples on which each dimension is cut, so that neighbouring ops agree.

The 576 outputs of a query projection that feeds 3 KV heads are cut on multiples of 192. This is
only a choice: `strategies` checks for itself that the cuts of an op's dimensions match.
"""

import math
from fractions import Fraction
from typing import NamedTuple

from networkx.utils import UnionFind

from fxlathe.sharding_prop.placements import Mesh, along, common_grain, cuts
from fxlathe.sharding_prop.problem import Problem, Value

Dimension = tuple[Value, int]


class _Family(NamedTuple):
    """Dimensions that are cut at the same fractions."""

    grain: Fraction
    given: set[tuple[int, Mesh]]
    """The sizes and parts of those that arrive or leave cut as torch cuts them."""


def _links(problem: Problem) -> list[tuple[Fraction, list[Dimension]]]:
    """Plain links first. Those that make a cut coarser can then be weighed as a whole."""
    plain, coarse = [], []
    for op in problem.ops:
        for factors in op.factors:
            found = op.dimensions(factors)
            for letter, grain in factors.grains.items():
                sizes = {value.shape[dim] for value, dim in found[letter]}
                if sizes == {grain.denominator} and grain.numerator == 1:
                    plain.append((grain, found[letter]))
                elif 0 not in sizes:
                    coarse.append((grain, found[letter]))
    return plain + coarse


def choose_units(problem: Problem) -> None:
    """Sets `Value.units`."""
    sets, families = UnionFind(), dict[Dimension, _Family]()

    def family(root: Dimension) -> _Family:
        if root not in families:
            value, dim = root
            source, size = value.producer, value.shape[dim]
            arrives = source.named if source.holds_share or not source.is_weight else None
            specs = filter(None, (arrives, value.leaves_as))
            given = {(size, along(spec, dim, problem.mesh)) for spec in specs}
            families[root] = _Family(Fraction(1, size), given)
        return families[root]

    for grain, dimensions in _links(problem):
        roots = list(dict.fromkeys(sets[dimension] for dimension in dimensions))
        members = list(map(family, roots))
        for member in members:
            grain = grain if member.grain == grain else common_grain(grain, member.grain)
        given = set().union(*(member.given for member in members))
        if any(member.grain != grain for member in members):
            leaves_ranks_idle = math.ceil(1 / grain) < max(*problem.mesh, 2)
            moves = (cuts(n, int(grain * n), parts) != cuts(n, 1, parts) for n, parts in given)
            if leaves_ranks_idle or any(moves):
                continue
        sets.union(*roots)
        families[sets[roots[0]]] = _Family(grain, given)

    for value in (value for op in problem.ops for value in op.results):
        value.units = tuple(
            int(family(sets[value, dim]).grain * size) if size else 1
            for dim, size in enumerate(value.shape)
        )
