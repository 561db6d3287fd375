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
    return (groups[..., None] - values).square().amin(-1).sum()


@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_codes_are_nearest_and_searched_scales_beat_the_peak(isa, format):
    groups = torch.randn(200, 64)
    codes, scales = round_groups(groups, format)
    values = torch.tensor(FORMATS[format].levels).double()[codes.long()] * scales[:, None]
    error = (groups - values).square().sum()
    assert error.item() == pytest.approx(squared_error(groups, format, scales).item(), rel=1e-6)
    by_peak = (groups.abs().amax(1) / FORMATS[format].levels[-1]).bfloat16()
    assert error < squared_error(groups, format, by_peak)


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize("size", [0.0, 1e-30, 1.0, 1e30])
def test_any_magnitude_packs_as_well_as_by_the_definition(isa, format, size):
    weight, layout = torch.randn(33, 171).double() * size, str(Layout.choose(format, 33, 171))
    native, defined = (
        (unpack(packer(weight, layout), layout, torch.float64) - weight).norm()
        for packer in (pack, DEFINITIONS[pack])
    )
    assert native.item() == pytest.approx(defined.item(), rel=0.01, abs=0)
    assert native <= 0.0975 * weight.norm()


@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_a_profile_steers_the_error_off_its_directions_as_the_definition_does(isa, format):
    weight, layout = torch.randn(64, 1000), str(Layout.choose(format, 64, 1000))
    factors, directions = (torch.rand(1000, 1) + 0.5).bfloat16(), torch.randn(1000, DIRECTIONS)
    profile = torch.cat((factors, directions), 1)
    plain, native, defined = (
        unpack(data, layout, torch.float32) - weight
        for data in (
            pack(weight, layout, profile * (torch.arange(1 + DIRECTIONS) == 0)),
            pack(weight, layout, profile),
            DEFINITIONS[pack](weight, layout, profile),
        )
    )
    along = [(error @ (directions / factors)).norm().item() for error in (plain, native, defined)]
    assert along[1] < along[0] / 4
    assert along[1] == pytest.approx(along[2], rel=0.15)
    assert native.norm().item() == pytest.approx(defined.norm().item(), rel=0.01)
    assert native.norm() < 1.05 * plain.norm()
