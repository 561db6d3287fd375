"""Convolutions that are matrix products, through `compress` and through the backend."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlathe
from fxlathe.compression.modules import packed_weights
from fxlathe.kernels.windows import windows
from support.backend import compressed, error, spy  # noqa: F401


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_windows_are_what_a_convolution_multiplies(isa, dtype):
    for shape, taps, steps, dilation, padding in [
        ((2, 19, 70), [3], [1], [1], [1]),
        ((2, 19, 71), [3], [2], [2], [2]),
        ((1, 19, 64), [2], [2], [1], [0]),
        ((2, 21, 7, 9), [1, 1], [1, 1], [1, 1], [0, 0]),
        ((1, 19, 6, 40), [2, 2], [2, 2], [1, 1], [0, 1]),
        ((2, 3, 4, 15, 29), [2, 7, 14], [2, 7, 14], [1, 1, 1], [0, 0, 0]),
    ]:
        x = torch.randn(shape).to(dtype)
        weight = torch.randn(5, shape[1], *taps, dtype=torch.float64)
        expected = getattr(F, f"conv{len(taps)}d")(
            x.double(), weight, None, steps, padding, dilation
        )
        for each in (x, channels_last(x)):
            rows = windows(each, taps, steps, dilation, padding * 2).double()
            torch.testing.assert_close((rows @ weight.flatten(1).T).movedim(-1, 1), expected)


class Tower(nn.Module):
    """Takes a view that only torch's own strides allow, and calls one convolution itself."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(4, 256, 8, 8)
        self.mix = nn.Conv2d(256, 256, 1)
        self.overlapping = nn.Conv2d(256, 128, 3, padding=1)
        self.depthwise = nn.Conv1d(128, 128, 5, groups=128)
        self.stem = nn.Conv1d(128, 256, 4, padding="same")
        self.last = nn.Parameter(torch.randn(128, 256, 3) / 30)

    def forward(self, x):
        x = self.overlapping(self.mix(F.gelu(self.patches(x))).relu_()).flatten(2)
        x = self.stem(self.depthwise(x))
        return F.conv1d(x, self.last, stride=2).view(len(x), -1), x


PACKED = {"patches.weight", "mix.weight", "stem.weight", "last"}


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:fxlathe left most")
def test_compress_and_the_backend_pack_the_same_convolutions(spy, tmp_path):  # noqa: F811
    model, x = Tower().eval(), torch.randn(2, 4, 32, 40)
    options = {"weights": "int8", "overrides": {"mix.weight": "bf16"}}
    small = compressed(model, example_inputs=x, **options)
    assert packed_weights(small).keys() == PACKED
    fxlathe.save(small, tmp_path / "small")
    with torch.device("meta"):
        loaded = fxlathe.load(tmp_path / "small", Tower())
    eager = small(x)
    assert spy.kernels["int_linear"] == spy.kernels["float_linear"] == 2
    assert torch.equal(loaded(x)[0], eager[0])
    for compiled in (fxlathe.compile(copy.deepcopy(model), **options), fxlathe.compile(loaded)):
        for actual, same, dense in zip(
            spy.call(compiled, x, linears=4), eager, model(x), strict=True
        ):
            assert actual.stride() == same.stride() == dense.stride()
            assert error(actual, same) < 0.01
            assert 1e-4 < error(actual, dense) < 0.02
    layers = {layer["name"]: layer for layer in fxlathe.explain(small, x).to_dict()["layers"]}
    assert {name for name in layers if layers[name]["kind"] == "convolution"} == PACKED
    assert layers["patches.weight"]["format"] == "bf16"
    assert "depthwise" in layers["depthwise.weight"]["reason"]
    assert "overlap" in layers["overlapping.weight"]["reason"]


@pytest.mark.filterwarnings("ignore:int4 without calibration")
def test_calibration_reaches_convolutions():
    model = nn.Sequential(nn.Conv1d(64, 384, 3, 2, 1), nn.GELU(), nn.Conv1d(384, 192, 1))
    mixing = torch.randn(64, 64) * torch.logspace(0, -2, 64)
    *batches, x = mixing @ torch.randn(3, 4, 64, 1024)
    plain, fitted = (
        compressed(model, calibration=given, weights="int4")(x) for given in (None, batches)
    )
    assert error(fitted, model(x)) < 0.7 * error(plain, model(x))
