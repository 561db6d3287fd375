"""The trellis formats against the manual's words, and their search against trying every code."""

import pytest
import torch

from fxlathe.formats import trellis
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import unpack
from fxlathe.formats.table import FORMATS

TRELLISES = [name for name in FORMATS if FORMATS[name].trellis_spread]


def indices_by_the_manual(words, bits):
    """One row's step, from its little-endian word in each line."""
    low, upper = [], []
    for place in range(32):
        nibble, i = divmod(place, 4)
        if bits == 4:
            code = words[i] >> 4 * nibble & 15
            low.append(code >> 3)
            upper.append(code & 7)
        else:
            width = bits - 1
            low.append(words[0] >> place & 1)
            upper.append(words[1 + place % width] >> place - place % width & 2**width - 1)
    indices = [0] * 32
    for t in range(32):
        parity = low[(t + 2) % 32] ^ low[(t + 1) % 32] ^ low[t - 2]
        indices[8 * (t % 4) + 4 * (t // 4 % 2) + t // 8] = 4 * upper[t] + 2 * parity + low[t]
    return [(55 - code) % 64 for code in indices] if bits == 5 else indices


@pytest.mark.parametrize("format", TRELLISES)
def test_any_bytes_decode_as_the_manual_says(isa, format):
    layout, spec = Layout(format, 16, 64), FORMATS[format]
    data = torch.randint(256, (layout.nbytes,), dtype=torch.uint8)
    data[layout.scales_offset :].view(torch.bfloat16).fill_(1)
    words = data[: layout.scales_offset].view(torch.int32).view(2, spec.bits, 16).permute(2, 0, 1)
    expected = [
        [spec.levels[index] for step in row for index in indices_by_the_manual(step, spec.bits)]
        for row in words.tolist()
    ]
    assert unpack(data, str(layout), torch.float32).tolist() == expected


def errors(rows, codes, spec):
    return (torch.tensor(spec.levels)[codes.int()] - rows).square().sum(-1)


@pytest.mark.parametrize("format", TRELLISES)
def test_the_search_gives_codes_that_can_be_stored_and_that_no_change_betters(isa, format):
    spec = FORMATS[format]
    rows, ones = torch.randn(21, 32) * spec.trellis_spread, torch.ones(21)
    codes = trellis.search(rows, ones, spec)
    assert torch.equal(trellis.with_parities(codes & 0xFD), codes)
    least = errors(rows, codes, spec)
    torch.testing.assert_close(least, errors(rows, trellis.search_aten(rows, ones, spec), spec))
    # Every change to the low bits of seven neighbours, each with its best upper bits.
    flips = torch.nn.functional.pad(torch.arange(128)[:, None] >> torch.arange(7) & 1, (0, 25))
    flips = trellis.by_place(torch.cat([flips.roll(shift, 1) for shift in range(0, 32, 3)]))
    subsets = trellis.with_parities(codes & 1 ^ flips[:, None])
    others = (torch.tensor(spec.levels).view(-1, 4).T[subsets] - rows[..., None]).square()
    torch.testing.assert_close(others.amin(-1).sum(-1).amin(0), least)


@pytest.mark.parametrize("format", TRELLISES)
def test_the_search_finds_a_ring_that_fits_exactly(isa, format):
    spec = FORMATS[format]
    codes = trellis.with_parities(torch.randint(len(spec.levels), (40, 96)).byte() & 0xFD)
    scales = torch.rand(40) + 0.5
    rows = torch.tensor(spec.levels)[codes.int()] * scales[:, None]
    assert torch.equal(trellis.search(rows, scales, spec), codes)
