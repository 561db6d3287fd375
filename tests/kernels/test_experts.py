import pytest
import torch

from fxlathe.formats.experts import packed_experts, unpack_stack
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_linear, unpack
from fxlathe.formats.pack import pack
from fxlathe.formats.table import FORMATS
from fxlathe.kernels.library import DEFINITIONS


def stack(format, rows=21, cols=40, count=3):
    layout = str(Layout.choose(format, rows, cols))
    return pack(torch.randn(count, rows, cols), layout), layout


def row_by_row(x, data, experts, layout):
    """Each row alone through `packed_linear`, and zeros for the rows of no expert."""
    y = x.new_zeros(len(x), Layout.parse(layout).rows)
    for row, expert in enumerate(experts.tolist()):
        if 0 <= expert < len(data):
            y[row] = packed_linear(x[row], data[expert], None, layout)
    return y


@pytest.mark.parametrize("format", FORMATS)
def test_each_row_meets_its_own_expert(format, isa):
    data, layout = stack(format)
    for picks in ([2, 0], [1] * 10 + [2], [2, -1, 0, 3, 2, 2, 0]):
        experts, x = torch.tensor(picks), torch.randn(len(picks), 40)
        expected = row_by_row(x, data, experts, layout)
        assert torch.equal(packed_experts(x, data, experts, layout), expected)


@pytest.mark.parametrize("format", ["int4", "bf16", "nuq"])
@pytest.mark.parametrize("counts", [[1, 577, 0, 8, 30, 2], [1, 0, 1, 0, 1, 1], [0, 20, 1, 2, 1, 0]])
def test_threads_share_experts_with_any_numbers_of_rows(format, counts):
    data, layout = stack(format, 200, 256, count=5)
    experts = torch.arange(6).repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts))]
    x, threads = torch.randn(len(experts), 256), torch.get_num_threads()
    x[0, :-1] = x[-1] = 0  # Only a whole row of zeros may be skipped.
    expected = row_by_row(x, data, experts, layout)
    try:
        torch.set_num_threads(3)
        actual = packed_experts(x, data, experts, layout)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("rows", "picks"), [((5, 1), (5, 2)), ((3, 4), (3, 1)), ((), ()), ((2,), ()), ((0,), (0,))]
)
@pytest.mark.parametrize("op", [packed_experts, DEFINITIONS[packed_experts]])
def test_values_and_gradients_are_those_of_the_gathered_weights(op, rows, picks, dtype):
    data, layout = stack("bf16")
    x = torch.randn(*rows, 80).to(dtype)[..., ::2].requires_grad_()
    experts, exact = torch.randint(3, picks).int(), x.detach().double().requires_grad_()
    weights = torch.stack([unpack(part, layout, torch.float64) for part in data])
    y, expected = op(x, data, experts, layout), (weights[experts] @ exact[..., None]).squeeze(-1)
    gradient = torch.randn_like(y)
    y.backward(gradient)
    expected.backward(gradient.double())
    tolerance = {"atol": 40 * max(torch.finfo(dtype).eps, 1e-6), "rtol": 0}
    assert y.dtype == dtype
    torch.testing.assert_close(y.double(), expected, **tolerance)
    torch.testing.assert_close(x.grad.double(), exact.grad, **tolerance)


def test_a_stack_is_its_matrices():
    weights, layout = torch.randn(3, 21, 40), str(Layout.choose("int4", 21, 40))
    data = pack(weights, layout)
    assert torch.equal(data, torch.stack([pack(matrix, layout) for matrix in weights]))
    assert torch.equal(
        unpack_stack(data, layout, torch.float32)[2], unpack(data[2], layout, torch.float32)
    )


def test_operands_that_do_not_fit_are_refused():
    (data, layout), x, experts = stack("int8"), torch.randn(2, 40), torch.tensor([0, 1])
    with pytest.raises(ValueError, match="one or more rows"):
        packed_experts(x, data[0], experts, layout)
    with pytest.raises(ValueError, match="40 input features"):
        packed_experts(x[:, 1:], data, experts, layout)
    with pytest.raises(TypeError, match="int32 or int64"):
        packed_experts(x, data, experts.float(), layout)
