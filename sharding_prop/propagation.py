"""Works out every placement of a graph from the few that are named.

Cuts first spread along factors, forward and backward, until nothing changes. That places the inputs
and weights. Then each op in turn takes the strategy that its operands reach most cheaply.
"""

import collections
import math

from fxlathe.sharding_prop.costs import sent
from fxlathe.sharding_prop.placements import WHOLE, Placement, Spec
from fxlathe.sharding_prop.problem import Op, Problem, Value
from fxlathe.sharding_prop.solution import LOCAL_KINDS, Solution
from fxlathe.sharding_prop.strategies import Strategies, Strategy
from fxlathe.sharding_prop.units import choose_units

Inferred = dict[Value, list[Placement | None]]
"""For each mesh axis, the placement that a tensor has been given so far."""


def by_bytes(kind: str, held: float, ranks: int) -> float:
    """Among routes that send as much, the one with the fewest steps wins."""
    return float(sent(kind, held, ranks)) + (1e-6 if kind in LOCAL_KINDS else 1e-3)


def _tensors(op: Op, strategy: Strategy) -> list[tuple[Value, Spec]]:
    pairs = zip((*op.operands, *op.results), (*strategy.operands, *strategy.results), strict=True)
    return [(value, spec) for value, spec in pairs if value is not None and spec is not None]


def _spread(op: Op, strategies: list[Strategy], inferred: Inferred) -> list[Value]:
    """Passes on the cuts of the strategy that keeps most bytes in place. Returns what changed."""

    def merit(strategy: Strategy) -> tuple[int, int]:
        kept, supported = 0, set()
        for value, spec in _tensors(op, strategy):
            for axis, place in enumerate(spec):
                if isinstance(place, int) and inferred[value][axis] == place:
                    kept += value.nbytes + 1
                    supported.add(axis)
        cut = {axis for axis, letter in enumerate(strategy.letters) if letter}
        return (kept, -len(cut)) if cut <= supported else (0, -len(cut))

    changed = []
    for value, spec in _tensors(op, best := max(strategies, key=merit)):
        for axis, place in enumerate(spec):
            if best.letters[axis] and place != WHOLE and inferred[value][axis] is None:
                inferred[value][axis] = place
                changed.append(value)
    return changed


def _infer(problem: Problem, strategies: Strategies) -> Inferred:
    inferred: Inferred = collections.defaultdict(lambda: [None] * len(problem.mesh))
    pending = collections.deque[Value]()
    for op in problem.sources:
        if op.named is not None:
            inferred[op.results[0]] = list(op.named)
            pending.append(op.results[0])
    while pending:
        value = pending.popleft()
        for op in (*(user for user, _ in value.uses), value.producer):
            if op.factors:
                pending += _spread(op, strategies.of(op), inferred)
    return inferred


def _cheapest(op: Op, options: list[Strategy], solution: Solution, inferred: Inferred) -> Strategy:
    """The strategy that sends least, and among those the one that cuts as was inferred."""

    def price(strategy: Strategy) -> tuple[float, int, float]:
        wanted = dict.fromkeys(zip(op.operands, strategy.operands, strict=True))
        total = sum(solution.cost(op, op.operands.index(value), spec) for value, spec in wanted)
        missed = 0
        for value, spec in zip(op.results, strategy.results, strict=True):
            pairs = list(zip(spec, inferred[value], strict=True))
            kept = tuple(WHOLE if type(p) is int and p != aim else p for p, aim in pairs)
            missed += sum(p != aim and int in (type(p), type(aim)) for p, aim in pairs)
            # A cut that nothing asked for is cheap now, and has to be undone later.
            if kept != spec and any(user.node.op != "output" for user, _ in value.uses):
                total += solution.routes(value).cost(spec, kept)
        return round(total, 4) if total < math.inf else total, missed, total

    return min(options, key=price)


def propagated(problem: Problem) -> Solution:
    """The solution that follows from `Op.named`."""
    choose_units(problem)
    strategies = Strategies(problem)
    inferred, kept_whole = _infer(problem, strategies), set[Op]()
    while True:
        solution = Solution(problem, by_bytes)
        for op in problem.ops:
            options = strategies.of(op)
            if op.node.op == "output" and not problem.to_run:
                options = [Strategy((None,) * len(op.operands), ())]
            elif op in kept_whole:
                options = [each for each in options if set(each.results) == {problem.whole}]
            best = _cheapest(op, options, solution, inferred)
            # Memory that is written to cannot be resharded, so it must not be cut to begin with.
            stuck = (
                at for at, s in enumerate(best.operands) if solution.cost(op, at, s) == math.inf
            )
            if owners := {o for at in stuck for o in _owners(op.operands[at])} - kept_whole:
                kept_whole |= owners
                break
            solution.take(op, best)
        else:
            return solution


def _owners(value: Value | None) -> set[Op]:
    """The ops that made the memory of a tensor, unless the user has placed it."""
    if value is None or value.producer.named is not None:
        return set()
    op = value.producer
    return {op}.union(*(_owners(op.operands[slot]) for slot in op.aliased))
