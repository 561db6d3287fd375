"""Each kernel on drawn shapes, strides and extremes, on every instruction set."""

import dataclasses
import math
import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fxlathe.formats import nuq, sfp
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding, packed_linear, unpack
from fxlathe.formats.pack import pack, sign_channels
from fxlathe.formats.table import FORMATS
from fxlathe.kernels.attention import attention
from fxlathe.kernels.hadamard import hadamard
from fxlathe.kernels.library import DEFINITIONS
from support.attention import assert_matches, reference
from support.op_samples import LAYOUTS

EPSILON = torch.finfo(torch.float32).eps
pytestmark = pytest.mark.filterwarnings("error")
EXAMPLES = 300 if os.environ.get("FXLATHE_EXHAUSTIVE") else 20
drawn = settings(max_examples=EXAMPLES, suppress_health_check=[HealthCheck.function_scoped_fixture])


def seeded_size(unit, offset):
    torch.manual_seed(unit + offset)  # So that an example has the same values when it is replayed.
    return unit + offset


# Most faults sit where a row ends: just short of a vector, a step or a group, or just past one.
sizes = st.builds(seeded_size, st.sampled_from([4, 16, 32, 64, 256]), st.integers(-3, 3))
formats, layouts = st.sampled_from(list(FORMATS)), st.sampled_from([torch.clone, *LAYOUTS])
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
# SFP has less room than float32 at the top: see docs/kernels.md.
powers = st.sampled_from([2.0**-60, 2.0**-20, 2.0**20, 2.0**80])
SHAPINGS = {
    "normal": lambda x: x,
    "one outlier a row": lambda x: x.scatter(-1, x.abs().argmax(-1, keepdim=True), 1e4),
    "constant": lambda x: torch.full_like(x, -3),
    "mostly zeros": lambda x: x * (x > 1.5),
    "zeros": torch.zeros_like,
}
shapings = st.sampled_from(list(SHAPINGS))


def values(shaping, *shape):
    return SHAPINGS[shaping](torch.randn(shape))


def packed(format, weight):
    """The arguments of an op, and the values that aten reads from those bytes."""
    layout = str(Layout.choose(format, *weight.shape))
    data = pack(weight, layout)
    return data, layout, DEFINITIONS[unpack](data, layout, torch.float64)


def worth_of_ties(x, data, layout):
    """How far each output moves if the inputs that lie between two int8 steps go the other way."""
    whole = dataclasses.replace(layout, cols=layout.padded_cols)  # The same bytes.
    weight = DEFINITIONS[unpack](data, str(whole), torch.float64)
    x = F.pad(x.double(), (0, whole.cols - layout.cols))
    x, weight = (hadamard(each * sign_channels(layout), layout.block) for each in (x, weight))
    step = x.abs().amax(1, keepdim=True) / 127
    return (((x / step) % 1 - 0.5).abs() < 1e-3) * step @ weight.abs().T


@drawn
@given(formats, st.integers(1, 70), sizes, st.integers(1, 27), shapings, layouts, powers)
def test_linear(isa, format, rows, cols, batch, shaping, moved, power):
    data, layout, dense = packed(format, torch.randn(rows, cols))
    x = values(shaping, batch, cols)
    y = packed_linear(x, data, None, layout)
    bound = 8 * EPSILON * x.norm(dim=1, keepdim=True) * dense.norm(dim=1)
    if Layout.parse(layout).is_integer:
        bound = bound + worth_of_ties(x, data, Layout.parse(layout))
    expected = DEFINITIONS[packed_linear](x.double(), data, None, layout)
    assert ((y - expected).abs() <= bound).all()
    assert torch.equal(packed_linear(moved(x * power), moved(data), None, layout), y * power)


@drawn
@given(formats, st.integers(1, 40), sizes, shapings, layouts, powers, dtypes)
def test_packing_and_lookups(isa, format, rows, cols, shaping, moved, power, dtype):
    # SFP and NUQ have a scale only for large weights.
    power = max(power, 1) if format in ("sfp", "nuq") else power
    weight = values(shaping, rows, cols) * power
    data, layout, dense = packed(format, moved(weight))
    share = 0.15 * 2 ** max(4 - FORMATS[format].bits, 0)  # Each bit less doubles any code's error.
    assert (dense - weight).norm() <= share * weight.double().norm()
    ids = torch.randint(rows, (2, 3))
    wide = packed_embedding(moved(ids), data, layout, torch.float32)
    assert_close(wide.double(), dense[ids], rtol=0, atol=16 * EPSILON * float(dense.abs().max()))
    assert torch.equal(packed_embedding(ids, data, layout, dtype), wide.to(dtype))


@drawn
@given(formats, st.integers(1, 40), sizes, st.sampled_from([1, 11]))
def test_damaged_bytes_spoil_only_their_panel(isa, format, rows, cols, batch):
    data, layout, _ = packed(format, torch.randn(16 + rows, cols))
    x, parsed = torch.randn(batch, cols), Layout.parse(layout)
    clean = packed_linear(x, data, None, layout)
    panel = parsed.scales_offset * 16 // parsed.padded_rows
    data[:panel].random_()
    assert torch.equal(packed_linear(x, data, None, layout)[:, 16:], clean[:, 16:])
    assert packed_linear(x, data.random_(), None, layout).shape == clean.shape
    assert unpack(data, layout, torch.float16).shape == (16 + rows, cols)


@drawn
@given(sizes, st.integers(0, 8), st.booleans(), shapings, layouts, powers)
def test_hadamard(isa, width, order, signed, shaping, moved, power):
    x, block = values(shaping, 3, width) * power, 1 << min(order, width.bit_length() - 1)
    y = hadamard(moved(x), block, signed)
    expected = DEFINITIONS[hadamard](x.double(), block, signed)
    assert (y - expected).norm() <= 4 * EPSILON * expected.norm()
    assert (hadamard(y, block, signed, True).double() - x).norm() <= 8 * EPSILON * expected.norm()


@drawn
@given(st.sampled_from([1, 3, 14, 37]), sizes, st.integers(1, 35), layouts, powers, dtypes)
def test_attention(isa, queries, keys, width, moved, power, dtype):
    q, k, v = torch.randn(1, 2, queries, width), *torch.randn(2, 1, 1, keys, width).to(dtype)
    mask, scale = torch.rand(queries, keys) < 0.6, width**-0.5
    y = attention(moved(q), moved(k), moved(v), scale, moved(mask))
    assert_matches(y, reference(q, k, v, scale, mask))
    k, v = k.float(), v.float()
    assert_matches(attention(q * power, k / power, v * power, scale, mask) / power, y)
    # Scores so far apart that each row is one value.
    sharp = attention(q[..., :1] * 1e30, k[..., :1], v * 0 + k[..., :1], 1.0)
    assert_matches(sharp, reference(q[..., :1] * 1e30, k[..., :1], v * 0 + k[..., :1], 1.0))


@drawn
@given(sizes, layouts, st.sampled_from([2.0**-140, 2.0**-24, 2.0**-12, 1.0, sfp.LIMIT - 1e-6]))
def test_codecs(isa, count, moved, peak):
    x = torch.randn(count).sign() * peak * torch.rand(count).pow(1e-5).clamp(max=1)
    for decoded in (sfp.decode(sfp.encode(moved(x))), nuq.decode(nuq.encode(moved(x)), count)):
        assert_close(decoded, x, rtol=2**-3, atol=2**-22)
    with pytest.raises(ValueError, match="outside SFP's range"):
        nuq.encode(x.index_fill(0, torch.tensor(count - 1), math.nan))
