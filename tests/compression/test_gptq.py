import pytest
import torch

from fxlathe.compression.calibration import arithmetic, gptq
from fxlathe.formats import trellis
from fxlathe.formats.layout import Layout
from fxlathe.formats.table import FORMATS

NOISE = {(name, g): n for name, format in FORMATS.items() for g, n in format.noise.items()}


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    monkeypatch.setattr(arithmetic, "quick_dtype", lambda: torch.float32)


def second_moment(width):
    x = torch.randn(4 * width, width).double() @ torch.randn(width, width).double()
    return x.T @ x / (x.T @ x).diagonal().mean() + 0.05 * torch.eye(width)


def rounded(weight, hessian, layout, tries, order=None):
    if order is None:
        order = gptq.column_order(torch.ones(len(hessian)), [layout])
    prepared = gptq.Factor(torch.linalg.cholesky(hessian[order][:, order]).float(), order)
    codes, scales = gptq.round_gptq(weight, prepared, layout, tries)
    scales = scales.double().repeat_interleave(layout.cols // layout.groups, 1)
    return torch.tensor(layout.spec.levels)[codes.int()] * scales, scales


def textbook_gptq(weight, hessian, scales, format):
    """Frantar et al.'s update through the inverse Hessian, from the last column to the first."""
    levels, weight = torch.tensor(FORMATS[format].levels).double(), weight.double().clone()
    inverse = torch.linalg.inv(hessian)
    for j in reversed(range(weight.shape[1])):
        grid = scales[:, j, None] * levels
        nearest = grid.gather(1, (grid - weight[:, j, None]).abs().argmin(1, keepdim=True))
        weight[:, : j + 1] -= (weight[:, j, None] - nearest) * inverse[j, : j + 1] / inverse[j, j]
        inverse = inverse - inverse[:, j, None] * inverse[j] / inverse[j, j]
    return weight


def loss(weight, values, hessian):
    return float((((weight - values) @ hessian) * (weight - values)).mean())


@pytest.mark.parametrize("format", [name for name in FORMATS if FORMATS[name].reaches])
def test_it_is_gptq(format, isa):
    group = min(FORMATS[format].noise)
    weight, hessian = torch.randn(19, 64), second_moment(64)
    weight[3] = 0
    values, scales = rounded(weight, hessian, Layout(format, 19, 64, group), tries=4)
    same = torch.isclose(values, textbook_gptq(weight, hessian, scales, format), atol=1e-6).all(1)
    # One near-tie that float32 rounds the other way changes the rest of its row.
    assert same.sum() >= 18 and not values[3].any()


def test_trying_scales_lowers_the_loss():
    weight, hessian, layout = torch.randn(64, 256), second_moment(256), Layout("int4", 64, 256, 128)
    one, many = (loss(weight, rounded(weight, hessian, layout, n)[0], hessian) for n in (1, 16))
    assert many < 0.98 * one


@pytest.mark.parametrize("kinds", [("int4:g64", "int4:g128", "int8"), ("int3", "int5:g64")])
def test_one_order_of_columns_lowers_the_loss_for_each_layout(kinds):
    layouts = [Layout.parse("{}:64x256{}{}".format(*kind.partition(":"))) for kind in kinds]
    sizes = torch.randn(256).double().mul(0.5).exp() * torch.linspace(3, 1, 256)
    weight, hessian = torch.randn(64, 256), second_moment(256) * sizes * sizes[:, None]
    order = gptq.column_order(hessian.diag(), layouts)
    for layout in layouts:
        plain, ordered = (rounded(weight, hessian, layout, 4, each)[0] for each in (None, order))
        assert loss(weight, ordered, hessian) < 0.9 * loss(weight, plain, hessian), layout


@pytest.mark.parametrize("format", [name for name in FORMATS if FORMATS[name].trellis_spread])
def test_a_trellis_gets_all_of_the_feedback_even_within_a_ring(format, isa):
    """Each column then costs only what the others cannot stand in for."""
    places = trellis.by_place(torch.arange(192))
    hessian = 0.6 ** (places - places[:, None]).abs().double()
    weight, layout = torch.randn(50, 192), Layout(format, 50, 192)
    weight[3] = 0
    values, _ = rounded(weight, hessian, layout, tries=1)
    bound = (1 - 0.6**2) * NOISE[format, 0]
    assert loss(weight, values, hessian) < 1.25 * bound and not values[3].any()


@pytest.mark.parametrize(("format", "group"), NOISE)
def test_the_budget_knows_each_formats_noise(format, group):
    weight, identity = torch.randn(128, 512), torch.eye(512).double()
    values, _ = rounded(weight, identity, Layout(format, 128, 512, group), tries=16)
    assert loss(weight, values, identity) == pytest.approx(NOISE[format, group], rel=0.08)
