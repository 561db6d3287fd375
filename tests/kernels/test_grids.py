"""The kernels that run other quantisers' weights."""

import pytest
import torch

from fxlathe.backends.plan.planner import plan
from fxlathe.formats.cut import cut_layout, cut_packed
from fxlathe.formats.experts import packed_experts
from fxlathe.formats.grids import with_minimums
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding, packed_linear, unpack
from fxlathe.formats.pack import pack
from fxlathe.formats.table import GRIDS
from fxlathe.kernels.library import DEFINITIONS
from support.grids import packed_grid, random_grid
from support.plans import Calls, kernels_of, lowered

# A format, columns, a group, the scales' type, zero points and an order.
CASES = [
    ("q4", 576, 32, torch.float16, False, False),
    ("q4", 1100, 128, torch.bfloat16, True, True),
    ("q8", 171, 171, torch.float32, True, False),
    ("fp4", 64, 32, torch.bfloat16, False, False),
    ("iq4", 192, 96, torch.float16, False, False),
    ("nf4", 128, 64, torch.float32, False, False),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{case[1]}")


def dense(grid, steps=None):
    """In float64, with its columns as they are stored."""
    levels = torch.tensor(GRIDS[grid.format].grid, dtype=torch.float32).double()
    levels = (levels * steps).round() / steps if steps else levels
    spread = lambda each: each.repeat_interleave(grid.group, 1)[:, : grid.codes.shape[1]]  # noqa: E731
    zeros = 0 if grid.zeros is None else spread(grid.zeros)
    return (levels[grid.codes.long()] - zeros) * spread(grid.scales)


def in_order(grid, stored):
    return stored if grid.order is None else stored[:, grid.order.argsort()]


@each_case
def test_every_value_is_kept(isa, case):
    data, layout = packed_grid(grid := random_grid(case[0], 19, *case[1:]))
    expected = in_order(grid, dense(grid)).float()
    for values in (unpack, DEFINITIONS[unpack]):
        assert torch.equal(values(data, layout, torch.float32), expected)
    assert torch.equal(grid.values(), expected)
    ids = torch.tensor([18, 0, 7])
    assert torch.equal(packed_embedding(ids, data, layout, torch.float32), expected[ids])


@each_case
def test_products_are_exact_and_a_row_is_the_same_among_any_number(isa, case):
    data, layout = packed_grid(grid := random_grid(case[0], 35, *case[1:]))
    # Whole numbers that reach 127 in each step survive the rounding, at any size of the step.
    x = torch.randint(-127, 128, (19, case[1])).double()
    x[0], x[1], x[:, ::32] = 127, -127, 127
    x *= torch.randint(-8, 8, (19, case[1])).exp2()[:, ::32].repeat_interleave(32, 1)[:, : case[1]]
    weight, given = dense(grid, GRIDS[grid.format].grid_steps), in_order(grid, x).float()
    y = packed_linear(given, data, None, layout)
    bound = 8 * torch.finfo(torch.float32).eps * (x.abs() @ weight.abs().T)
    for each in (y, DEFINITIONS[packed_linear](given.double(), data, None, layout)):
        assert ((each - x @ weight.T).abs() <= bound).all()
    for count in (1, 2, 3, 4, 7, 17):
        assert torch.equal(packed_linear(given[:count], data, None, layout), y[:count]), count


@pytest.mark.parametrize("format", GRIDS)
def test_extremes_do_not_saturate_and_nan_stays_in_its_row(isa, format):
    levels, grid = torch.tensor(GRIDS[format].grid), random_grid(format, 2, 64)
    grid.codes[0], grid.codes[1] = levels.argmin(), levels.argmax()
    (data, layout), x = packed_grid(grid), torch.tensor([[127.0], [-127.0], [0]]).repeat(6, 64)
    expected = (x.double() @ dense(grid, GRIDS[format].grid_steps).T).float()
    x[3, 40], expected[3] = torch.inf, torch.nan
    for count in (4, 18):
        y = packed_linear(x[:count], data, None, layout)
        torch.testing.assert_close(y, expected[:count], equal_nan=True, rtol=1e-5, atol=1e-3)


def test_experts_each_take_their_own_order(isa):
    packed = [packed_grid(random_grid("q4", 20, 64, zeros=True, ordered=True)) for _ in range(3)]
    data, layout = torch.stack([each for each, _ in packed]), packed[0][1]
    x, picks = torch.randn(5, 64), torch.tensor([2, 0, 2, 1, 2])
    alone = [packed_linear(row, data[at], None, layout) for row, at in zip(x, picks, strict=True)]
    assert torch.equal(packed_experts(x, data, picks, layout), torch.stack(alone))


@pytest.mark.parametrize("ordered", [False, True])
def test_a_gated_pair_is_one_call_whether_or_not_it_shares_an_order(ordered):
    (gate, layout), (up, _) = (
        packed_grid(random_grid("q4", 32, 64, ordered=ordered)) for _ in "gu"
    )

    def gated(x):
        first, second = (packed_linear(x, each, None, layout) for each in (gate, up))
        return torch.nn.functional.silu(first) * second

    gm = plan(lowered(Calls(gated), x := torch.randn(3, 64)))
    assert kernels_of(gm) == ["grid_linear"]
    torch.testing.assert_close(torch.utils._pytree.tree_leaves(gm.forward(x))[0], gated(x))


def test_a_cut_keeps_its_values_and_an_order_allows_none_between_columns():
    data, layout = packed_grid(grid := random_grid("q4", 40, 200, 64, torch.float32, zeros=True))
    for corners in [(16, 40, 64, 200), (3, 21, 0, 128)]:
        part, (top, bottom, left, right) = str(cut_layout(Layout.parse(layout), *corners)), corners
        values = unpack(cut_packed(data, layout, *corners), part, torch.float32)
        assert torch.equal(values, grid.values()[top:bottom, left:right])
    data, layout = packed_grid(grid := random_grid("q4", 40, 128, ordered=True))
    rows = unpack(
        cut_packed(data, layout, 16, 40, 0, 128), layout.replace("40", "24"), torch.float32
    )
    assert torch.equal(rows, grid.values()[16:])
    with pytest.raises(ValueError, match="cannot be cut at columns"):
        cut_packed(data, layout, 0, 40, 0, 64)


def test_an_order_out_of_range_stays_inside_the_row():
    data, layout = packed_grid(random_grid("q4", 2, 32, ordered=True))
    data[-128:] = 0xEE
    assert packed_linear(torch.ones(32), data, None, layout).isfinite().all()
    assert unpack(data, layout, torch.float32).shape == (2, 32)


def test_minimums_become_zero_points_however_small_the_steps_are():
    scales = torch.tensor([[0, 0, 1e-9, 1e-4, 1e-2, 1e-2]])
    minimums, codes = torch.tensor([[0, -0.5, 0.3, 0.5, -0.08, 0]]), torch.arange(192).byte() % 16
    expected = codes * scales.repeat_interleave(32, 1) + minimums.repeat_interleave(32, 1)
    error = with_minimums(codes[None], scales, minimums).values() - expected
    assert (error.view(6, 32).abs().amax(1) <= 2e-3 * expected.view(6, 32).abs().amax(1)).all()


def test_nothing_rounds_to_a_grid():
    with pytest.raises(ValueError, match="other quantisers' weights"):
        pack(torch.ones(16, 32), "q4:16x32:g32")
