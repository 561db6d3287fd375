"""`plan`: the placements that minimise compute plus communication over a whole graph."""

import functools
import math
import re
from typing import Any

import sympy
from torch import fx

from fxlathe.passes.effects import name_of
from fxlathe.sharding_prop.choices import Choices, is_stored
from fxlathe.sharding_prop.costs import Costs, Machine, SymbolicCosts
from fxlathe.sharding_prop.placements import Mesh, ShardingError, spell, to_torch
from fxlathe.sharding_prop.problem import Problem
from fxlathe.sharding_prop.search import Search
from fxlathe.sharding_prop.solution import Solution


class Plan(dict[str, tuple[Any, ...]]):
    """The placements of each input and weight by name. `str(plan)` is the report."""

    def __init__(self, solution: Solution, machine: Machine, exact: bool) -> None:
        sources = solution.problem.sources
        super().__init__((op.names[0], to_torch(solution.spec(op.results[0]))) for op in sources)
        self._solution, self._machine, self._as_planned = solution, machine, dict(self)
        costs = Costs(solution.problem, machine)
        self._seconds = costs.total(solution)
        self.seconds: float = sum(self._seconds)
        """The predicted time of one call, at the sizes that were traced."""
        stored = (op.results[0] for op in sources if is_stored(op))
        self.memory: int = sum(round(costs.nbytes(each, solution.spec(each))) for each in stored)
        """The bytes of weights and caches on the rank that holds most."""
        self.collectives: dict[str, int] = dict(solution.collectives())
        """How many of each kind one call runs."""
        self.exact = exact
        """Whether the search was complete."""

    @functools.cached_property
    def _formulas(self) -> tuple[Any, Any, dict[Any, Any]]:
        costs = SymbolicCosts(self._solution.problem, self._machine)
        compute, communication = map(sympy.expand, costs.total(self._solution))
        return compute, communication, costs.values

    @property
    def cost(self) -> Any:
        """The time of one call as a sympy expression."""
        return self._formulas[0] + self._formulas[1]

    @property
    def symbols(self) -> dict[Any, Any]:
        """The number for which each symbol of `cost` stood."""
        return dict(self._formulas[2])

    def _solution_for(self, gm: fx.GraphModule, mesh: Mesh) -> Solution | None:
        """What was planned for each op, unless the graph or these placements have changed."""
        problem = self._solution.problem
        same = problem.gm is gm and problem.mesh == mesh and self == self._as_planned
        return self._solution if same and list(problem.op_of) == list(gm.graph.nodes) else None

    def __str__(self) -> str:
        solution, (compute, communication, symbols) = self._solution, self._formulas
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


def planned(choices: Choices, memory_limit: float | None = None) -> tuple[Solution, bool]:
    """The best solution, and whether the search was complete."""
    search = Search(choices.graph)
    best = search.fastest(math.inf if memory_limit is None else memory_limit)
    if best is None:
        smallest = search.smallest()
        choices.solution(smallest.labels)  # Raises if the trouble is not memory.
        stored = [op.results[0].nbytes for op in choices.problem.ops if is_stored(op)]
        ranks = math.prod(choices.problem.mesh)
        needed = max(math.ceil(sum(stored) / max(memory_limit or 1, 1)), ranks + 1)
        raise ShardingError(
            f"no plan on {ranks} ranks fits in {memory_limit:,.0f} bytes a rank. The least is "
            f"{smallest.memory:,.0f}: raise memory_limit to that, compress the weights, or use at "
            f"least {needed} ranks."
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
) -> Plan:
    """The placements that run `gm` fastest, from whole inputs to whole outputs.

    `memory_limit` bounds the bytes of weights and caches on each rank. The other arguments describe
    one rank and its links, in seconds, bytes and operations. Needs no process group.
    """
    machine = Machine(latency, bandwidth, flops, memory_bandwidth)
    machine.check()
    if memory_limit is not None and (
        isinstance(memory_limit, bool)
        or not isinstance(memory_limit, (int, float))
        or not memory_limit >= 0
    ):
        raise ShardingError(f"memory_limit is a number of bytes a rank, not {memory_limit!r}.")
    choices = Choices(Problem(gm, mesh_shape), machine, static_only=False)
    solution, exact = planned(choices, memory_limit)
    return Plan(solution, machine, exact)
