"""Every rule under every combination of input placements, shard by shard against the whole op.

Attention alone has tens of millions of combinations on two mesh axes. But each runs as some steps
of resharding and then one strategy, and a strategy sees only the local steps after an operand's
last collective: those give it strided slices, and zeros that it may leave out. So these run, once:

- every step from every placement, on every operand's shape and in every choice of units;
- every strategy, after every combination of its operands' local steps.

That covers whichever strategy `propagate` picks. Combinations are also run from end to end, and
must consist of those very pieces. FXLATHE_EXHAUSTIVE=1 runs more of them, and larger meshes.
"""

import functools
import itertools
import math
import os
import random

import pytest
import torch

from fxlathe.passes.effects import name_of
from fxlathe.sharding_prop.placements import ShardingError, all_specs
from fxlathe.sharding_prop.problem import Problem
from fxlathe.sharding_prop.propagation import by_bytes, propagated
from fxlathe.sharding_prop.rule import RULES
from fxlathe.sharding_prop.solution import LOCAL_KINDS, Solution, routes_of
from fxlathe.sharding_prop.strategies import Strategies, Strategy
from fxlathe.sharding_prop.units import choose_units
from support.sharding_cases import CASES, r
from support.shards import coordinates, graph_of, leaves, scatter, shard_shape, simulate

EXHAUSTIVE = bool(os.environ.get("FXLATHE_EXHAUSTIVE"))
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}


@functools.cache
def traced(name):
    function, *args = CASES[name]
    after = [x.clone() for x in args]
    return graph_of(function, *args), args, leaves(function(*after)), after


def problem_of(gm, mesh, specs=None):
    problem = Problem(gm, mesh)
    for op, spec in zip(problem.sources, specs or itertools.repeat(None), strict=False):
        op.named, op.holds_share = spec, op.results[0].layout is None
    return problem


def the_call(problem):
    (op,) = (op for op in problem.ops if op.node.op == "call_function")
    return op


_scattered = functools.lru_cache(4096)(scatter)


def check(name, solution):
    _, args, expected, after = traced(name)
    writes = any(op.results[0].mutable for op in solution.problem.sources)
    results, written = simulate(solution, args, scatter if writes else _scattered)
    pairs = [*zip(results, expected, strict=True), *((x, after[at]) for at, x in written.items())]
    for actual, wanted in pairs:
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        close = torch.allclose(actual, wanted, rtol=0, atol=TOLERANCES.get(wanted.dtype, 0))
        assert close, solution.strategies[the_call(solution.problem)][:2]


def by_hand(problem, specs, strategies, output=None):
    solution = Solution(problem, by_bytes)
    for op in problem.ops:
        if op.is_source:
            solution.take(op, Strategy((), (specs[op.results[0]],)))
        else:
            solution.take(op, strategies.get(op, Strategy((output,) * len(op.operands), ())))
    return solution


def test_every_op_with_a_rule_has_a_case():
    covered = {name_of(node) for name in CASES for node in traced(name)[0].graph.nodes}
    assert {op.overloadpacket.__name__ for op in RULES} <= covered


def partials_on(mesh):
    """Averages double the work on 2 x 2, and the other meshes have them on several axes too."""
    return ("sum",) if mesh == (2, 2) and not EXHAUSTIVE else ("sum", "avg")


def placements_of(value, mesh):
    partials = partials_on(mesh) if value.fake.is_floating_point() else ()
    partials = ("sum",) if value.fake.dtype == torch.int64 else partials
    return all_specs(len(value.shape), mesh, () if value.mutable else partials)


def units_of(problem):
    return tuple(value.units for op in problem.ops for value in op.results)


def every_choice_of_units(gm, mesh):
    """An input that arrives cut as torch cuts it may rule out a coarser unit."""
    problem = problem_of(gm, mesh)
    found = {None: [("R",) * len(mesh)] * len(problem.sources)}
    for at, source in enumerate(problem.sources):
        every = all_specs(len(source.results[0].shape), mesh)
        earlier, found = list(found.values()), {}
        for specs in ([*old[:at], new, *old[at + 1 :]] for old in earlier for new in every):
            for op, spec in zip(problem.sources, specs, strict=True):
                op.named = spec
            choose_units(problem)
            found.setdefault(units_of(problem), specs)
    for specs in found.values():
        choose_units(problem := problem_of(gm, mesh, specs))
        yield problem


@functools.cache
def run_every_step(shape, dtype, units, mesh):
    """The steps that were run: all that a route from any placements can take."""
    x = (r(*shape) * 9).to(dtype) if dtype != torch.bool else r(*shape) > 0
    graph = torch.fx.Graph()
    node = graph.placeholder("x")
    node.meta["val"], output = x, graph.output(node)
    gm = torch.fx.GraphModule({}, graph)
    (value,) = (problem := problem_of(gm, mesh)).sources[0].results
    value.units = units
    routes, specs = routes_of(value, problem, by_bytes), placements_of(value, mesh)
    steps = {next(routes.path(*ends)) for ends in itertools.permutations(specs, 2)}
    for step in steps:
        solution = by_hand(problem, {value: step.before}, {}, step.after)
        assert solution.transitions == {(problem.op_of[output], 0): [step]}
        (actual,), _ = simulate(solution, [x], _scattered)
        assert torch.allclose(actual, x, rtol=0, atol=TOLERANCES.get(dtype, 0)), step
    return steps


def steps_for(value, mesh):
    return run_every_step(value.shape, value.fake.dtype, value.units, mesh)


@functools.cache
def looks(shape, units, spec, wanted, mesh):
    """What tells apart the operands that are made locally from `spec`: zeros, and strides."""
    if wanted is None or any(old != new == "sum" for old, new in zip(spec, wanted, strict=True)):
        return spec
    strides = []
    for at in coordinates(mesh):
        before, after = (shard_shape(shape, each, mesh, units, at) for each in (spec, wanted))
        strides += [math.prod(before[dim + 1 :]) for dim, size in enumerate(after) if size > 1]
    return tuple(strides)


def arrivals(value, wanted, routes, mesh):
    """The placements from which an operand needs no collective. A weight is cut from the whole."""
    if wanted is None:
        return placements_of(value, mesh)
    if value.layout or value.mutable:
        return [wanted]
    nearby = itertools.product(*((place, "R") for place in wanted))
    local = (m for m in nearby if all(s.kind in LOCAL_KINDS for s in routes.path(m, wanted)))
    return {looks(value.shape, value.units, m, wanted, mesh): m for m in local}.values()


def piece(problem, strategy, specs):
    op = the_call(problem)
    forms = (
        looks(x.shape, x.units, spec, strategy.operands[op.operands.index(x)], problem.mesh)
        for x, spec in specs.items()
    )
    return units_of(problem), strategy, *forms


def run_every_strategy(name, problems, arrivals=arrivals):
    """The pieces that were run."""
    done = set()
    for problem in problems:
        op, strategies, mesh = the_call(problem), Strategies(problem), problem.mesh
        strategies.partials = partials_on(mesh)
        assert op.factors, "no rule applies"
        values = [source.results[0] for source in problem.sources]
        for strategy in strategies.of(op):
            wanted = dict(zip(op.operands[::-1], strategy.operands[::-1], strict=True))
            options = (
                arrivals(v, wanted[v], routes_of(v, problem, by_bytes), mesh) for v in values
            )
            for specs in itertools.product(*options):
                given = dict(zip(values, specs, strict=True))
                check(name, by_hand(problem, given, {op: strategy}))
                done.add(piece(problem, strategy, given))
    return done


def piece_of(solution):
    """A solution as `run_every_strategy` lists it. Checks that its other steps have been run."""
    problem, op = solution.problem, the_call(solution.problem)
    strategy, specs = solution.strategies[op], {}
    for value in (source.results[0] for source in problem.sources):
        slot = op.operands.index(value)
        spec, steps = solution.spec(value), solution.transitions.get((op, slot), [])
        if value.layout:
            spec = strategy.operands[slot]
        elif steps:
            assert set(steps) <= steps_for(value, problem.mesh)
            spec = [spec, *(step.after for step in steps if step.kind not in LOCAL_KINDS)][-1]
        specs[value] = spec
    return piece(problem, strategy, specs)


def kind_of(name):
    """Cases of one kind have the same strategies, and the ranks' calls are built alike."""
    op = the_call(Problem(traced(name)[0], 2))
    tensors = (x and (x.shape, x.fake.dtype, x.mutable) for x in (*op.operands, *op.results))
    return name if any(each.rule.local for each in op.factors) else (*op.factors, *tensors)


@functools.cache
def one_of_each_kind():
    return {kind_of(name): name for name in CASES}.values()


@pytest.mark.parametrize("name", CASES)
def test_every_combination_of_input_placements(name):
    """One axis shows whether a rule fits an op. How two axes combine depends only on the rule."""
    run_every_combination(name, (3,), 36)
    if EXHAUSTIVE or name in one_of_each_kind():
        run_every_combination(name, (2, 2), 8)


def run_every_combination(name, mesh, most):
    gm, generator = traced(name)[0], random.Random(name)
    problems = list(every_choice_of_units(gm, mesh))
    for value in (op.results[0] for problem in problems for op in problem.sources):
        assert value.layout or value.mutable or steps_for(value, mesh)
    done = run_every_strategy(name, problems)
    options = [placements_of(op.results[0], mesh) for op in Problem(gm, mesh).sources]
    most = 1000 if EXHAUSTIVE else most
    chosen = itertools.product(*options)
    if math.prod(map(len, options)) > most:
        chosen = [list(map(generator.choice, options)) for _ in range(most // 2)]
    for specs in chosen:
        problem = problem_of(gm, mesh, specs)
        try:
            solution = propagated(problem)
        except ShardingError as error:
            assert "cannot be copied" in str(error) and the_call(problem).results[0].mutable
        else:
            assert piece_of(solution) in done
            check(name, solution)


@pytest.mark.parametrize("name", CASES if EXHAUSTIVE else ["addmm"])
@pytest.mark.parametrize("mesh", [(2, 3), (2, 2, 2)], ids=["2x3", "2x2x2"])
def test_every_strategy_on_larger_meshes(name, mesh):
    def as_wanted(value, wanted, *_):
        return [wanted or ("R",) * len(mesh)]

    assert run_every_strategy(name, every_choice_of_units(traced(name)[0], mesh), as_wanted)


@pytest.mark.parametrize("mesh", [(4,), (2, 3)])
def test_every_resharding(mesh):
    x = r(5, 2)
    gm = graph_of(lambda x: x, x)
    for before in all_specs(2, mesh, ("sum", "avg", "max")):
        problem = problem_of(gm, mesh, [before])
        for after in all_specs(2, mesh, ("sum", "avg") if "max" not in before else ()):
            solution = by_hand(problem, {problem.sources[0].results[0]: before}, {}, after)
            torch.testing.assert_close(simulate(solution, [x])[0][0], x, msg=f"{before} {after}")


def test_the_oracle_sees_a_bias_that_is_added_twice():
    problem = problem_of(traced("addmm")[0], (2,))
    op = the_call(problem)
    wrong = Strategy((("R",), (1,), (0,)), (("sum",),), op.factors[0], ("k",))
    with pytest.raises(AssertionError):
        check("addmm", by_hand(problem, dict(zip(op.operands, wrong[0], strict=True)), {op: wrong}))
