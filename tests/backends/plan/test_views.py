import math

import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fxlathe
from fxlathe.backends.plan.views import View, as_rows, as_view
from support.plans import Calls


def view_of(tensor):
    view = View(None, tensor.dtype, (), (), tensor.storage_offset())
    return view.laid_out(tensor.shape, tensor.stride())


def elements(view):
    return torch.arange(10**4).as_strided(view.shape, view.strides, view.offset)


@st.composite
def strided_tensors(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4))
    x = torch.arange(math.prod(shape)).view(shape).permute(draw(st.permutations(range(len(shape)))))
    if draw(st.booleans()):
        dim = draw(st.integers(0, len(shape) - 1))
        x = x.narrow(dim, x.shape[dim] // 2, -(-x.shape[dim] // 2))
    return x.expand(2, *x.shape) if x.dim() < 4 and draw(st.booleans()) else x


@settings(max_examples=150)
@given(x=strided_tensors(), data=st.data())
def test_a_reshape_keeps_the_coalesced_axes_exactly_when_it_is_a_view(x, data):
    shape = [x.numel()]
    for _ in range(data.draw(st.integers(0, 4))):
        factor = data.draw(st.sampled_from([f for f in range(1, 13) if shape[-1] % f == 0]))
        shape[-1:] = factor, shape[-1] // factor
    reshaped = x.reshape(shape)
    is_view = reshaped.untyped_storage() is x.untyped_storage()
    assert (view_of(reshaped).axes() == view_of(x).axes()) == is_view
    assert view_of(x).contiguous == x.is_contiguous()


def test_coalescing_follows_symbols():
    batch, tokens = sympy.symbols("batch tokens", positive=True, integer=True)
    assert View(None, torch.float32, (batch, tokens + 1, 8), (8 * tokens + 8, 8, 1)).contiguous
    assert len(View(None, torch.float32, (tokens, batch, 8), (8, 8 * tokens, 1)).axes()) == 3


@settings(max_examples=100)
@given(x=strided_tensors())
def test_rows_pair_the_same_elements(x):
    y = torch.arange(x.numel()).view(x.shape)
    rows = as_rows([view_of(y), view_of(x)])
    assert rows[1].dense_rows or not view_of(x).dense_rows
    to, source = map(elements, rows)
    assert torch.equal(source.flatten()[to.flatten().argsort()], x.flatten())


def views(x):
    picked = x[1:], x[:, -3:], x[:, 2], x[-1], x.split([1, 5], 1)[1], x.unbind(2)[3]
    picked += x[:, 1::2], x[..., -5:-1:3], x.narrow(1, -4, 2)
    return *picked, x.permute(2, 0, 1), x.mT, x.flatten(1), x.expand(2, 4, 6, 6)


def test_a_view_has_torchs_offset_unless_its_strides_are_out_of_date():
    x = torch.randn(4, 6, 6)
    graph = fxlathe.trace(Calls(views), x).graph
    [source], results = graph.find_nodes(op="placeholder"), graph.output_node().all_input_nodes
    assert list(map(as_view, results)) == [(source, y.storage_offset()) for y in views(x)]
    source.meta["val"] = source.meta["val"].new_empty_strided(x.shape, (96, 16, 2))
    assert not any(map(as_view, results))
