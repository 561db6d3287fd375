"""Activations and norms inside a plan, against float64."""

import pytest
import torch
import torch.nn.functional as F

from fxlathe.kernels import native

ACTIVATIONS = {
    1: F.relu,
    2: F.silu,
    3: F.gelu,
    4: lambda x: F.gelu(x, approximate="tanh"),
}
LAYER_NORM = 2


def rows(tensor):
    return tensor, native.DTYPES[tensor.dtype], 0, 0, tensor.stride(0)


def activated(number, x):
    y, unused = torch.empty_like(x), (None, 0, 0, 0, 0)
    operands = (*rows(y), *rows(x), *unused, *unused)
    native.run("pointwise", *operands, 1, 1, *x.shape, 0, number, 0.0, None, 0)
    return y


@pytest.mark.parametrize("number", ACTIVATIONS)
def test_activations_over_the_whole_range(isa, number):
    large = torch.logspace(1, 30, 30)
    x = torch.cat([torch.linspace(-12, 12, 4801), large, -large, 1 / large, -1 / large])[None]
    expected = ACTIVATIONS[number](x.double())
    torch.testing.assert_close(activated(number, x).double(), expected, rtol=4e-7, atol=2e-7)
    special = activated(number, torch.tensor([[torch.nan, torch.inf]]))[0]
    assert special[0].isnan() and special[1] == torch.inf


@pytest.mark.parametrize("cols", [1, 15, 16, 64, 77, 384])
def test_a_layer_norm_of_rows_far_from_zero(isa, cols):
    x, weight, bias = torch.randn(3, cols) + 100, torch.randn(cols), torch.randn(cols)
    y = torch.empty_like(x)
    native.run("norm", *rows(y), *rows(x), 1, 1, 3, cols, LAYER_NORM, weight, bias, 1e-5, 0)
    expected = F.layer_norm(x.double(), (cols,), weight.double(), bias.double())
    torch.testing.assert_close(y.double(), expected, rtol=0, atol=1e-4)
