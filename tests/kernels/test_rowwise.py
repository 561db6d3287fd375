"""The kernels that only plans call, against float64."""

import pytest
import torch
import torch.nn.functional as F

from fxlathe.kernels import native

ACTIVATIONS = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
CONSTANT = {"data": None, "type": None, "strides": None, "integer": 0, "real": 0.0}


def strided(matrix):
    return {"data": matrix, "type": matrix.dtype, "strides": (0, 0, *matrix.stride())}


def elementwise(op, y, *inputs, **more):
    given = [CONSTANT | (strided(x) if torch.is_tensor(x) else {"real": x}) for x in inputs]
    unused = dict.fromkeys(["activation", "in_integers", "places", "limits", "fault"])
    operands = {"y": strided(y), "inputs": [*given, None, None][:3], "sizes": (1, 1, *y.shape)}
    native.run("elementwise", op=op, **operands, **unused | more)
    return y


def activated(name, x):
    return elementwise("activate", torch.empty_like(x), x, activation=name)


@pytest.mark.parametrize("op", ["add", "sub", "mul", "div"])
def test_arithmetic_is_the_same_in_vectors_and_in_scalars(isa, op):
    x = torch.randn(3, 150)[:, ::2]
    for other in (torch.randn(3, 75).half(), 0.3, -0.0):
        for rows in (x, x.contiguous()):
            y = elementwise(op, torch.empty(3, 75), rows, other)
            assert torch.equal(y, getattr(torch, op)(x, other))


def test_rows_placed_out_of_range_are_dropped_and_reported():
    x, y, word = torch.randn(3, 8), torch.zeros(5, 8), torch.zeros(1, dtype=torch.long)
    placed = {"limits": (4, 0), "fault": {"word": word, "code": 7}}
    elementwise("copy", y[:3], x, places=torch.tensor([3, 0, 1]), **placed)
    assert torch.equal(y[[3, 0, 1]], x) and word == 0
    for place in (-1, 4):
        elementwise("copy", y[1:2], x, places=torch.tensor([place]), **placed)
        assert torch.equal(y[[3, 0, 1]], x) and not y[4].any() and word == 7
        word.zero_()


def test_an_activation_of_sparse_rows_is_refused():
    with pytest.raises(ValueError, match="floats in dense rows"):
        elementwise("activate", torch.empty(1, 4), torch.ones(1, 8)[:, ::2], activation="relu")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_the_whole_range(isa, name):
    large = torch.logspace(1, 30, 30)
    x = torch.cat([torch.linspace(-12, 12, 4801), large, -large, 1 / large, -1 / large])[None]
    expected = ACTIVATIONS[name](x.double())
    torch.testing.assert_close(activated(name, x).double(), expected, rtol=4e-7, atol=2e-7)
    special = activated(name, torch.tensor([[torch.nan, torch.inf]]))[0]
    assert special[0].isnan() and special[1] == torch.inf


@pytest.mark.parametrize("cols", [1, 15, 16, 64, 77, 384])
def test_a_layer_norm_of_rows_far_from_zero(isa, cols):
    x, weight, bias = torch.randn(3, cols) + 100, torch.randn(cols), torch.randn(cols)
    y = torch.empty_like(x)
    norm = {"kind": "layer", "weight": weight, "bias": bias, "epsilon": 1e-5}
    rows = {"y": strided(y), "x": strided(x), "sizes": (1, 1, 3, cols)}
    native.run("norm", **rows, norm=norm, parameter_type=weight.dtype)
    expected = F.layer_norm(x.double(), (cols,), weight.double(), bias.double())
    torch.testing.assert_close(y.double(), expected, rtol=0, atol=1e-4)
