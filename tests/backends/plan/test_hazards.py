"""Graphs in which a plan could repeat, lose or reorder work, compiled as users compile them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxlathe
from fxlathe.backends import devices
from fxlathe.formats.linear import packed_linear
from fxlathe.kernels.attention import attention
from fxlathe.kernels.cache import extend_cache
from support.backend import TinyLm, compressed
from support.plans import Calls, segments_of


def around(function):
    """A module that calls `function(layer, *inputs)`."""
    return Calls(function, layer=fxlathe.compress(nn.Linear(8, 8), weights="bf16"))


@pytest.fixture
def check(spy, monkeypatch):
    """Compares results and written inputs with eager's, and returns the planned graph."""
    plans, plan = [], devices.plan
    monkeypatch.setattr(devices, "plan", lambda gm: plans.append(plan(gm)) or plans[-1])

    def run(function, *inputs, dynamic=False):
        model = fxlathe.compile(around(function), fullgraph=True, dynamic=dynamic)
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


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_copy_of_a_trainable_tensor_made_without_gradients_has_none(check, mode):
    weight, results = nn.Parameter(torch.randn(8).half()), []

    def function(layer, x):
        with mode():
            copies = weight.clone(), weight[:4].clone()[1:], weight.float(), weight.to(copy=True)
            y = layer(x)
        results.extend((y, *copies, copies[0].exp()))
        return y

    with torch.enable_grad():
        check(function, torch.randn(3, 8))
    assert [x.requires_grad for x in results] == [False] * 12


@pytest.mark.parametrize("as_input", [True, False])
def test_a_tensor_that_is_negated_lazily(spy, as_input):
    def function(layer, x):
        x = x if as_input else x.conj().imag
        return layer(x * 2) + x

    model, x = fxlathe.compile(around(function)), torch.randn(3, 8, dtype=torch.complex64)
    x = x.conj().imag if as_input else x
    assert_close(spy.call(model, x, linears=1), model.forward(x))


MISFITS = {
    "none": {},
    "a short cache": {"keys": (2, 2, 4, 8)},
    "a cache of another batch": {"keys": (1, 2, 9, 8)},
    "a narrow cache": {"values": (2, 2, 9, 4)},
    "few scales": {"scales": (2, 2, 3)},
    "more queries than keys have batches": {"q": (3, 2, 2, 8)},
    "heads that do not divide": {"q": (2, 3, 2, 8)},
    "a mask of too few queries": {"q": (2, 2, 5, 8), "mask": (2, 5)},
}


def test_a_plan_compares_the_sizes_that_tracing_does_not(spy):
    def function(layer, q, new, keys, values, scales, mask):
        k = extend_cache(keys, scales, layer(new), 5, True)
        return attention(q, k, extend_cache(values, scales + 0, new, 5, False), 1.0, mask)

    model = fxlathe.compile(around(function), fullgraph=True, dynamic=False)
    for change in MISFITS.values():
        shapes = {"q": (2, 2, 2, 8), "new": (2, 2, 2, 8), "keys": (2, 2, 9, 8)}
        shapes |= {"values": (2, 2, 9, 8), "scales": (2, 2, 9), "mask": (1, 5)} | change
        q, new, keys, values, scales, mask = map(torch.rand, shapes.values())
        inputs = (q, new, keys.to(torch.int8), values.to(torch.int8), scales, mask)
        if change:
            with pytest.raises(IndexError, match="do not fit"):
                model(*inputs)
        else:
            assert_close(spy.call(model, *inputs, linears=1), model.forward(*inputs))


def test_a_plan_tells_torch_what_it_reads_from_what_it_writes(spy):
    def step(layer, x, cache, place):
        return cache.index_copy_(2, place, layer(x)) + x

    model, x = fxlathe.compile(around(step), fullgraph=True), torch.randn(1, 1, 1, 8)
    twin, place = torch.zeros(1, 1, 3, 8), torch.tensor([1])
    model(x, expected := twin.clone(), place)
    x, cache = torch._lazy_clone(x), torch._lazy_clone(twin)
    spy.kernels.clear()
    spy.call(model, x, cache, place, linears=1)
    assert not spy.kernels, "a kernel ran outside the plan"
    assert torch.equal(cache, expected) and not twin.any()
    assert torch._C._is_cow_tensor(x)
