"""Graphs in which a plan could repeat, lose or reorder work, compiled as users compile them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxlathe
from fxlathe.backends import devices
from fxlathe.kernels.linear import packed_linear
from support.backend import TinyLm, compressed
from support.plans import segments_of


class Around(nn.Module):
    """Calls `function(layer, *inputs)`."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = fxlathe.compress(nn.Linear(8, 8), weights="bf16"), function

    def forward(self, *inputs):
        return self.function(self.layer, *inputs)


@pytest.fixture
def check(spy, monkeypatch):
    """Compares results and written inputs with eager's, and returns the planned graph."""
    plans, plan = [], devices.plan
    monkeypatch.setattr(devices, "plan", lambda gm: plans.append(plan(gm)) or plans[-1])

    def run(function, *inputs, dynamic=False):
        model = fxlathe.compile(Around(function), fullgraph=True, dynamic=dynamic)
        ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
        assert_close((model(*ours), ours), (model.forward(*theirs), theirs), equal_nan=True)
        assert segments_of(plans[-1])
        return plans[-1]

    return run


LOOKS = {
    "type_as": lambda x, other: x.type_as(other),
    "view_as": lambda x, other: x.view_as(other),
    "reshape_as": lambda x, other: x.reshape_as(other),
    "expand_as": lambda x, other: x[:1].expand_as(other),
    "a square size": lambda x, other: x.view(other.flatten(0, 1).shape[0], 8),
}


@pytest.mark.parametrize("look", LOOKS)
def test_looking_at_a_tensor_does_not_compute_it_again(check, look):
    def function(layer, x, count):
        hidden = layer(x * count.add_(1))
        return LOOKS[look](layer(hidden), hidden)

    gm = check(function, torch.randn(3, 3, 8), torch.tensor([2]), dynamic=True)
    assert not gm.graph.find_nodes(op="call_function", target=packed_linear)


WRITERS = {
    "cat": lambda h, out: torch.cat([h[:4], h[4:]], out=out),
    "zeros": lambda h, out: torch.zeros(8, 8, out=out),
    "gelu": lambda h, out: F.gelu(h, out=out),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_an_out_argument_is_written(check, writer):
    def function(layer, x, out):
        WRITERS[writer](layer(x), out)
        return layer(out)

    check(function, *torch.randn(2, 8, 8))


@pytest.mark.parametrize("change", [torch.Tensor.t_, lambda h: h.unsqueeze_(0)])
def test_a_view_outlasts_a_change_of_its_base_s_shape(check, change):
    def function(layer, x):
        hidden = layer(x)
        row = hidden[1]
        change(hidden)
        return row, layer(row), hidden

    check(function, torch.randn(8, 8))


def test_a_write_under_another_type_keeps_its_place(check):
    def function(layer, x):
        before = layer(x)
        x.view(torch.int64).zero_()
        return before, layer(x)

    check(function, torch.randn(3, 8))


OPERANDS = {
    "negated lazily": lambda x: torch.complex(x, x).conj().imag * 2,
    "rounded by a cast": lambda x: x * (torch.arange(8) + 1001).bfloat16(),
    "0-dim": lambda x: x * x[0, 0] + x[0, 1].double() - (x[1, 1] > 0) * 0.5,
}


@pytest.mark.parametrize("operand", OPERANDS)
def test_operands_have_the_values_that_eager_sees(check, operand):
    def function(layer, x):
        y = OPERANDS[operand](x)
        return y * 1 + layer(x) * 0

    check(function, torch.randn(3, 8))


def test_rows_stay_last_whatever_their_symbolic_width(check):
    def function(layer, x, wide):
        shifted = (wide[..., 100:] + 1) * wide[:1, :, :1, 100:]
        return layer((shifted * wide[:, :1, :, 100:])[..., :8]) + x

    check(function, torch.randn(8), torch.randn(2, 3, 4, 120), dynamic=True)


def test_a_float16_mask_made_in_the_plan_hides_unused_slots(check):
    def function(layer, q, cache, shown):
        mask = torch.where(shown, q.new_zeros(()), torch.finfo(q.dtype).min)
        cache = cache if torch.compiler.is_compiling() else cache.nan_to_num()
        return F.scaled_dot_product_attention(layer(q * 0), cache, cache, mask)

    cache = torch.ones(1, 1, 6, 8).half().index_fill(2, torch.tensor([4, 5]), torch.nan)
    check(function, torch.randn(1, 1, 1, 8).half(), cache, torch.arange(6)[None] < 4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_a_packed_embedding_of_any_type(spy, dtype):
    model, ids = TinyLm().to(dtype), torch.randint(50, (2, 5))
    expected = compressed(model, weights="bf16")(ids)
    actual = spy.call(fxlathe.compile(model, weights="bf16"), ids, linears=3)
    assert_close(actual, expected, rtol=0.02, atol=0.1)
