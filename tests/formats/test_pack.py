import functools

import pytest
import torch

from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import unpack
from fxlathe.formats.pack import DIRECTIONS, pack, round_groups
from fxlathe.formats.table import FORMATS, INTEGER_FORMATS
from fxlathe.kernels.library import DEFINITIONS


def squared_error(groups, format, scales):
    """Of rounding to the nearest level, by brute force."""
    values = torch.tensor(FORMATS[format].levels).double() * scales.double()[:, None, None]
    return (groups[..., None] - values).square_().amin(-1).sum()


def error_of(packer, weight, format, *profile):
    layout = str(Layout.choose(format, *weight.shape))
    return unpack(packer(weight, layout, *profile), layout, weight.dtype) - weight


@functools.cache
def scaled_case(format, size):
    """A weight and the definition's error, which no instruction set changes."""
    weight = torch.randn(33, 171).double() * size
    return weight, error_of(DEFINITIONS[pack], weight, format).norm()


@functools.cache
def profiled_case(format):
    weight, factors = torch.randn(64, 1000), (torch.rand(1000, 1) + 0.5).bfloat16()
    profile = torch.cat((factors, torch.randn(1000, DIRECTIONS)), 1)
    return weight, profile, error_of(DEFINITIONS[pack], weight, format, profile)


@pytest.mark.parametrize("format", [name for name in FORMATS if FORMATS[name].reaches])
def test_codes_are_nearest_and_searched_scales_beat_the_peak(isa, format):
    groups = torch.randn(50, 64)
    codes, scales = round_groups(groups, format)
    values = torch.tensor(FORMATS[format].levels).double()[codes.long()] * scales[:, None]
    error = (groups - values).square().sum()
    assert error.item() == pytest.approx(squared_error(groups, format, scales).item(), rel=1e-6)
    by_peak = (groups.abs().amax(1) / FORMATS[format].levels[-1]).bfloat16()
    assert error < squared_error(groups, format, by_peak)


@pytest.mark.parametrize("format", FORMATS)
def test_a_transposed_column_packs_as_a_row(format):
    column, layout = torch.randn(64, 1), str(Layout.choose(format, 1, 64))
    assert torch.equal(pack(column.T, layout), pack(column.view(1, 64), layout))


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize("size", [0.0, 1e-30, 1.0, 1e30])
def test_any_magnitude_packs_as_well_as_by_the_definition(isa, format, size):
    weight, defined = scaled_case(format, size)
    native = error_of(pack, weight, format).norm()
    assert native.item() == pytest.approx(defined.item(), rel=0.01, abs=0)
    assert native <= 1.1 * max(FORMATS[format].noise.values()) ** 0.5 * weight.norm()


@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_a_profile_steers_the_error_off_its_directions_as_the_definition_does(isa, format):
    weight, profile, defined = profiled_case(format)
    plain = error_of(pack, weight, format, profile * (torch.arange(1 + DIRECTIONS) == 0))
    native, directions = error_of(pack, weight, format, profile), profile[:, 1:] / profile[:, :1]
    along = [(error @ directions).norm().item() for error in (plain, native, defined)]
    assert along[1] < along[0] / 4
    assert along[1] == pytest.approx(along[2], rel=0.15)
    assert native.norm().item() == pytest.approx(defined.norm().item(), rel=0.01)
    assert native.norm() < 1.05 * plain.norm()
