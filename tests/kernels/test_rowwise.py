"""The norm kernel, which only plans call, against float64."""

import pytest
import torch
import torch.nn.functional as F

from fxlathe.kernels import native


def strided(matrix):
    return {"data": matrix, "type": matrix.dtype, "strides": (0, 0, *matrix.stride())}


@pytest.mark.parametrize("cols", [1, 15, 16, 64, 77, 384])
def test_a_layer_norm_of_rows_far_from_zero(isa, cols):
    x, weight, bias = torch.randn(3, cols) + 100, torch.randn(cols), torch.randn(cols)
    y = torch.empty_like(x)
    norm = {"kind": "layer", "weight": weight, "bias": bias, "epsilon": 1e-5}
    rows = {"y": strided(y), "x": strided(x), "sizes": (1, 1, 3, cols)}
    native.run("norm", **rows, norm=norm, parameter_type=weight.dtype)
    expected = F.layer_norm(x.double(), (cols,), weight.double(), bias.double())
    torch.testing.assert_close(y.double(), expected, rtol=0, atol=1e-4)
