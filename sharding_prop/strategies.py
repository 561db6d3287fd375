"""Every way in which an op can run on a mesh with no communication of its own."""

import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch

from fxlathe.passes.effects import name_of
from fxlathe.sharding_prop.placements import (
    LINEAR_PARTIALS,
    WHOLE,
    Mesh,
    Placement,
    Spec,
    all_specs,
    along,
    commutes,
    cut_dims,
    cuts,
)
from fxlathe.sharding_prop.problem import Op, Problem, Value
from fxlathe.sharding_prop.rule import Factors


class Strategy(NamedTuple):
    """The placements that an op takes, and those that it then gives."""

    operands: tuple[Spec | None, ...]
    """None for an operand that may be placed in any way."""
    results: tuple[Spec, ...]
    factors: Factors | None = None
    letters: tuple[str | None, ...] = ()
    """The factor that each mesh axis cuts."""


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


class Strategies:
    """Lists the strategies of each op, the replicated one first. Ops that are alike share one."""

    def __init__(self, problem: Problem, *, useful_only: bool = False) -> None:
        """`useful_only` makes no cut that shrinks nothing."""
        self._problem, self._useful_only = problem, useful_only
        averages = any("avg" in (op.named or ()) for op in problem.sources)
        self.partials = LINEAR_PARTIALS if averages else ("sum",)
        """The kinds of `Partial` that pass through linear ops."""
        self._lists: dict[Hashable, list[Strategy]] = {}

    def of(self, op: Op) -> list[Strategy]:
        tensors = tuple(
            x and (x.shape, x.units, x.symbolic, x.fake.dtype, x.mutable, _is_packed_at_run_time(x))
            for x in (*op.operands, *op.results)
        )
        kind = op.node.op, op.is_source, op.reads_shape_only, op.named, bool(op.aliased)
        overflows = self._problem.to_run and _may_overflow(op)
        if (key := (kind, overflows, *op.factors, len(op.operands), tensors)) not in self._lists:
            self._lists[key] = list(self._list(op))
        return self._lists[key]

    def _list(self, op: Op) -> Iterator[Strategy]:
        mesh, whole = self._problem.mesh, self._problem.whole
        if op.named is not None:
            yield Strategy((), (op.named,))
        elif op.is_source and len(op.results) == 1:
            (value,) = op.results
            for spec in all_specs(len(value.shape), mesh):
                if all(self._may_cut(value, dim, along(spec, dim, mesh)) for dim in cut_dims(spec)):
                    yield Strategy((), (spec,))
        elif op.node.op == "output":
            yield Strategy(tuple((value and value.leaves_as) or whole for value in op.operands), ())
        elif not op.factors:
            wanted = None if op.reads_shape_only else whole
            yield Strategy((wanted,) * len(op.operands), (whole,) * len(op.results))
        for factors in op.factors:
            yield from self._by_rule(op, factors)

    def _may_cut(self, value: Value, dim: int, parts: Mesh) -> bool:
        if (self._problem.to_run and value.symbolic[dim]) or _is_packed_at_run_time(value):
            return False
        before, after = (cuts(value.shape[dim], value.units[dim], p) for p in (parts[:-1], parts))
        return not self._useful_only or (after[0] < before[0] and min(parts) > 1)

    def _by_rule(self, op: Op, factors: Factors) -> Iterator[Strategy]:
        """Every choice of one move for each mesh axis, if its cuts fall together."""
        mesh, dimensions, count = self._problem.mesh, op.dimensions(factors), len(op.operands)

        @functools.cache
        def cuts_match(letter: str, parts: Mesh) -> bool:
            ends = {cuts(v.shape[dim], v.units[dim], parts) for v, dim in dimensions[letter]}
            return (
                len(ends) == 1
                and all(end == 1 or end % factors.grains[letter] == 0 for end in ends.pop())
                and all(self._may_cut(v, dim, parts) for v, dim in dimensions[letter])
            )

        for moves in itertools.product(self._moves(op, factors), repeat=len(mesh)):
            letters, by_axis = zip(*moves, strict=True)
            specs = list(zip(*by_axis, strict=True))
            cut = (cuts_match(each, along(letters, each, mesh)) for each in letters if each)
            if commutes(specs[-1]) and all(cut):
                read = zip(specs, factors.operands, strict=False)
                operands = tuple(None if term is None else spec for spec, term in read)
                yield Strategy(operands, tuple(specs[count:]), factors, letters)

    def _moves(self, op: Op, factors: Factors) -> Iterator[tuple[str | None, list[Placement]]]:
        """What one mesh axis can do: the factor that it cuts, and how it places each tensor."""
        rule, tensors = factors.rule, (*op.operands, *op.results)
        terms = (*factors.operands, *factors.results)
        results = range(len(op.operands), len(terms))

        def can_be_partial(slots: set[int]) -> bool:
            values = [value for slot in slots if (value := tensors[slot]) is not None]
            return not any(value.mutable or value.fake.dtype == torch.bool for value in values)

        def placed(letter: str | None, partial: set[int], kind: str) -> list[Placement]:
            cut = (t.index(letter) if t and letter and letter in t else WHOLE for t in terms)
            return [kind if slot in partial else each for slot, each in enumerate(cut)]

        yield None, [WHOLE] * len(terms)
        for letter in factors.grains:
            partial = {*rule.added, *results} if letter in rule.summed else set()
            if can_be_partial(partial):
                yield letter, placed(letter, partial, rule.reduction)
        for group, kind in itertools.product(rule.linear, self.partials):
            partial = {*group, *rule.added, *results}
            fakes = (value.fake for at in partial if (value := tensors[at]))
            # Terms that are rounded to integers or to 8 bits do not add up to the rounded sum.
            fine = all(fake.is_floating_point() and fake.itemsize > 1 for fake in fakes)
            if self._problem.to_run:
                read = {at for at, term in enumerate(terms) if term is not None}
                others = (tensors[at] for at in read - partial)
                scaled = any(each and each.fake.is_floating_point() for each in others)
                fine = fine and not (scaled or _may_overflow(op))
            # A number in a tensor's place has no partial form: `x + 1` is not linear.
            if fine and all(tensors[at] for at in group) and can_be_partial(partial):
                yield None, placed(None, partial, kind)
