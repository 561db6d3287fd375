import pytest
import torch

import fxlathe
from fxlathe.kernels import native
from fxlathe.kernels.hadamard import block_for, hadamard, sign_list
from fxlathe.kernels.library import DEFINITIONS
from support.rewriting import sylvester

WIDTHS = [12, 171, 1536, 4864, 10944, 11008, 13696, 29568]


def kronecker(x, block):
    """`x` times the block-diagonal matrix in float64, as H(ab) = H(a) x H(b)."""
    inner = min(block, 64)
    tiles = x.double().unflatten(-1, (-1, block // inner, inner))
    return (sylvester(block // inner) @ tiles @ sylvester(inner)).flatten(-3)


@pytest.mark.parametrize("block", [1 << power for power in range(14)])
def test_every_block_is_the_sylvester_matrix(isa, block):
    x = torch.randn(2, 3 * block)
    torch.testing.assert_close(hadamard(x, block), kronecker(x, block).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types_round_once(isa, dtype):
    x = torch.randn(3, 384, dtype=dtype)
    torch.testing.assert_close(hadamard(x, 128), kronecker(x, 128).to(dtype))


@pytest.mark.parametrize("block", [2, 8, 64])
def test_signs_come_before_the_matrix_and_after_its_inverse(isa, block):
    x, signs = torch.randn(2, 3 * block), torch.tensor(sign_list(block) * 3)
    torch.testing.assert_close(hadamard(x, block, True), kronecker(x * signs, block).float())
    torch.testing.assert_close(hadamard(x, block, True, True), kronecker(x, block).float() * signs)


@pytest.mark.parametrize("width", [1, 3, 33, *WIDTHS])
@pytest.mark.parametrize("signed", [False, True])
def test_any_width_is_orthogonal(isa, width, signed):
    x, block = torch.randn(3, width), block_for(width)
    y = hadamard(x, block, signed)
    torch.testing.assert_close(y, DEFINITIONS[hadamard](x.double(), block, signed).float())
    torch.testing.assert_close(hadamard(y, block, signed, True), x)
    torch.testing.assert_close(
        y.double() @ y.double().T / width, x.double() @ x.double().T / width, atol=1e-6, rtol=1e-6
    )


@pytest.mark.parametrize("width", WIDTHS)
def test_any_width_spreads_every_column(width):
    columns = torch.linspace(0, width - 1, 200).long()
    y = fxlathe.hadamard_transform(torch.nn.functional.one_hot(columns, width).float())
    # An even spread over a block gives 1 / sqrt(block); the signed, overlapping one is less even.
    assert y.abs().max() <= min(4 / block_for(width) ** 0.5, 0.75)
    assert (y != 0).sum(-1).min() >= min(width // 2, 64)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(64, 5).T,
        lambda: torch.randn(2, 3, 128)[..., ::2],
        lambda: torch.randn(65)[1:],
        lambda: torch.randn(1, 64).expand(3, 64),
        lambda: torch.randn(0, 64),
    ],
)
def test_any_strides_and_the_input_is_kept(make):
    x = make()
    before = x.clone()
    torch.testing.assert_close(fxlathe.hadamard_transform(x), (x.double() @ sylvester(64)).float())
    assert torch.equal(x, before)


def test_threads_share_rows():
    x, threads = torch.randn(67, 1024), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        torch.testing.assert_close(hadamard(x, 256), kronecker(x, 256).float())
    finally:
        torch.set_num_threads(threads)


def test_nan_stays_in_its_block(isa):
    x = torch.ones(2, 12)
    x[0, 5] = torch.nan
    assert hadamard(x, 4).isnan().nonzero().tolist() == [[0, 4], [0, 5], [0, 6], [0, 7]]


@pytest.mark.parametrize(("width", "group_size"), [(8, None), (11, None), (12, 4)])
def test_gradients(width, group_size):
    x = torch.randn(2, width, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(fxlathe.nn.Hadamard(group_size), x)
    assert torch.autograd.gradgradcheck(fxlathe.nn.Hadamard(group_size), x)


def test_forward_and_backward_run_the_native_kernel(monkeypatch):
    ran, launch = [], native.launch
    monkeypatch.setattr(native, "launch", lambda *args: (ran.append(args[0]), launch(*args)))
    x = torch.randn(2, 32, requires_grad=True)
    fxlathe.nn.Hadamard(16)(x).backward(cotangent := torch.randn(2, 32))
    torch.testing.assert_close(x.grad, kronecker(cotangent, 16).float())
    assert ran == ["hadamard", "hadamard"]


@pytest.mark.parametrize("group_size", [None, 8])
@pytest.mark.heavy
def test_it_compiles_with_dynamic_shapes(group_size):
    torch.compiler.reset()
    module = fxlathe.nn.Hadamard(group_size)
    compiled = torch.compile(module, backend="aot_eager", dynamic=True, fullgraph=True)
    for shape in ((3, 16), (5, 16), (4, 24)):
        torch.testing.assert_close(compiled(x := torch.randn(shape)), module(x))


@pytest.mark.parametrize(
    ("x", "group_size", "error", "message"),
    [
        (torch.ones(12), 3, ValueError, "group_size must be a power of two"),
        (torch.ones(12), 8, ValueError, "group_size=8 does not divide the 12 features"),
        (torch.ones(8).long(), None, TypeError, "floating-point"),
        (torch.tensor(1.0), None, TypeError, "at least one dimension"),
    ],
)
def test_bad_input_is_named(x, group_size, error, message):
    with pytest.raises(error, match=message):
        fxlathe.hadamard_transform(x, group_size)
