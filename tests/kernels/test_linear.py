import functools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fxlathe.formats import sfp, trellis
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding, packed_linear, unpack
from fxlathe.formats.pack import pack
from fxlathe.formats.panels import assemble, disassemble
from fxlathe.formats.table import FORMATS, INTEGER_FORMATS
from fxlathe.kernels.library import DEFINITIONS

IN_PANELS = [name for name, format in FORMATS.items() if not format.stream_group]
EPSILON = torch.finfo(torch.float32).eps
# By bits, the error of the best fixed grid for a Gaussian (Max, 1960), which scales per group
# should beat. In int8 it counts twice, for weights and activations. The floats get half their
# coarsest step.
GRID_NOISE = {2: 0.345, 3: 0.194, 4: 0.0975, 5: 0.0591, 6: 0.0322, 8: 0.0133}
NOISE = {name: GRID_NOISE[FORMATS[name].bits] for name in INTEGER_FORMATS}
NOISE |= {"bf16": 2**-8, "sfp": 2**-4, "nuq": GRID_NOISE[4]}


def packed(format, rows, cols):
    weight, layout = torch.randn(rows, cols), str(Layout.choose(format, rows, cols))
    return weight, pack(weight, layout), layout


def from_codes(layout, codes):
    """An unrotated integer weight, and its values by the format's definition alone."""
    scales = torch.randn(layout.rows, layout.groups).bfloat16()
    codes = trellis.with_parities(codes & 0xFD) if layout.spec.trellis_spread else codes
    data = assemble(layout, codes, scales, torch.ones(layout.padded_cols).bfloat16())
    levels = torch.tensor(layout.spec.levels).double()[codes.long()]
    dense = levels * scales.repeat_interleave(layout.padded_cols // layout.groups, 1)
    return data, dense[:, : layout.cols]


def assert_product(y, x, weight, bias=None):
    """Only float32 rounding may separate y from the float64 product."""
    x, weight = x.double(), weight.double()
    expected = x @ weight.T + (0 if bias is None else bias)
    bound = 8 * EPSILON * (x.abs() @ weight.abs().T + expected.abs())
    assert ((y - expected).abs() <= bound).all()


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.sampled_from([1, 16, 33, 70, 150]),
    cols=st.sampled_from([1, 32, 171, 576, 1100]),
    group=st.sampled_from([32, 64, 128]),
)
def test_integer_products_are_exact_for_every_batch(isa, format, rows, cols, group):
    layout = Layout(format, rows, cols, 0 if 0 in FORMATS[format].noise else group)
    codes = torch.randint(len(layout.spec.levels), (rows, layout.padded_cols), dtype=torch.uint8)
    data, dense = from_codes(layout, codes)
    for batch in range(1, 15) if rows * cols < 6000 else (1, 3, 8, 13):
        # Whole numbers that reach 127 survive the rounding to int8.
        x, bias = torch.randint(-127, 128, (batch, cols)).float(), torch.randn(rows)
        x[:, 0] = 127
        assert_product(packed_linear(x, data, bias, str(layout)), x, dense, bias)


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize("batch", [2, 10])
def test_extremes_do_not_saturate(isa, format, batch):
    layout = Layout.choose(format, 18, 2176, rotate=False)
    codes = torch.tensor([0, len(layout.spec.levels) - 1], dtype=torch.uint8).repeat(9)
    data, dense = from_codes(layout, codes[:, None].expand(-1, layout.padded_cols))
    x = torch.tensor([127.0, -127.0]).repeat(batch // 2)[:, None].expand(-1, layout.cols)
    assert_product(packed_linear(x, data, None, str(layout)), x, dense)


@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_sums_that_just_pass_16_bits_are_exact(isa, format):
    layout = Layout.choose(format, 16, 512, rotate=False)
    top = torch.full((16, 512), len(layout.spec.levels) - 1, dtype=torch.uint8)
    data, dense = from_codes(layout, top)
    # A row for each mean size, so that some runs of columns fall on either side of any limit.
    x = torch.arange(-127, 127.0)[:, None] + torch.randint(2, (254, 512))
    x[:, 0] = 127
    assert_product(packed_linear(x, data, None, str(layout)), x, dense)


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_is_the_same_to_the_bit_among_any_number_of_rows(isa, format):
    _, data, layout = packed(format, 33, 600)
    x = torch.randn(97, 600)
    many = packed_linear(x, data, None, layout)
    for count in (*range(1, 19), 47):
        assert torch.equal(packed_linear(x[-count:], data, None, layout), many[-count:]), count


@pytest.mark.parametrize("format", ["bf16", "sfp"])
@pytest.mark.parametrize(("rows", "cols"), [(1, 1), (33, 171), (70, 1100)])
def test_float_products_match_float64(isa, format, rows, cols):
    weight, data, layout = packed(format, rows, cols)
    scale = sfp.scale_for(weight)
    stored = sfp.decode(sfp.encode(sfp.scaled(weight, scale))) * scale
    dense = weight.bfloat16().float() if format == "bf16" else stored
    assert torch.equal(unpack(data, layout, torch.float32), dense)
    for batch in range(1, 15):
        x, bias = torch.randn(batch, cols), torch.randn(rows)
        assert_product(packed_linear(x, data, bias, layout), x, dense, bias)


def test_every_sfp_code_decodes_as_the_codec_does(isa):
    layout, codes = Layout("sfp", 8, 32), torch.arange(256, dtype=torch.uint8).view(8, 32)
    data = assemble(layout, codes, torch.ones(1))
    for decode in (unpack, DEFINITIONS[unpack]):
        assert torch.equal(decode(data, str(layout), torch.float32), sfp.decode(codes))


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("rows", "cols"), [(33, 171), (48, 576), (20, 4544), (20, 2048)])
def test_rotated_layers_are_as_close_to_dense_as_their_grid_allows(isa, format, rows, cols):
    weight, data, layout = packed(format, rows, cols)
    x = torch.randn(24, cols)
    y = packed_linear(x, data, None, layout)
    assert relative_error(y, x.double() @ weight.double().T) < NOISE[format]
    assert relative_error(unpack(data, layout, torch.float32), weight.double()) < NOISE[format]
    # A tie in the rounding to int8 may fall either way.
    assert relative_error(y, DEFINITIONS[packed_linear](x.double(), data, None, layout)) < 2e-4


@functools.lru_cache(maxsize=1)
def large_product(format, batch, rows, cols):
    _, data, layout = packed(format, rows, cols)
    x = torch.randn(batch, cols)
    return x, data, layout, DEFINITIONS[packed_linear](x.double(), data, None, layout)


@pytest.mark.parametrize(
    "threads", [*(pytest.param(n, marks=pytest.mark.heavy) for n in (1, 2)), 5]
)
@pytest.mark.parametrize(
    ("batch", "rows", "cols"), [(3, 49954, 64), (1300, 1, 171), (700, 200, 96)]
)
@pytest.mark.parametrize("format", IN_PANELS)
def test_threads_and_row_blocks_change_nothing(format, batch, rows, cols, threads):
    x, data, layout, reference = large_product(format, batch, rows, cols)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        together = packed_linear(x, data, None, layout)
        alone = torch.stack([packed_linear(row, data, None, layout) for row in x[[0, -2, -1]]])
    finally:
        torch.set_num_threads(before)
    assert torch.equal(together[[0, -2, -1]], alone)
    assert relative_error(together, reference) < 2e-4


@pytest.mark.parametrize("format", ["int4", "bf16"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types_are_computed_in_float32_and_rounded_once(isa, format, dtype):
    _, data, layout = packed(format, 33, 171)
    x = (torch.randn(171, 12, 2) * torch.logspace(-8, 3.5, 12)[:, None]).to(dtype).permute(2, 1, 0)
    for bias in (None, torch.randn(66).to(dtype)[::2]):
        wide = packed_linear(x.float(), data, None if bias is None else bias.float(), layout)
        assert torch.equal(packed_linear(x, data, bias, layout), wide.to(dtype))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("batch", [3, 11])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_row_spoils_only_itself(isa, format, batch, bad):
    _, data, layout = packed(format, 33, 171)
    x = torch.randn(batch, 171)
    x[0] = 0
    clean = packed_linear(x, data, None, layout)
    x[1, 170] = bad
    y = packed_linear(x, data, None, layout)
    assert y[1].isnan().all() if bad != bad else not y[1].isfinite().any()
    assert torch.equal(y[2:], clean[2:])
    assert not y[0].any()


@pytest.mark.parametrize("format", FORMATS)
def test_embedding_and_unpack_match_their_definitions(isa, format):
    _, data, layout = packed(format, 37, 171)
    dense, ids = DEFINITIONS[unpack](data, layout, torch.float64), torch.randint(37, (3, 5)).int()
    torch.testing.assert_close(unpack(data, layout, torch.float32), dense.float())
    for lookup in (packed_embedding, DEFINITIONS[packed_embedding]):
        torch.testing.assert_close(lookup(ids.T, data, layout, torch.float32), dense[ids.T].float())


@pytest.mark.parametrize("format", IN_PANELS)
def test_parts_round_trip(format):
    _, data, layout = packed(format, 33, 171)
    parsed = Layout.parse(layout)
    assert data.shape == (parsed.nbytes,)
    assert torch.equal(assemble(parsed, *disassemble(parsed, data)), data)


@pytest.mark.parametrize("format", ["int4", "sfp"])
def test_empty_batches(format):
    _, data, layout = packed(format, 33, 171)
    assert packed_linear(torch.empty(2, 0, 171), data, None, layout).shape == (2, 0, 33)
    assert packed_embedding(torch.empty(0).long(), data, layout, torch.float16).shape == (0, 171)


@pytest.mark.parametrize("linear", [packed_linear, DEFINITIONS[packed_linear]])
def test_gradients_are_those_of_the_unpacked_weight(linear):
    _, data, layout = packed("int4", 33, 171)
    x, bias = torch.randn(2, 3, 171, requires_grad=True), torch.randn(33, requires_grad=True)
    seed, dense = torch.randn(2, 3, 33), unpack(data, layout, torch.float32)
    torch.testing.assert_close(
        torch.autograd.grad(linear(x, data, bias, layout), (x, bias), seed),
        torch.autograd.grad(x @ dense.T + bias, (x, bias), seed),
    )


def test_misfits_are_refused_before_native_code():
    _, data, layout = packed("int4", 33, 171)
    x = torch.randn(2, 171)
    with pytest.raises(ValueError, match="171 input features"):
        packed_linear(x[:, 1:], data, None, layout)
    with pytest.raises(ValueError, match="33 output features"):
        packed_linear(x, data, torch.ones(32), layout)
    with pytest.raises(ValueError, match="uint8 bytes"):
        packed_linear(x, data[1:], None, layout)
    with pytest.raises(TypeError, match="floating-point"):
        packed_linear(x.int(), data, None, layout)
    with pytest.raises(ValueError, match=r"use one of .*int4"):
        packed_linear(x, data, None, "q3:33x171")
    for index in (-1, 33):
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            packed_embedding(torch.tensor([0, index]), data, layout, torch.float32)
