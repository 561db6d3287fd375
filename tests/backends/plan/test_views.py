import math

import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxlathe.backends.plan.builder import as_rows
from fxlathe.backends.plan.views import View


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


@settings(max_examples=400)
@given(x=strided_tensors(), data=st.data())
def test_reshape_is_a_view_exactly_when_torchs_is(x, data):
    shape = [x.numel()]
    for _ in range(data.draw(st.integers(0, 4))):
        factor = data.draw(st.sampled_from([f for f in range(1, 13) if shape[-1] % f == 0]))
        shape[-1:] = factor, shape[-1] // factor
    reshaped, expected = view_of(x).reshape(shape), x.reshape(shape)
    assert (reshaped is not None) == (expected.untyped_storage() is x.untyped_storage())
    assert reshaped is None or torch.equal(elements(reshaped), expected)


def test_reshape_follows_symbols():
    batch, tokens = sympy.symbols("batch tokens", positive=True, integer=True)
    rows = View(None, torch.float32, (batch, tokens + 1, 8), (8 * tokens + 8, 8, 1))
    assert rows.reshape((batch * tokens + batch, 2, 4)).strides == (8, 4, 1)
    assert rows.permute((1, 0, 2)).reshape((batch * (tokens + 1), 8)) is None


@settings(max_examples=200)
@given(x=strided_tensors())
def test_rows_pair_the_same_elements(x):
    y = torch.arange(x.numel()).view(x.shape)
    to, source = map(elements, as_rows([view_of(y), view_of(x)], keep_width=False))
    assert to.shape[-1] == 1 or to.stride(-1) == source.stride(-1) == 1
    assert torch.equal(source.flatten()[to.flatten().argsort()], x.flatten())
