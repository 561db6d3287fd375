"""Each record agrees with itself, so that a new format's slips show here first."""

import itertools

import pytest
import torch

from fxlathe.formats.layout import Layout
from fxlathe.formats.pack import round_groups
from fxlathe.formats.table import FORMATS, INTEGER_FORMATS


@pytest.mark.parametrize("format", [name for name in FORMATS if FORMATS[name].fields])
def test_every_bit_of_a_code_has_one_place_in_a_line(format):
    spec = FORMATS[format]
    lines = sorted(8 * f.line + f.line_bit + i for f in spec.fields for i in range(f.width))
    codes = sorted((f.quad, f.quad_bit + i) for f in spec.fields for i in range(f.width))
    stored = [0, *range(2, spec.bits + 1)] if spec.trellis_spread else range(spec.bits)
    assert codes == list(itertools.product(range(len(lines) // spec.bits), stored))
    assert lines == list(range(len(lines)))
    assert len(lines) % 8 == 0 and len(spec.levels) == 2 << stored[-1]


@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_the_noise_is_what_rounding_leaves(format):
    spec = FORMATS[format]
    for group, noise in spec.noise.items():
        groups = torch.randn(1 << 16).view(-1, group or 512)  # A wider row has a little more.
        codes, scales = round_groups(groups, format)
        values = torch.tensor(spec.levels)[codes.int()] * scales.float()[:, None]
        assert (values - groups).square().mean().item() == pytest.approx(noise, rel=0.1)


@pytest.mark.parametrize("rotate", [True, False])
def test_all_integer_formats_pad_and_rotate_a_width_alike(rotate):
    """Layers that read one input share a second moment, whatever their formats."""
    for cols in (*range(1, 300), *range(2040, 2200)):
        layouts = [Layout.choose(format, 16, cols, rotate) for format in INTEGER_FORMATS]
        assert len({(layout.padded_cols, layout.block) for layout in layouts}) == 1, cols
