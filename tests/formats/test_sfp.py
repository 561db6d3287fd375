import functools
import math
import struct

import pytest
import torch

from fxlathe.formats import sfp
from support.vectors import same_bits, vector


def encode_step_by_step(value):
    (bits,) = struct.unpack("<I", struct.pack("<f", value))
    exponent, top = (bits >> 23 & 255) - 127, bits >> 17 & 63
    kept = 3 if exponent >= -7 else 2
    mantissa = round(top / 2 ** (6 - kept))
    if mantissa == 2**kept:
        mantissa, exponent = 0, exponent + 1
    if exponent < -23:
        return 0
    if exponent == -23:
        mantissa = max(mantissa, 1)
    code = 8 * (exponent + 15) if exponent >= -7 else 4 * (exponent + 23)
    return code + mantissa + (bits >> 31 << 7)


@functools.cache
def every_bf16_in_range():
    """The values, and their codes."""
    magnitudes = torch.arange(0x3FF8, dtype=torch.int16).view(torch.bfloat16)
    values = torch.cat((magnitudes, -magnitudes))
    return values, [encode_step_by_step(value) for value in values.tolist()]


def test_every_bf16_follows_the_rules_whatever_its_low_bits(isa):
    values, expected = every_bf16_in_range()
    assert sfp.encode(values).tolist() == expected
    assert (
        sfp.encode((values.float().view(torch.int32) | 0xFFFF).view(torch.float32)).tolist()
        == expected
    )


@pytest.mark.parametrize("kind", ["f32", "bf16"])
def test_encodes_as_gemma_cpp(isa, kind):
    codes = sfp.encode(vector(f"sfp-encode-{kind}.in.{kind}"))
    assert torch.equal(codes, vector(f"sfp-encode-{kind}.out.u8"))


def test_decodes_as_gemma_cpp():
    assert same_bits(sfp.decode(vector("sfp-decode.in.u8")), vector("sfp-decode.out.f32"))


def test_what_gemma_cpp_turns_into_zero_is_an_error():
    assert not vector("sfp-wrap.out.u8").any()
    for value in vector("sfp-wrap.in.f32"):
        with pytest.raises(ValueError, match="outside SFP's range"):
            sfp.encode(value)


def test_every_code_but_the_reserved_one_round_trips():
    codes = torch.tensor([code for code in range(256) if code != 0x80], dtype=torch.uint8)
    assert torch.equal(sfp.encode(sfp.decode(codes)), codes)


@pytest.mark.parametrize("bad", [1.9375, -1.99, 2.0, 1e30, math.inf, -math.inf, math.nan])
def test_a_value_out_of_range_is_found_anywhere(isa, bad):
    for position in (0, 63, 64, 130):
        values = torch.zeros(131)
        values[position] = bad
        with pytest.raises(ValueError, match="outside SFP's range"):
            sfp.encode(values)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 21), (2, 0, 4), (300, 301)])
def test_any_shape_stride_and_float_type(shape):
    values = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) - 0.5).half()
    values = values.mT if values.dim() > 1 else values
    codes = sfp.encode(values)
    assert codes.shape == sfp.decode(codes).shape == values.shape
    assert codes.flatten().tolist() == [encode_step_by_step(v) for v in values.flatten().tolist()]


def test_the_scale_brings_the_largest_value_to_the_limit():
    assert sfp.scale_for(torch.tensor([1.875, -1.0])) == 1
    for largest in torch.logspace(0.3, 30, 200).tolist():
        values = torch.tensor([0.25, -largest])
        scale = sfp.scale_for(values)
        assert sfp.encode(sfp.scaled(values, scale, clamp=False))[1] == 0xFF
        assert sfp.scaled(values, scale).abs().max() <= 1.875
        assert scale * 1.875 == pytest.approx(largest, rel=1e-6)
    with pytest.raises(ValueError, match="NaN or infinity"):
        sfp.scale_for(torch.tensor([1.0, math.nan]))


def test_wrong_types_are_named():
    with pytest.raises(TypeError, match="int64"):
        sfp.encode(torch.arange(3))
    with pytest.raises(TypeError, match="float32"):
        sfp.decode(torch.zeros(3))
