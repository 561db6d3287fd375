"""`plan`: the placements that minimise compute plus communication over a whole graph."""

import functools
import math
import re
from typing import Any

import sympy
from torch import fx

from fxlathe.passes.effects import name_of
from fxlathe.sharding_prop.costs import Costs, Machine, SymbolicCosts
from fxlathe.sharding_prop.placements import ShardingError, checked_mesh, spell, to_torch
from fxlathe.sharding_prop.problem import Problem
from fxlathe.sharding_prop.search import Search
from fxlathe.sharding_prop.solution import Solution
from fxlathe.sharding_prop.strategy_graph import StrategyGraph


class ShardingPlan(dict[str, tuple[Any, ...]]):
    """The placements of each input and weight by name. `str(plan)` is the report."""

    def __init__(self, solution: Solution, machine: Machine, exact: bool) -> None:
        sources = solution.problem.sources
        super().__init__((op.names[0], to_torch(solution.spec(op.results[0]))) for op in sources)
        self.solution, self._machine, self._as_planned = solution, machine, dict(self)
        costs = Costs(solution.problem, machine)
        self._seconds = [float(sum(terms)) for terms in costs.terms(solution)]
        self.seconds = sum(self._seconds)
        """The predicted time of one call, at the sizes that were traced."""
        stored = (op.results[0] for op in sources if op.is_stored)
        self.memory: int = sum(round(costs.nbytes(each, solution.spec(each))) for each in stored)
        """The bytes of weights and caches on the rank that holds most."""
        self.collectives = dict(solution.collectives())
        """How many of each kind one call runs."""
        self.exact = exact
        """Whether the search was complete."""

    @functools.cached_property
    def _formulas(self) -> tuple[Any, Any, dict[Any, Any]]:
        costs = SymbolicCosts(self.solution.problem, self._machine)
        compute, communication = (sympy.Add(*each).expand() for each in costs.terms(self.solution))
        return compute, communication, costs.values

    @property
    def cost(self) -> Any:
        """The time of one call as a sympy expression."""
        return self._formulas[0] + self._formulas[1]

    @property
    def symbols(self) -> dict[Any, Any]:
        """The number for which each symbol of `cost` stood."""
        return dict(self._formulas[2])

    def still_holds(self, gm: fx.GraphModule, mesh_shape: Any) -> bool:
        """Whether the graph, the mesh and these placements are as they were planned."""
        problem = self.solution.problem
        same = problem.mesh == checked_mesh(mesh_shape) and self == self._as_planned
        return same and problem.gm is gm and list(problem.op_of) == list(gm.graph.nodes)

    def __str__(self) -> str:
        solution, (compute, communication, symbols) = self.solution, self._formulas
        problem = solution.problem
        kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(self.collectives.items()))
        lines = [
            f"mesh {' x '.join(map(str, problem.mesh))}: {1e3 * self.seconds:.4g} ms predicted, "
            f"{self.memory:,} bytes a rank, {kinds or 'no collectives'}",
            f"compute        {1e3 * self._seconds[0]:.4g} ms = {_collected(compute)}",
            f"communication  {1e3 * self._seconds[1]:.4g} ms = {_collected(communication)}",
            "with " + ", ".join(f"{name} = {number:g}" for name, number in symbols.items()),
        ]
        placed = {op.names[0]: spell(solution.spec(op.results[0])) for op in problem.sources}
        lines += [f"  {text:<8} {name}" for name, text in _by_layer(placed).items()]
        if lacking := sorted({name_of(op.node) for op in problem.ops if op.lacks_rule}):
            lines.append(f"replicated for lack of a rule: {', '.join(lacking)}")
        if not self.exact:
            lines.append("The search was cut short, so a better plan may exist.")
        return "\n".join(lines)


def _collected(expression: Any) -> Any:
    rates = (sympy.Symbol(name) for name in ("bandwidth", "flops", "memory_bandwidth"))
    return sympy.collect(
        expression, [sympy.Symbol("latency"), *(1 / r for r in rates)], sympy.factor
    )


def _by_layer(placed: dict[str, str]) -> dict[str, str]:
    """`layers.*.up.weight` for names that differ only in numbers, if they are placed alike."""
    groups: dict[str, dict[str, str]] = {}
    for name, text in placed.items():
        groups.setdefault(re.sub(r"(?<![^.])\d+(?=\.)", "*", name), {})[name] = text
    merged: dict[str, str] = {}
    for glob, group in groups.items():
        alike = len(group) > 1 and len(set(group.values())) == 1
        merged |= {glob: min(group.values())} if alike else group
    return merged


def planned(
    problem: Problem,
    machine: Machine,
    memory_limit: float = math.inf,
    *,
    cut_matrices: bool = False,
) -> tuple[Solution, bool]:
    """The best solution, and whether the search was complete."""
    choices = StrategyGraph(problem, machine, cut_matrices=cut_matrices)
    search = Search(choices.graph)
    if (best := search.fastest(memory_limit)) is None:
        smallest, ranks = search.smallest(), math.prod(problem.mesh)
        choices.solution(smallest.labels)  # Raises if the trouble is not memory.
        stored = sum(op.results[0].nbytes for op in problem.sources if op.is_stored)
        raise ShardingError(
            f"no plan on {ranks} ranks fits in {memory_limit:,.0f} bytes a rank. The least is "
            f"{smallest.memory:,.0f}: raise memory_limit to that, compress the weights, or use at "
            f"least {max(math.ceil(stored / max(memory_limit, 1)), ranks + 1)} ranks."
        )
    return choices.solution(best.labels), search.exact


def plan(
    gm: fx.GraphModule,
    mesh_shape: Any,
    memory_limit: float | None = None,
    *,
    latency: float = Machine.latency,
    bandwidth: float = Machine.bandwidth,
    flops: float = Machine.flops,
    memory_bandwidth: float = Machine.memory_bandwidth,
) -> ShardingPlan:
    """The placements that run `gm` fastest, from whole inputs to whole outputs.

    `memory_limit` bounds the bytes of weights and caches on each rank. The other arguments describe
    one rank and its links, in seconds, bytes and operations. Needs no process group.
    """
    machine = Machine(latency, bandwidth, flops, memory_bandwidth)
    machine.check()
    limit = math.inf if memory_limit is None else memory_limit
    if isinstance(limit, bool) or not isinstance(limit, (int, float)) or not limit >= 0:
        raise ShardingError(f"memory_limit is a number of bytes a rank, not {memory_limit!r}.")
    solution, exact = planned(Problem(gm, mesh_shape), machine, limit)
    return ShardingPlan(solution, machine, exact)
