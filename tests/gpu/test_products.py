import pytest
import torch

from fxlathe.backends.gpu import ops
from fxlathe.formats import gpu_products
from fxlathe.formats.experts import packed_experts, unpack_stack
from fxlathe.formats.gpu_packing import made_up_weight
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding, packed_linear, unpack
from fxlathe.formats.pack import pack
from fxlathe.formats.table import FORMATS, GRIDS
from fxlathe.kernels import gpu
from fxlathe.kernels.library import DEFINITIONS
from support.grids import packed_grid, random_grid

EPSILON = torch.finfo(torch.float32).eps
VARIED_GRIDS = {
    "q4": {"group": 64, "zeros": True, "ordered": True},
    "q8": {"group": 1024, "dtype": torch.float32, "zeros": True},
    "fp4": {"dtype": torch.bfloat16},
}


def weight_in(format, rows, cols, rotate=True):
    if format in GRIDS:
        return packed_grid(random_grid(format, rows, cols, **VARIED_GRIDS.get(format, {})))
    layout = str(Layout.choose(format, rows, cols, rotate))
    return pack(torch.randn(rows, cols), layout), layout


def relative_error(actual, expected):
    return ((actual.cpu().double() - expected).norm() / expected.norm()).item()


# Every format as a vector and on the tensor cores. Large tiles differ only by the kind of format.
PRODUCTS = [(format, batch) for format in (*FORMATS, *GRIDS) for batch in (1, 5)]
PRODUCTS += [(format, 70) for format in ("int4", "sfp", "q4")]


@pytest.mark.parametrize(("format", "batch"), PRODUCTS)
def test_only_float32_rounding_separates_a_product_from_its_definition(device, format, batch):
    data, layout = weight_in(format, 33, 171 if batch > 5 else 300, rotate=False)
    cols = Layout.parse(layout).cols
    # Whole numbers that reach 127 in every step of any order survive the rounding to int8.
    x, bias = torch.randint(-127, 128, (batch, cols)).float(), torch.randn(33)
    x = (
        torch.where(torch.rand(x.shape) < 0.6, 127, x)
        if Layout.parse(layout).rounds_inputs
        else x / 3
    )
    y = packed_linear(x.to(device), data.to(device), bias.to(device), layout).cpu()
    expected = DEFINITIONS[packed_linear](x.double(), data, bias, layout)
    dense = unpack(data, layout, torch.float64)
    assert (
        (y - expected).abs() <= 8 * EPSILON * (x.abs().double() @ dense.abs().T + expected.abs())
    ).all()


@pytest.mark.parametrize(
    ("format", "shape", "batch"),
    [
        ("int4", (20, 4608), 1),
        ("int5", (1, 1), 2),
        ("int6", (130, 192), 33),
        ("int8", (9, 17408), 1),
    ],
)
def test_rotated_layers_match_their_definition(device, format, shape, batch):
    (data, layout), x = weight_in(format, *shape), torch.randn(batch, shape[1])
    y = packed_linear(x.to(device), data.to(device), None, layout)
    assert relative_error(y, DEFINITIONS[packed_linear](x.double(), data, None, layout)) < 2e-4


@pytest.mark.parametrize("format", [*FORMATS, *GRIDS])
def test_rows_are_those_of_the_definition(device, format):
    (data, layout), ids = (
        weight_in(format, 18, 1100 if format == "int4" else 171),
        torch.tensor([[17], [3]]),
    )
    expected = DEFINITIONS[unpack](data, layout, torch.float32)
    rows = packed_embedding(ids.to(device), data.to(device), layout, torch.float32).cpu()
    tolerance = 1e-5 if Layout.parse(layout).is_integer else 0
    torch.testing.assert_close(rows, expected[ids], rtol=0, atol=tolerance)


def test_a_stack_unpacks_and_a_bad_index_is_refused(device):
    data, layout = weight_in("bf16", 3, 40)
    whole = unpack_stack(torch.stack([data, data]).to(device), layout, torch.bfloat16)
    assert torch.equal(whole[1].cpu(), unpack(data, layout, torch.bfloat16))
    with pytest.raises(IndexError, match="index 3 is out of range"):
        packed_embedding(torch.tensor([3], device=device), data.to(device), layout, torch.float32)


@pytest.mark.parametrize("format", ["int4", "q4", "bf16"])
def test_a_row_that_is_not_finite_spoils_only_itself(device, format):
    (data, layout), x = weight_in(format, 16, 64), torch.randn(4, 64)
    x[0, 5], x[1, 9], x[2] = torch.nan, torch.inf, 0
    y = packed_linear(x.to(device), data.to(device), None, layout).cpu()
    assert not y[:2].isfinite().any() and not y[2].any() and y[3].isfinite().all()


def test_operands_may_lie_anywhere_but_on_another_device(device):
    (data, layout), x = weight_in("int8", 16, 64), torch.randn(64, 3)
    shifted = torch.cat([data[:1], data]).to(device)[1:]
    y = packed_linear(x.to(device).double().T, shifted, None, layout)
    assert (
        y.dtype == torch.float64
        and relative_error(y, packed_linear(x.T, data, None, layout)) < 2e-4
    )
    assert packed_linear(x.to(device).T[:0], shifted, None, layout).shape == (0, 16)
    with pytest.raises(ValueError, match="Put them on one device"):
        packed_linear(x.T, shifted, None, layout)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    ("norm", "activation", "rows", "gate"),
    [
        ("rms", "silu", (20, 20), True),
        ("layer", "gelu", (20,), False),
        ("rms_one_plus_weight", None, (40, 8, 17), False),
        (None, "gelu_tanh", (20, 20), True),
        (None, "relu", (5,), False),
    ],
)
def test_fused_layers_match_torchs_own_functions(device, norm, activation, rows, gate, batch):
    F, cols = torch.nn.functional, 100
    datas, layouts = zip(*(weight_in("int4", each, cols) for each in rows), strict=True)
    x, weight, bias = torch.randn(batch, cols) + 1, torch.randn(cols), torch.randn(cols)
    biases, residual = (
        [*map(torch.randn, rows)],
        torch.randn(batch, rows[0]) if len(rows) == 1 else None,
    )
    unit = {
        "rms": F.rms_norm(x, (cols,), weight, 0.1),
        "layer": F.layer_norm(x, (cols,), weight, bias, 0.1),
        "rms_one_plus_weight": F.rms_norm(x, (cols,), 1 + weight, 0.1),
    }.get(norm, x)
    first, *rest = (packed_linear(unit, *each) for each in zip(datas, biases, layouts, strict=True))
    if activation:
        first = (
            F.gelu(first, approximate="tanh")
            if "tanh" in activation
            else getattr(F, activation)(first)
        )
    expected = (
        [first * rest[0]] if gate else [first if residual is None else first + residual, *rest]
    )
    call = gpu_products.Layers(
        *(x, datas, biases, [*map(Layout.parse, layouts)], torch.float32, norm),
        *(
            weight if norm else None,
            bias if norm == "layer" else None,
            0.1,
            activation,
            gate,
            residual,
        ),
    )
    call = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), call)
    for y, right in zip(
        gpu_products.linears(call, DEFINITIONS[packed_linear]), expected, strict=True
    ):
        assert relative_error(y, right) < 2e-4


@pytest.mark.parametrize(("format", "tokens"), [("int4", 2), ("nuq", 20), ("q4", 20), ("int8", 40)])
def test_experts_match_their_definition(device, format, tokens):
    datas, layouts = zip(*(weight_in(format, 20, 96) for _ in range(4)), strict=True)
    x, picks = torch.randn(tokens, 1, 96), torch.randint(-1, 5, (tokens, 2), dtype=torch.int32)
    picks[picks == 1] = 2  # One expert gets nothing, and another several tiles.
    operands = x, torch.stack(datas), picks
    y = packed_experts(*(each.to(device) for each in operands), layouts[0])
    assert (
        relative_error(y, DEFINITIONS[packed_experts](x.double(), *operands[1:], layouts[0])) < 2e-4
    )


def test_fused_experts_lie_apart_and_take_a_gate_and_a_bias(device):
    datas, layouts = zip(*(weight_in("int8", 20, 64) for _ in range(3)), strict=True)
    (x, factor), bias, picks = (
        torch.randn(2, 3, 2, 64),
        torch.randn(3, 20),
        torch.tensor([[2], [0], [1]]),
    )
    gated = torch.nn.functional.silu(x) * factor
    expected = packed_experts(gated, torch.stack(datas), picks, layouts[0]) + bias[picks]
    x, factor, bias, picks, *datas = (each.to(device) for each in (x, factor, bias, picks, *datas))
    y = ops.experts(x, [3, 2, 20], x.dtype, datas, picks, layouts[0], 1, "silu", factor, bias)
    assert relative_error(y, expected) < 2e-4


def test_damaged_bytes_are_read_within_their_buffer(device):
    layout = Layout.parse("q4:16x64:g32:ordered")
    data, _ = made_up_weight(layout, torch.Generator().manual_seed(0), 16)
    data[layout.channels_offset :] = 0xF7
    x = torch.ones(1, 64, device=device)
    assert not packed_linear(x, data.to(device), None, str(layout)).any()


@pytest.mark.parametrize("fault", ["wrong", "missing"])
def test_a_kernel_that_fails_its_trial_gives_way_to_its_definition(device, monkeypatch, fault):
    (data, layout), x, launch = weight_in("int4", 16, 64), torch.randn(1, 64), gpu.launch

    def faulty(name, *args, **named):
        launch(name if fault == "wrong" else "rows.lost", *args, **named)
        if name == "products.linear":
            args[7][0][-1, -1] = 0

    monkeypatch.setattr(gpu, "launch", faulty)
    monkeypatch.setattr(gpu, "_verdicts", {})
    with pytest.warns(UserWarning, match="other results|does not run") as warned:
        ys = [packed_linear(x.to(device), data.to(device), None, layout) for _ in range(2)]
    assert len(warned) == 1
    assert all(relative_error(y, packed_linear(x, data, None, layout)) < 2e-4 for y in ys)
