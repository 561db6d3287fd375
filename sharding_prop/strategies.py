"""Every way in which an op can run on a mesh with no communication of its own."""

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch

from fxlathe.passes.effects import name_of
from fxlathe.sharding_prop.placements import (
    LINEAR_PARTIALS,
    WHOLE,
    Place,
    Spec,
    all_specs,
    axes_of,
    commutes,
    cuts,
    replicated,
)
from fxlathe.sharding_prop.problem import Op, Problem, Value
from fxlathe.sharding_prop.rule import Factors, Letters
from fxlathe.sharding_prop.units import dimensions_of


class Strategy(NamedTuple):
    """The placements that an op takes, and those that it then gives."""

    operands: tuple[Spec | None, ...]
    """None for an operand that may be placed in any way."""
    results: tuple[Spec, ...]
    factors: Factors | None = None
    letters: tuple[str | None, ...] = ()
    """The factor that each mesh axis cuts."""


class _Move(NamedTuple):
    """A strategy on one mesh axis: the places of the operands, then those of the results."""

    places: tuple[Place, ...]
    letter: str | None = None


def _is_packed_at_run_time(value: Value) -> bool:
    """Such as an expert that a router picks. Every call would have to cut it again."""
    return value.layout is not None and not (value.producer.is_weight or value.producer.is_source)


def _may_overflow(op: Op) -> bool:
    """Whether an op's numbers or its type can make a finite term of a sum infinite.

    Terms may have opposite signs, or be zero. So their sum is then NaN, where the op on the whole
    value gives infinity or a finite result. Any float tensor among the factors can do the same.
    """
    name = name_of(op.node)
    if name in ("mul", "div"):
        factor = op.node.args[1]
        if not isinstance(factor, int | float):
            return True
        return not (abs(factor) <= 1 if name == "mul" else abs(factor) >= 1)
    numbers = (op.node.kwargs.get(key, 1) for key in ("alpha", "beta"))
    halves = [value.fake.dtype == torch.float16 for value in (*op.operands, *op.results) if value]
    narrows = bool(op.results) and halves[-1] and not all(halves)
    return narrows or not all(isinstance(n, int | float) and abs(n) <= 1 for n in numbers)


def _describe(value: Value | None) -> Hashable:
    if value is None:
        return None
    kind = value.fake.dtype, value.mutable, _is_packed_at_run_time(value)
    return value.shape, value.units, value.symbolic, kind


class Strategies:
    """Lists the strategies of each op, the replicated one first. Ops that are alike share one."""

    def __init__(
        self,
        problem: Problem,
        *,
        static_only: bool,
        useful_only: bool = False,
        averages: bool = False,
    ) -> None:
        """`static_only` cuts no symbolic size. `useful_only` makes no cut that shrinks nothing.

        `static_only` is for graphs that run, and also keeps partial sums from turning to NaN.
        `Partial("avg")` passes through ops if an input is one, or with `averages`.
        """
        self.mesh, self.static_only, self.useful_only = problem.mesh, static_only, useful_only
        named = {place for op in problem.sources for place in op.named or ()}
        self._passing = LINEAR_PARTIALS if averages or "avg" in named else ("sum",)
        self._lists: dict[Hashable, list[Strategy]] = {}

    def of(self, op: Op) -> list[Strategy]:
        tensors = tuple(map(_describe, (*op.operands, *op.results)))
        kind = op.node.op, op.is_source, op.reads_shape_only, op.named, bool(op.aliased)
        overflows = self.static_only and _may_overflow(op)
        key = kind, overflows, tuple(map(id, op.factors)), len(op.operands), tensors
        if key not in self._lists:
            self._lists[key] = list(self._list(op))
        return self._lists[key]

    def _list(self, op: Op) -> Iterator[Strategy]:
        if op.named is not None:
            yield Strategy((), (op.named,))
        elif op.is_source and len(op.results) == 1:
            (value,) = op.results
            for spec in all_specs(len(value.shape), self.mesh):
                dims = {place for place in spec if isinstance(place, int)}
                if all(self._may_cut(value, dim, axes_of(spec, dim)) for dim in dims):
                    yield Strategy((), (spec,))
        elif op.node.op == "output":
            whole = replicated(self.mesh)
            yield Strategy(tuple((value and value.leaves_as) or whole for value in op.operands), ())
        elif not op.factors:
            whole = replicated(self.mesh)
            wanted = None if op.reads_shape_only else whole
            yield Strategy((wanted,) * len(op.operands), (whole,) * len(op.results))
        for factors in op.factors:
            yield from self._by_rule(op, factors)

    def _may_cut(self, value: Value, dim: int, axes: tuple[int, ...]) -> bool:
        if (self.static_only and value.symbolic[dim]) or _is_packed_at_run_time(value):
            return False
        if not self.useful_only:
            return True
        parts = tuple(self.mesh[axis] for axis in axes)
        before, after = (cuts(value.shape[dim], value.units[dim], p) for p in (parts[:-1], parts))
        return after[0] < before[0] and min(parts) > 1

    def _by_rule(self, op: Op, factors: Factors) -> Iterator[Strategy]:
        grains, dimensions = dict(factors.grains), dimensions_of(op, factors)
        matching: dict[tuple[str, tuple[int, ...]], bool] = {}

        def cuts_match(letter: str, axes: tuple[int, ...]) -> bool:
            if (letter, axes) not in matching:
                parts = tuple(self.mesh[axis] for axis in axes)
                ends = {cuts(v.shape[dim], v.units[dim], parts) for v, dim in dimensions[letter]}
                matching[letter, axes] = (
                    len(ends) == 1
                    and all(end == 1 or end % grains[letter] == 0 for end in ends.pop())
                    and all(self._may_cut(v, dim, axes) for v, dim in dimensions[letter])
                )
            return matching[letter, axes]

        terms, count = (*factors.operands, *factors.results), len(op.operands)
        for moves in itertools.product(list(self._moves(op, factors)), repeat=len(self.mesh)):
            letters = tuple(move.letter for move in moves)
            specs = list(zip(*(move.places for move in moves), strict=True))
            cut = {letter for letter in letters if letter}
            axes = {each: tuple(a for a, x in enumerate(letters) if x == each) for each in cut}
            if commutes(specs[-1]) and all(itertools.starmap(cuts_match, axes.items())):
                operands = tuple(None if terms[at] is None else specs[at] for at in range(count))
                yield Strategy(operands, tuple(specs[count:]), factors, letters)

    def _moves(self, op: Op, factors: Factors) -> Iterator[_Move]:
        rule, tensors = factors.rule, (*op.operands, *op.results)
        terms = (*factors.operands, *factors.results)
        results = range(len(op.operands), len(terms))
        yield _Move((WHOLE,) * len(terms))

        def can_be_partial(slots: set[int]) -> bool:
            values = [value for slot in slots if (value := tensors[slot]) is not None]
            return not any(value.mutable or value.fake.dtype == torch.bool for value in values)

        for letter, _ in factors.grains:
            partial = {*rule.added, *results} if letter in rule.summed else set()
            if can_be_partial(partial):
                places = (
                    rule.reduction if slot in partial else _place(letters, letter)
                    for slot, letters in enumerate(terms)
                )
                yield _Move(tuple(places), letter)
        for group, kind in itertools.product(rule.linear, self._passing):
            partial = {*group, *rule.added, *results}
            fakes = (value.fake for at in partial if (value := tensors[at]))
            # Terms that are rounded to integers or to 8 bits do not add up to the rounded sum.
            fine = all(fake.is_floating_point() and fake.itemsize > 1 for fake in fakes)
            if self.static_only:
                others = (
                    tensors[at] for at, t in enumerate(terms) if t is not None and at not in partial
                )
                scaled = any(each and each.fake.is_floating_point() for each in others)
                fine = fine and not (scaled or _may_overflow(op))
            if can_be_partial(partial) and fine:
                yield _Move(tuple(kind if slot in partial else WHOLE for slot in range(len(terms))))


def _place(letters: Letters | None, letter: str) -> Place:
    return letters.index(letter) if letters and letter in letters else WHOLE


def share(value: Value, spec: Spec, mesh: tuple[int, ...]) -> float:
    """The fraction of a tensor that the first rank holds, which no other exceeds."""
    dims = {place for place in spec if isinstance(place, int)}
    parts = {dim: tuple(mesh[axis] for axis in axes_of(spec, dim)) for dim in dims}
    return math.prod(float(cuts(value.shape[d], value.units[d], p)[0]) for d, p in parts.items())
