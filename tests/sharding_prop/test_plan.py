# ruff: noqa: E501
import math
import random

import pytest
import sympy
import torch
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import fxlathe
from fxlathe.passes import fuse_attention
from fxlathe.sharding_prop import ShardingError, describe, plan, propagate, search, strategy_graph
from fxlathe.sharding_prop.costs import Costs, Machine
from fxlathe.sharding_prop.problem import Problem
from fxlathe.sharding_prop.propagation import propagated
from support.brute_force import RandomNet, every_plan
from support.checkpoints import tiny_hf
from support.shards import MEGATRON, Block, Mlp, llama, simulate

# Links so fast that tiny tensors are worth sharding.
FAST = {"latency": 1e-9, "bandwidth": 2e10}


def on_meta(build, *shape):
    with torch.device("meta"):
        return fxlathe.trace(build(), torch.empty(shape))


def block(*shape):
    return on_meta(lambda: Block(4096, 32, 8), *shape, 4096)


@pytest.mark.parametrize(
    ("ranks", "shape", "limit"), [(2, (1, 1), None), (8, (2, 16), None), (4, (1, 2048), 2e8)]
)
def test_finds_megatron_without_hints(ranks, shape, limit):
    found = plan(block(*shape), ranks, limit)
    assert found.collectives == {"all_reduce": 2}
    rows, columns = ("b.q", "b.k", "b.v", "d.up"), ("b.o", "d.down")
    assert {found[f"{name}.weight"] for name in rows} == {(Shard(0),)}
    assert {found[f"{name}.weight"] for name in columns} == {(Shard(1),)}


def test_finds_data_parallelism_for_a_large_batch():
    found = plan(block(64, 256), 4)
    assert found.pop("x") == (Shard(0),)
    assert set(found.values()) == {(Replicate(),)}
    assert found.collectives == {"all_gather": 1}


def test_the_report():
    assert_expected_inline(
        str(plan(on_meta(lambda: Mlp(4096, 16384), 2, 3, 4096), 4)),
        """\
mesh 4: 11.91 ms predicted, 134,250,496 bytes a rank, 1 all_reduce
compute        10.74 ms = 268451840*batch*length/(flops*ranks) + 16384*(ranks + 32772)/(memory_bandwidth*ranks)
communication  1.172 ms = 16384*batch*length/memory_bandwidth + 2*latency*(ranks - 1) + 32768*batch*length*(ranks - 1)/(bandwidth*ranks)
with ranks = 4, latency = 0.00017, bandwidth = 1e+09, flops = 1e+11, memory_bandwidth = 2e+10, batch = 2, length = 3
  R        x
  S0       up.weight
  S0       up.bias
  S1       down.weight
  R        down.bias""",
    )


def test_the_formula_holds_at_other_sizes():
    found = plan(block(2, 3), 2)
    assert float(found.cost.subs(found.symbols)) == pytest.approx(found.seconds)
    changes = {"batch": 3, "length": 7, "ranks": 4, "latency": 1e-5, "bandwidth": 5e9}
    other = plan(block(3, 7), 4, latency=1e-5, bandwidth=5e9)
    assert dict(other) == dict(found)
    numbers = found.symbols | {sympy.Symbol(name): value for name, value in changes.items()}
    assert float(found.cost.subs(numbers)) == pytest.approx(other.seconds)


def test_an_impossible_limit_says_what_would_fit():
    gm = on_meta(lambda: Mlp(64, 256), 4, 64)
    least = 4 * (2 * 64 * 256 + 256) // 2 + 4 * 64 // 2
    with pytest.raises(ShardingError, match=f"The least is {least:,}.*at least 14 ranks"):
        plan(gm, 2, 10_000)
    assert plan(gm, 2, least).memory == least
    assert plan(gm, 2, least, latency=1e9).memory == least  # However slow that plan is.


def test_a_weight_is_not_sent_through_a_view_of_it():
    class Distances(nn.Module):
        def __init__(self):
            super().__init__()
            self.points = nn.Parameter(torch.empty(8, 64))

        def forward(self, x):
            return torch.cdist(x, self.points.T)  # It has no rule.

    with pytest.raises(ShardingError, match="The least is 2,048"):
        plan(on_meta(Distances, 4, 8), 2, 1024)


@pytest.mark.parametrize("wrong", [{"memory_limit": "8GB"}, {"bandwidth": 0}, {"flops": math.nan}])
def test_bad_arguments(wrong):
    with pytest.raises(ShardingError, match=next(iter(wrong))):
        plan(on_meta(Mlp, 4, 8), 2, **wrong)


@pytest.mark.parametrize("seed", range(40))
def test_equals_brute_force_on_small_random_graphs(seed):
    generator = random.Random(seed)
    mesh, steps = generator.choice([((2,), 5), ((3,), 4), ((2, 2), 3)])
    model = RandomNet(generator, steps)
    x = torch.randn(generator.choice([1, 7, 64]), model.widths[0])
    gm = fxlathe.trace(model, x)
    speeds = {"latency": generator.choice([1e-6, 1e-4]), "flops": generator.choice([1e6, 1e8])}
    speeds |= {"bandwidth": generator.choice([1e7, 1e9]), "memory_bandwidth": 1e8}
    every = list(every_plan(model, len(x), mesh, **speeds))
    for limit in sorted({memory for _, memory in every}):
        found = plan(gm, mesh, limit, **speeds)
        best = min(time for time, memory in every if memory <= limit)
        assert found.exact and found.memory <= limit
        assert found.seconds == pytest.approx(best, abs=2e-8, rel=0)
    for actual, expected in zip(simulate(found.solution, [x])[0], model(x), strict=True):
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_repeated_layers_are_solved_once_and_lose_nothing(monkeypatch):
    def stack(count):
        return on_meta(
            lambda: nn.Sequential(*(Block(4096, 32, 8) for _ in range(count))), 1, 4, 4096
        )

    graphs = stack(3), stack(6)
    few, many = (strategy_graph.StrategyGraph(Problem(gm, 4), Machine()).graph for gm in graphs)
    assert len(few) == len(many)
    tied = plan(graphs[1], 4)
    monkeypatch.setattr(strategy_graph, "_LEAST_SAVING", math.inf)
    assert tied.seconds == pytest.approx(plan(graphs[1], 4).seconds)
    assert tied.collectives == {"all_reduce": 12}


def planned_no_worse_than(megatron, gm, mesh):
    found, problem = plan(gm, mesh, **FAST), Problem(gm, mesh, to_run=True)
    problem.name({glob: [Shard(dim)] * len(mesh) for glob, dim in megatron.items()})
    theirs = Costs(problem, Machine(**FAST)).terms(propagated(problem))
    assert found.collectives and found.seconds <= sum(map(sum, theirs))
    return found.solution


def test_a_llama_is_no_worse_than_megatron_and_equals_eager():
    model, ids = llama(num_hidden_layers=3).double(), torch.randint(101, (4, 3))
    gm = fuse_attention(fxlathe.trace(model, ids, use_cache=False))
    expected = model(ids, use_cache=False).logits
    for mesh in [(2,), (4,), (2, 2)]:
        actual = simulate(planned_no_worse_than(MEGATRON, gm, mesh), [ids, False])[0][0]
        torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


def test_a_block_on_three_axes_is_no_worse_than_megatron_and_equals_eager():
    model, x = Block(64, 8, 8).double(), torch.randn(4, 3, 64).double()
    megatron = {"b.[qkv].weight": 0, "b.o.weight": 1, "d.up.weight": 0, "d.down.weight": 1}
    solution = planned_no_worse_than(megatron, fxlathe.trace(model, x), (2, 2, 2))
    torch.testing.assert_close(simulate(solution, [x])[0][0], model(x), atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_other_families_equal_eager(kind):
    model, ids = tiny_hf(kind, attn_implementation="eager"), torch.randint(20, (3, 5))
    found = plan(fxlathe.trace(model, ids, use_cache=False), (2, 2), **FAST)
    assert found.collectives
    actual = simulate(found.solution, [ids, False])[0][0]
    torch.testing.assert_close(actual, model(ids, use_cache=False).logits)


def test_a_search_that_is_cut_short_says_so_and_is_still_right(monkeypatch):
    monkeypatch.setattr(search, "_LARGEST_TABLE", 40)
    model, x = Block(), torch.randn(2, 3, 24)
    found = plan(fxlathe.trace(model, x), 2, **FAST)
    assert not found.exact and "cut short" in str(found)
    torch.testing.assert_close(simulate(found.solution, [x])[0][0], model(x))


def test_propagate_takes_a_plan():
    gm = block(1, 1)
    found = plan(gm, 2)
    assert describe(propagate(gm, 2, found)).count("all_reduce") == 2
    propagate(gm, 2, dict(found))
    weights = gm.graph.find_nodes(op="get_attr")
    assert all(node.meta["sharding"].placements == found[node.target] for node in weights)
