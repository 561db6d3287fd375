import itertools

import pytest
import torch

from fxlathe.compression.pack import pack
from fxlathe.kernels.cut import cut_layout, cut_packed
from fxlathe.kernels.layout import FORMATS, Layout
from fxlathe.kernels.linear import unpack


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "nuq"])
def test_a_cut_on_or_off_the_panels_holds_the_same_weights(format):
    layout = Layout.choose(format, 40, 171)
    data = pack(torch.randn(40, 171), str(layout))
    dense = unpack(data, str(layout), torch.float32)
    rows = [(0, 16), (16, 32), (16, 40), (0, 40), (3, 32), (16, 21)]
    for (top, bottom), (left, right) in itertools.product(rows, [(0, 171), (0, 64), (64, 171)]):
        corners = top, bottom, left, right
        part = cut_packed(data, str(layout), *corners)
        cut = unpack(part, str(cut_layout(layout, *corners)), torch.float32)
        assert torch.equal(cut, dense[top:bottom, left:right]), corners
