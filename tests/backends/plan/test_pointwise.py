"""Pointwise ops, reductions and indexing in a plan, against eager and float64."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fxlathe.backends.plan.planner import plan
from fxlathe.kernels import native
from fxlathe.passes.graphs import history
from support.plans import Calls, kernels_of, lowered, run_call_by_call

AUTO = torch.export.Dim.AUTO


def planned(function, *inputs, dynamic=None):
    """Asserts that all of it is one native call."""
    gm = plan(lowered(Calls(function), *map(torch.clone, inputs), dynamic=dynamic))
    left = [node for node in gm.graph.nodes if "aten" in str(node.target)]
    assert not left and len(kernels_of(gm)) == 1, f"{left}: {list(map(str, history(gm).declines))}"
    return gm


FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt")},
    **{name: getattr(torch, name) for name in ("tanh", "sigmoid", "erf", "sin", "cos", "abs")},
    **{name: getattr(torch, name) for name in ("floor", "ceil", "round", "reciprocal", "relu")},
    "softplus": F.softplus,
    "pow": lambda x: x**0.75,
}
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "tanh form": lambda x: F.gelu(x, approximate="tanh")}
LARGE = torch.logspace(1, 38, 75)
RANGE = torch.cat([torch.linspace(-12, 12, 4801), LARGE, -LARGE, 1 / LARGE, -1 / LARGE])
RANGE = torch.cat([RANGE, torch.tensor([88.5, 89, -0.0, 1e-42, torch.nan, torch.inf, -torch.inf])])


@pytest.fixture(scope="module")
def functions():
    both = (FUNCTIONS | ACTIVATIONS).values()
    return planned(lambda x: torch.stack([function(x) for function in both]), RANGE)


def test_functions_over_the_whole_range(isa, functions, monkeypatch):
    run_call_by_call(monkeypatch)
    results = dict(zip(FUNCTIONS | ACTIVATIONS, functions.forward(RANGE)[0], strict=True))
    for name, function in FUNCTIONS.items():
        expected = function(RANGE.double()).float()
        close = {"rtol": 4e-7, "atol": 2e-38, "equal_nan": True}
        assert_close(results[name], expected, **close, msg=lambda text, n=name: f"{n}: {text}")
    for name, function in ACTIVATIONS.items():
        kept = ~(RANGE.abs() > 1e30)
        expected, actual = function(RANGE[kept].double()), results[name][kept].double()
        assert_close(actual, expected, rtol=4e-7, atol=2e-7, equal_nan=True)
        assert results[name][-2] == torch.inf
    assert torch.equal(results["log"].nan_to_num(), RANGE.double().log().float().nan_to_num())


def _in_place(a, b, i):
    c = a * 1
    c[..., 1::3] = b[..., :4]
    c[:, 0] *= b[:, -1]
    c /= c.abs().sum(-1, keepdim=True) + 1
    c[0].masked_fill_(i[0] > 7, 0.5)
    return c.add_(c.flip(2), alpha=2)


def _turned(a, b, i):
    turn = torch.polar(b[:1, :, :6].abs(), i[:1, :, 6:].float()) * 0.5
    return torch.view_as_real(torch.view_as_complex(a.unflatten(2, (6, 2)) * 1) * turn).flatten(2)


def _shifted(x):
    return x[:, 1:], x[:, :-1]


_TABLE, _MATRIX = torch.randn(12, 12, generator=torch.Generator().manual_seed(0)), torch.eye(12) / 2
# Each takes two float tensors and one of integers from 0 to 11, all [batch, tokens, 12].
MOVES = [
    lambda a, b, i: a * b[:1] - b[:, -1:] / (1 + a[..., 3:4].abs()),
    lambda a, b, i: (a.transpose(0, 1) + 1).transpose(0, 1).clamp(-2, 2.5).maximum(b),
    lambda a, b, i: (a.unflatten(2, (3, 4)) * b[0, 0, :4]).flatten(2) + b,
    lambda a, b, i: ((a + b[:, :1]).flatten(0, 1) * 2).view_as(a).flip(1) - b,
    lambda a, b, i: (a * b[0, 0]).unflatten(2, (2, 6)).transpose(2, 3).flatten(2).sin(),
    lambda a, b, i: torch.stack([-(c := a + b[0])[..., 1::2], c[..., ::2]], -1).flatten(2),
    lambda a, b, i: torch.cat([(c := a * b[:, :1]).chunk(2, 2)[1], c[..., 2:8].tanh()], 2),
    lambda a, b, i: F.pad(torch.sub(*_shifted(a * b[0])), (-1, 1, 1, 0), value=0.5),
    lambda a, b, i: (a[..., :4] + 1).repeat(1, 1, 3) * b[..., :3].repeat_interleave(4, 2),
    lambda a, b, i: (a + b).roll(5, 2).tril(1) + b.triu(-1),
    lambda a, b, i: torch.where((i > 3) & ~(i == 7) | (i % 5 == 0), a, -b).masked_fill(i < 1, 2),
    lambda a, b, i: a * ((i - 6) // 4 + (5 - i).div(-3, rounding_mode="trunc") + (i ^ 5).int()),
    lambda a, b, i: a + (i * 1001.0).bfloat16().float() / 1e4 + (i / 3).half() + (i * -0.7).long(),
    lambda a, b, i: a + ((i * 0.1).bfloat16() <= 0.2995) + (i > 4.5),
    lambda a, b, i: a - (a * b).sum(1, keepdim=True) / a.shape[1] + b.mean((0, 2))[:, None],
    lambda a, b, i: a.amax(0) - b.amin(-1, keepdim=True) + a.mean() + b.var(2, keepdim=True),
    lambda a, b, i: a.softmax(-1) + (a + b).log_softmax(1) + F.normalize(b + 3, dim=-1),
    lambda a, b, i: a.cumsum(2) / 4 + (i > 5).cumsum(1) / a.shape[1] + b,
    lambda a, b, i: a * (i > 9).any(2, True) + (i > 0).all(0) + i.argmax(2, True) / 9 + b,
    lambda a, b, i: a + sum(i.min(1, keepdim=True)) / a.shape[1] + torch.min(a, b),
    lambda a, b, i: a.gather(2, i) + (b * 2).index_select(2, i[0, 0]) + F.one_hot(i[..., 0], 12),
    lambda a, b, i: a + F.embedding(i[..., 0], _TABLE) + _TABLE[i - 12, i[..., :1]] * b,
    lambda a, b, i: a.scatter(2, i[..., :5], b) + torch.zeros_like(a).scatter_add_(2, i, b),
    lambda a, b, i: a.index_add(2, i[0, 0], b).index_put((i[0, 0, :1] % 2,), b[0] * 2),
    lambda a, b, i: F.linear(a, _TABLE, b[0, 0]) / 4 + (b @ _TABLE.half().float() @ _MATRIX) / 4,
    lambda a, b, i: a + torch.arange(2, 2 * a.shape[1] + 2, 2)[:, None] / a.shape[1] * b,
    lambda a, b, i: F.glu(torch.cat([a, b], 1), 1).multiply(F.elu(b, 0.5)) + F.leaky_relu(a),
    lambda a, b, i: a + F.pad(b, (0, 0, 3, 2))[:, -2 - a.shape[1] : -2] * b.sign(),
    lambda a, b, i: a + i.scatter(2, j := 11 - i, j) * b,
    _in_place,
    _turned,
]


def _inputs(*shape):
    return torch.randn(*shape, 12), torch.randn(*shape, 12), torch.randint(12, (*shape, 12))


@pytest.mark.parametrize("seed", range(2))
def test_random_graphs_at_any_size(seed, request):
    """Each has every move, and needs the result of each."""

    def function(a, b, i):
        values, dice = [a, b], random.Random(seed)
        for move in dice.sample(MOVES, len(MOVES)):
            values.append(move(values[-1], dice.choice(values), i).sin())
        return torch.stack(values)

    gm = planned(function, *_inputs(3, 5), dynamic=({0: AUTO, 1: AUTO},) * 3)
    for isa in native.available_isas():
        for shape in ((2, 3), (9, 150)):
            inputs = _inputs(*shape)
            with native.forced_isa(isa):
                [actual] = gm.forward(*inputs)
            # Each move starts from the plan's own values, or errors would grow along the chain.
            dice = random.Random(seed)
            for at, move in enumerate(dice.sample(MOVES, len(MOVES)), 2):
                expected = move(actual[at - 1], dice.choice(actual[:at].unbind()), inputs[2]).sin()
                name = f"move {MOVES.index(move)} on {isa}"
                assert_close(actual[at], expected, msg=lambda text, n=name: f"{n}: {text}")
    # The last shape has both small calls, which one thread does, and large ones, which are shared.
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert torch.equal(gm.forward(*inputs)[0], actual)


def test_a_chain_is_one_call_whatever_views_lie_in_it():
    def chain(both, scale):
        gate, up = (both + 1)[..., ::2].clamp(max=7), (both * 2)[..., 1::2].clamp(-7, 7)
        gated = ((up + 1) * gate * torch.sigmoid(gate * 1.7)).unflatten(-1, (4, -1)) * scale
        return (gated.flatten(0, 1).flatten(1).half() + 0).float().softmax(0)

    inputs = torch.randn(3, 5, 64), torch.randn(8)
    gm = planned(chain, *inputs, dynamic=({0: AUTO, 1: AUTO}, None))
    assert_close(gm.forward(*inputs)[0], chain(*inputs), rtol=2e-3, atol=0)
    assert kernels_of(gm) == ["pointwise"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_of_a_product_does_not_depend_on_the_others(isa, monkeypatch, dtype, _plans={}):  # noqa: B006
    run_call_by_call(monkeypatch)

    def products(x, w, v):
        return torch.cat([F.linear(x, w.float()), x @ v.float()], -1)

    x, w, v = torch.randn(39, 77), torch.randn(70, 77).to(dtype), torch.randn(77, 70).to(dtype)
    if dtype not in _plans:
        _plans[dtype] = planned(products, x, w, v, dynamic=({0: AUTO}, None, None))
    [actual] = _plans[dtype].forward(x, w, v)
    assert_close(actual.double(), x.double() @ torch.cat([w.T, v], 1).double(), rtol=0, atol=2e-5)
    assert torch.equal(_plans[dtype].forward(x[5:7], w, v)[0], actual[5:7])


def test_an_index_out_of_range_raises_and_touches_nothing():
    def function(table, read, write):
        return table.index_copy_(0, write, table[read] * 2).sum(0)

    memory, zero = torch.ones(6, 8), torch.tensor([0])
    gm = planned(function, memory[1:5], zero, zero)
    for index in (-5, 4, 2**62):
        with pytest.raises(IndexError, match="index got an index out of range"):
            gm.forward(memory[1:5].clone(), zero + index, zero)
    for index in (-1, 4):
        with pytest.raises(IndexError, match="index_copy_ got"):
            gm.forward(memory[1:5], zero, zero + index)
    assert torch.equal(memory, torch.ones(6, 8))
