import pytest
import torch
import torch.nn.functional as F

from fxlathe.formats import nuq, sfp
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import linear_arguments, packed_embedding, packed_linear, unpack
from fxlathe.formats.pack import pack
from fxlathe.formats.panels import assemble
from fxlathe.kernels import native
from fxlathe.kernels.library import DEFINITIONS

# Groups that span rows, rows that span groups, and widths that need padding.
SHAPES = [(1, 1), (19, 32), (33, 171), (18, 576), (5, 1024)]


def from_random_bytes(rows, cols):
    """Any bytes are a stream. Returns the buffer, its layout, and what the codec makes of it."""
    layout = Layout("nuq", rows, cols)
    stream = torch.randint(256, (nuq.stream_size(rows * layout.padded_cols),), dtype=torch.uint8)
    dense = nuq.decode(stream, (rows, layout.padded_cols))[:, :cols] * 1.5
    return assemble(layout, stream, torch.tensor([1.5])), str(layout), dense


@pytest.mark.parametrize(("rows", "cols"), SHAPES)
def test_products_match_float64(isa, rows, cols):
    data, layout, dense = from_random_bytes(rows, cols)
    for batch in (0, *range(1, 13), 100):
        x, bias = torch.randn(batch, cols), torch.randn(rows)
        expected = x.double() @ dense.double().T + bias
        bound = 8 * torch.finfo().eps * (x.abs() @ dense.abs().T + expected.abs())
        for linear in (packed_linear, DEFINITIONS[packed_linear]):
            assert ((linear(x, data, bias, layout) - expected).abs() <= bound).all()


@pytest.mark.parametrize(("rows", "cols"), SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_are_those_of_the_codec(isa, rows, cols, dtype):
    data, layout, dense = from_random_bytes(rows, cols)
    ids = torch.randint(rows, (3, 2))
    for op in (unpack, DEFINITIONS[unpack]):
        assert torch.equal(op(data, layout, dtype), dense.to(dtype))
    for op in (packed_embedding, DEFINITIONS[packed_embedding]):
        assert torch.equal(op(ids, data, layout, dtype), dense[ids].to(dtype))


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("batch", [1, 3, 250])
def test_threads_change_nothing(threads, batch):
    data, layout, _ = from_random_bytes(300, 320)
    x, before = torch.randn(batch, 320).bfloat16(), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = packed_linear(x, data, None, layout)
        torch.set_num_threads(threads)
        assert torch.equal(packed_linear(x, data, None, layout), alone)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("batch", [1, 7])
@pytest.mark.parametrize("gated", [False, True])
def test_norm_gate_and_residual_are_fused(isa, batch, gated):
    widths = (37, 37) if gated else (37, 16, 5)
    weights = [from_random_bytes(rows, 171) for rows in widths]
    x, norm, residual = torch.randn(batch, 171), torch.randn(171), torch.randn(batch, 37)
    biases, ys = [torch.randn(n) for n in widths], [torch.zeros(batch, n) for n in widths]
    datas, layouts = [w[0] for w in weights], [Layout.parse(w[1]) for w in weights]
    rms = {"kind": "rms", "weight": norm, "bias": None, "epsilon": 1e-6}
    fused = {"norm": rms, "activation": "silu", "gated": gated, "residual": residual}
    operands = x, batch, 171, ys, datas, biases, layouts
    native.run("nuq_linear", **linear_arguments(*operands, parameter_type=x.dtype, **fused))
    normed = F.rms_norm(x, (171,), norm, 1e-6)
    plain = [F.linear(normed, w[2], b) for w, b in zip(weights, biases, strict=True)]
    expected = [F.silu(plain[0]) * plain[1]] if gated else [F.silu(y) for y in plain]
    expected[0] += residual
    torch.testing.assert_close(ys[: len(expected)], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("spread", [0.02, 30.0])
def test_packing_keeps_the_codecs_stream_and_gemma_cpps_scale(spread):
    weight, layout = torch.randn(32, 96) * spread, Layout("nuq", 32, 96)
    data, scale = pack(weight, str(layout)), sfp.scale_for(weight)
    assert torch.equal(data[: 32 * 96 * 9 // 16], nuq.encode(sfp.scaled(weight, scale)))
    # The best fixed 16-level grid leaves 0.0975 of a Gaussian.
    assert (unpack(data, str(layout), torch.float32) - weight).norm() < 0.0975 * weight.norm()
