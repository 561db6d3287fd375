"""What a solution costs in seconds, on the rank that has most to do.

    an op         arithmetic / flops + bytes of weights and caches that it reads / memory_bandwidth
    a collective  messages * latency + bytes sent / bandwidth + bytes copied / memory_bandwidth

The search runs these formulas on numbers, and the report runs them on sympy's symbols.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import sympy

from fxlathe.passes.effects import name_of, written_by
from fxlathe.sharding_prop.mixtures import Mixture
from fxlathe.sharding_prop.placements import ShardingError, Spec, along, span
from fxlathe.sharding_prop.problem import Op, Problem, Value
from fxlathe.sharding_prop.solution import LOCAL_KINDS, Solution
from fxlathe.sharding_prop.strategies import Strategy

_INTEGER_SPEED_UP = 4
_LOOKUPS = frozenset({"embedding", "packed_embedding", "index_select"})
# Breaks ties towards the plan with the fewest nodes.
_LOCAL_STEP = 1e-9


def sent(kind: str, held: Any, ranks: Any) -> Any:
    """The bytes that a rank sends in a ring, if it `held` so many before."""
    if kind in LOCAL_KINDS:
        return 0
    if kind == "all_gather":
        return held * (ranks - 1)
    return held * (ranks - 1) / ranks * (2 if kind == "all_reduce" else 1)


@dataclasses.dataclass(frozen=True)
class Machine:
    """One rank and its links, in seconds, bytes and operations. Numbers or symbols."""

    latency: Any = 1.7e-4
    bandwidth: Any = 1e9
    flops: Any = 1e11
    memory_bandwidth: Any = 2e10

    def check(self) -> None:
        for name, value in vars(self).items():
            is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
            if not is_number or not (0 < value < math.inf or (name, value) == ("latency", 0)):
                raise ShardingError(f"{name} must be a positive number, not {value!r}.")

    def collective(self, kind: str, held: Any, ranks: Any) -> Any:
        if kind in LOCAL_KINDS:
            return 0
        if kind == "all_reduce":
            messages, copied = 2 * (ranks - 1), held
        else:  # These pack what they send, and join what they get.
            messages, copied = ranks - 1, 2 * held * (ranks if kind == "all_gather" else 1)
        transfer = sent(kind, held, ranks) / self.bandwidth
        return messages * self.latency + transfer + copied / self.memory_bandwidth

    def price(self, kind: str, held: float, ranks: int) -> float:
        return float(self.collective(kind, held, ranks) if ranks > 1 else 0) + _LOCAL_STEP


class Costs:
    """The formulas, on the sizes of the traced example."""

    def __init__(self, problem: Problem, machine: Machine) -> None:
        self.mesh, self.machine = problem.mesh, machine
        self.ranks: list[Any] = list(problem.mesh)

    def extent(self, value: Value, dim: int, cut_by: Sequence[bool]) -> Any:
        """The first rank's length of a dimension, from whether each mesh axis cuts it."""
        return len(span(value.shape[dim], value.units[dim], along(cut_by, True, self.mesh)))

    def elements(self, value: Value, spec: Spec) -> Any:
        dims = range(len(value.shape))
        return math.prod(self.extent(value, dim, [each == dim for each in spec]) for dim in dims)

    def nbytes(self, value: Value, spec: Spec) -> Any:
        return self.elements(value, spec) * value.nbytes / (math.prod(value.shape) or 1)

    def compute(self, op: Op, strategy: Strategy) -> Any:
        is_view = op.aliased and not written_by(op.node)
        if is_view or op.is_weight or op.is_source or not op.results:
            return 0
        if op.mixture:
            return self._mixture(op, op.mixture, strategy)
        operands = [
            (value, spec)
            for slot, (value, spec) in enumerate(zip(op.operands, strategy.operands, strict=True))
            if value is not None and spec is not None and slot not in op.aliased
        ]
        results = [] if op.aliased else list(zip(op.results, strategy.results, strict=True))
        if name_of(op.node) in _LOOKUPS:
            return self.nbytes(*results[0]) / self.machine.memory_bandwidth
        read = sum(self.nbytes(v, s) for v, s in operands if v.producer.is_weight or v.mutable)
        arithmetic = self._products(op, strategy)
        if arithmetic is None:
            tensors = results + operands
            largest = max(tensors, key=lambda each: math.prod(each[0].shape), default=None)
            arithmetic = self.elements(*largest) if largest else 0
        elif any(value.layout and value.layout.rounds_inputs for value, _ in operands):
            arithmetic /= _INTEGER_SPEED_UP
        return arithmetic / self.machine.flops + read / self.machine.memory_bandwidth

    def _mixture(self, op: Op, mixture: Mixture, strategy: Strategy) -> Any:
        """Only picked experts count. By expert, the busiest rank gets more than its share."""
        rows, seconds = mixture.picks, 0
        for value, spec, _ in zip(op.operands, strategy.operands, mixture.products, strict=False):
            assert value is not None and spec is not None
            held = self.extent(value, 0, [each == 0 for each in spec])
            share = held / value.shape[0]
            picks = min(rows * share + math.sqrt(rows * share * (1 - share)), rows)
            speed_up = _INTEGER_SPEED_UP if value.layout and value.layout.rounds_inputs else 1
            read = min(picks, held) * self.nbytes(value, spec) / self.machine.memory_bandwidth
            arithmetic = 2 * picks * self.elements(value, spec) / speed_up / self.machine.flops
            seconds += (read + arithmetic) / held
        return seconds

    def _products(self, op: Op, strategy: Strategy) -> Any:
        if strategy.factors is None:
            return None
        rule = strategy.factors.rule
        if not rule.products and not (rule.summed and sum(map(bool, op.operands)) > 1):
            return None
        extents = {
            letter: self.extent(*dimensions[0], [each == letter for each in strategy.letters])
            for letter, dimensions in op.dimensions(strategy.factors).items()
        }
        return sum(
            2 * math.prod(n for x, n in extents.items() if x in product or not x.isascii())
            for product in (rule.products.split(",") if rule.products else [rule.equation])
        )

    def terms(self, solution: Solution) -> tuple[list[Any], list[Any]]:
        """The time of each op, and that of each collective."""
        compute = [self.compute(op, strategy) for op, strategy in solution.strategies.items()]
        return compute, [
            self.machine.collective(kind, self.nbytes(value, before), self.ranks[axis])
            for (op, slot), steps in solution.transitions.items()
            for kind, axis, before, _ in steps
            if (value := op.operands[slot]) is not None and self.mesh[axis] > 1
        ]


class SymbolicCosts(Costs):
    """The formulas in `batch` and `length`, which are read off the first input, and in `ranks`."""

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, Machine(*map(sympy.Symbol, vars(machine))))
        axes = [f"ranks_{axis}" for axis in range(len(self.mesh))] if self.mesh[1:] else ["ranks"]
        self.ranks = list(map(sympy.Symbol, axes))
        self.values: dict[Any, Any] = dict(zip(self.ranks, self.mesh, strict=True))
        """What each symbol was when the plan was made."""
        self.values |= zip(vars(self.machine).values(), vars(machine).values(), strict=True)
        self._grows: dict[tuple[Value, int], frozenset[Any]] = {}
        inputs = (op.results[0] for op in problem.sources if not op.is_weight)
        if (x := next((value for value in inputs if value.shape), None)) is None:
            return
        leading = x.shape[: max(len(x.shape) - x.fake.is_floating_point(), 1)]
        for dim, (name, size) in enumerate(zip(("batch", "length"), leading, strict=False)):
            if size:
                self.values[sympy.Symbol(name)] = size
                self._grows[x, dim] = frozenset({sympy.Symbol(name)})
        for op in problem.ops:
            if op.factors:
                self._pass_on(op)

    def _pass_on(self, op: Op) -> None:
        """A symbol follows its factor, or else goes to the first dimension that can hold it."""
        held = [
            (value, dim, symbol)
            for value in filter(None, op.operands)
            for dim in range(len(value.shape))
            for symbol in sorted(self._grows.get((value, dim), ()), key=str)
        ]
        factors = op.factors[0]
        terms = dict(zip(op.operands, factors.operands, strict=True))
        for result, letters in zip(op.results, factors.results, strict=True):
            left, placed = list(result.shape), set()
            for value, dim, symbol in held:
                letter, size = (terms[value] or [None] * (dim + 1))[dim], self.values[symbol]
                shared = letter is not None and letter in letters
                if symbol in placed and not shared:
                    continue
                # Rules have no letter for the minor factors of a view, nor for sizes of 1.
                regroups = bool(op.aliased) or letter is None or shared
                order = [letters.index(letter)] if shared else []
                order += [d for d in range(len(left)) if regroups and result.shape[d] % size == 0]
                for to in order:
                    known = self._grows.get((result, to), frozenset())
                    if symbol in known:
                        break
                    if left[to] % size == 0 and (size > 1 or (left[to] == 1 and not known)):
                        self._grows[result, to], left[to] = known | {symbol}, left[to] // size
                        placed.add(symbol)
                        break

    def extent(self, value: Value, dim: int, cut_by: Sequence[bool]) -> Any:
        longer = (symbol / self.values[symbol] for symbol in self._grows.get((value, dim), ()))
        shorter = (self.values[ranks] / ranks for ranks in along(cut_by, True, self.ranks))
        return sympy.Mul(super().extent(value, dim, cut_by), *longer, *shorter)
