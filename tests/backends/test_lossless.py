"""With no options the backend equals eager, whatever the graph."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxlathe
from support.backend import Broken, Mlp, Stack, stored, tiny_llama

pytestmark = pytest.mark.filterwarnings("error:fxlathe")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_equals_eager_and_keeps_the_state_dict(spy, dtype):
    model, x = Mlp().to(dtype), torch.randn(3, 5, 32, dtype=dtype)
    expected, keys = model(x), list(model.state_dict())
    model.compile(backend="fxlathe")
    assert torch.equal(spy.call(model, x), expected)
    assert list(model.state_dict()) == keys


def test_reads_live_weights(spy):
    model, x = fxlathe.compile(Mlp()), torch.randn(3, 32)
    spy.call(model, x)
    model.up.weight.data.mul_(2)
    assert torch.equal(spy.call(model, x), model.forward(x))
    assert not stored(model)


def test_graph_without_a_matmul(spy):
    x = torch.randn(4)
    function = torch.compile(lambda x: x.sin() + 1, backend="fxlathe", options={"weights": "int8"})
    assert torch.equal(spy.call(function, x), x.sin() + 1)


@pytest.mark.parametrize("weights", [None, "bf16"])
def test_dynamic_shapes_and_symint_inputs(spy, weights):
    layer = nn.Linear(8, 12).bfloat16().float()

    def function(x, keep):
        return layer(x)[:keep].reshape(keep * 2, -1) * x.shape[0]

    options = {"weights": weights}
    compiled = torch.compile(function, backend="fxlathe", options=options, dynamic=True)
    for rows, keep in [(5, 3), (9, 4), (17, 11)]:
        x = torch.randn(rows, 8).bfloat16().float()
        assert_close(spy.call(compiled, x, keep, linears=bool(weights)), function(x, keep))
    assert len(spy.graphs) == 1


@pytest.mark.parametrize("weights", [None, "int8"])
def test_mutated_inputs_and_aliased_outputs(spy, weights):
    layer = nn.Linear(8, 8)

    def function(x, cache):
        x.mul_(2)
        cache[1:3] = layer(x)
        return x[0], cache, layer.weight.t()

    compiled = torch.compile(function, backend="fxlathe", options={"weights": weights})
    x, cache = torch.randn(2, 8), torch.zeros(4, 8)
    doubled = 2 * x
    row, returned, weight = spy.call(compiled, x, cache, linears=bool(weights))
    assert torch.equal(x, doubled)
    assert_close(cache[1:3], layer(doubled), atol=0.05 if weights else 0, rtol=0)
    assert returned is cache
    assert (row.data_ptr(), weight.data_ptr()) == (x.data_ptr(), layer.weight.data_ptr())


def test_graph_breaks(spy):
    model, x = Stack([Broken(), Broken()]), torch.randn(3, 32)
    expected = model(x)
    model.compile(backend="fxlathe")
    assert torch.equal(spy.call(model, x), expected)
    assert spy.runs == 4


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = Mlp(), Mlp(), nn.BatchNorm1d(32)

    def forward(self, x):
        x = Reversed.apply(self.first(x))
        with torch.no_grad():
            scale = self.second(x).abs().mean()
        x = checkpoint(self.second, self.norm(x), use_reentrant=False)
        return F.dropout(x, 0.25) / scale


@pytest.mark.parametrize("make", [Mlp, Broken, Awkward])
@torch.enable_grad()
def test_trains_as_eager_does(spy, make):
    eager = make()
    compiled = fxlathe.compile(copy.deepcopy(eager))
    for model in (eager, compiled):
        torch.manual_seed(1)
        optimiser = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
        for _ in range(3):
            optimiser.zero_grad()
            model(torch.randn(6, 32)).square().mean().backward()
            optimiser.step()
    assert spy.runs >= 3
    assert_close(compiled.state_dict(), eager.state_dict())


def test_generate_equals_eager(spy):
    model, ids = tiny_llama(), torch.randint(96, (2, 5))
    settings = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **settings)
    model.compile(backend="fxlathe")
    actual = spy.call(model.generate, ids, **settings)
    assert spy.runs == 2
    assert_close(actual.logits, expected.logits)


def test_modes_are_accepted(spy):
    model, x = Mlp(), torch.randn(3, 32)
    compiled = torch.compile(model, backend="fxlathe", mode="reduce-overhead")
    assert torch.equal(spy.call(compiled, x), model(x))


def test_meta_tensors(spy):
    with torch.device("meta"):
        model, x = Mlp(), torch.randn(3, 32)
    with pytest.warns(UserWarning, match="left most of this model's weights uncompressed"):
        y = spy.call(fxlathe.compile(model, weights="int8"), x)
    assert (y.is_meta, y.shape) == (True, (3, 32))
