"""Every rule, run shard by shard against the unsharded op.

From any placements an op runs as some reshardings and then one strategy. So all strategies and all
reshardings are run, on one mesh axis and on two. Combinations of the two are run up to a number,
and sampled beyond it. FXLATHE_EXHAUSTIVE=1 raises that number, and adds larger meshes.
"""

import functools
import itertools
import os
import random

import pytest
import torch

from fxlathe.passes.effects import name_of
from fxlathe.sharding_prop.placements import all_specs
from fxlathe.sharding_prop.problem import Problem
from fxlathe.sharding_prop.propagation import propagated
from fxlathe.sharding_prop.routes import Router, by_bytes
from fxlathe.sharding_prop.rule import RULES
from fxlathe.sharding_prop.solution import Solution
from fxlathe.sharding_prop.strategies import Strategies, Strategy
from fxlathe.sharding_prop.units import choose_units
from support.sharding_cases import CASES, MATRIX, r
from support.shards import graph_of, leaves, simulate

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


def check(name, solution):
    _, args, expected, written = traced(name)
    results, after = simulate(solution, args)
    for actual, wanted in zip(results + after, expected + written, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        close = torch.allclose(actual, wanted, rtol=0, atol=TOLERANCES.get(wanted.dtype, 0))
        assert close, solution.strategies[the_call(solution.problem)][:2]


def by_hand(problem, specs, strategies, output=None):
    solution = Solution(problem, Router(problem, by_bytes, static_only=False))
    for op in problem.ops:
        if op.is_source:
            solution.take(op, Strategy((), (specs[op.results[0]],)))
        else:
            solution.take(op, strategies.get(op, Strategy((output,) * len(op.operands), ())))
    return solution


def test_every_op_with_a_rule_has_a_case():
    covered = {name_of(node) for name in CASES for node in traced(name)[0].graph.nodes}
    assert {op._opname for op in RULES} <= covered


@pytest.mark.parametrize("name", CASES)
def test_every_strategy(name):
    for mesh in [(3,), (2, 2), *([(2, 3), (2, 2, 2)] if EXHAUSTIVE or name == "addmm" else [])]:
        problem = problem_of(traced(name)[0], mesh)
        choose_units(problem)
        op = the_call(problem)
        assert op.factors, "no rule applies"
        lister = Strategies(problem, static_only=False, averages=name in MATRIX or EXHAUSTIVE)
        for strategy in lister.of(op):
            specs = {source.results[0]: ("R",) * len(mesh) for source in problem.sources}
            specs |= {v: s for v, s in zip(op.operands, strategy.operands, strict=True) if s}
            check(name, by_hand(problem, specs, {op: strategy}))


def combinations(gm, mesh):
    def specs(value):
        partial = value.fake.dtype == torch.float64 and not value.mutable
        return all_specs(len(value.shape), mesh, ("sum", "avg") if partial else ())

    return [specs(op.results[0]) for op in Problem(gm, mesh).sources]


def check_placements(name, mesh, specs):
    problem = problem_of(traced(name)[0], mesh, specs)
    op = the_call(problem)
    try:
        solution = propagated(problem, to_run=False)
    except ValueError as error:
        assert "cannot be copied" in str(error) and op.results[0].mutable
    else:
        check(name, solution)


@pytest.mark.parametrize("name", CASES)
def test_every_combination_of_input_placements(name):
    generator = random.Random(name)
    for mesh, most in [((3,), 4000 if EXHAUSTIVE else 216), ((2, 2), 2000 if EXHAUSTIVE else 4)]:
        options = combinations(traced(name)[0], mesh)
        if functools.reduce(lambda n, each: n * len(each), options, 1) <= most:
            chosen = itertools.product(*options)
        else:
            chosen = [list(map(generator.choice, options)) for _ in range(most // 2)]
        for specs in chosen:
            check_placements(name, mesh, specs)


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
