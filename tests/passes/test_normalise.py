import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import fx, nn

import fxlathe
from fxlathe.passes import find_linears
from fxlathe.passes.normalise import normalised
from fxlathe.passes.render import render
from support.rewriting import CAPTURES, Holder, assert_equals_eager, assert_values_are_right


def conv1d(m, x):
    return torch.addmm(m.b, x.view(-1, x.size(-1)), m.t).view(x.size()[:-1] + (6,))  # noqa: RUF005


SPELLINGS = {
    "F.linear": lambda m, x: F.linear(x, m.w),
    "F.linear with keywords": lambda m, x: F.linear(x, weight=m.w, bias=m.b),
    "x @ w.T": lambda m, x: x @ m.w.T,
    "x @ w.t() + b": lambda m, x: x @ m.w.t() + m.b,
    "x @ w.mT": lambda m, x: x.matmul(m.w.mT),
    "x @ w": lambda m, x: torch.matmul(x, m.t),
    "uneven rows": lambda m, x: x.transpose(0, 1) @ m.t.detach(),
    "mm": lambda m, x: x[0].mm(m.w.transpose(1, 0)),
    "Conv1D": conv1d,
    "addmm scaled": lambda m, x: torch.addmm(m.b, x[0], m.t, beta=0.5, alpha=3),
    "addmm beta": lambda m, x: torch.addmm(m.b, x[0], m.t, beta=2),
    "addmm ignoring NaN": lambda m, x: (
        torch.addmm(m.b * torch.nan, x[0], m.t, beta=0).detach() + x[0, :, :1]
    ),
    "addmm residual": lambda m, x: torch.addmm(x[1, :, :1], x[0], m.t),
    "einsum": lambda m, x: torch.einsum("bsk,nk->bsn", x, m.w),
    "einsum with dots": lambda m, x: torch.einsum("kn,...k->...n", m.t, x),
    "einsum implicit": lambda m, x: torch.einsum("abk,kc", x, m.t),
    "einsum to heads": lambda m, x: torch.einsum("bsk,hkd->bhsd", x, m.heads),
    "einsum from heads": lambda m, x: torch.einsum("hbk,hkd->bd", x, m.heads),
    "einsum, then in place": lambda m, x: torch.einsum("bsk,nk->bsn", x, m.w).mul_(2),
    "type_as, then in place": lambda m, x: F.linear((x * 2).type_as(m.w).add_(1), m.w),
    "merged adapter": lambda m, x: F.linear(x, m.w + m.w @ m.t @ m.w),
}
NEED_SHAPES = {
    "w @ x": lambda m, x: (m.w @ x.mT).view(-1),
    "type_as": lambda m, x: F.linear(x, m.w.float().type_as(x)),
    "w @ vector": lambda m, x: m.w @ x[0, 0],
    "tensordot": lambda m, x: torch.tensordot(x, m.heads, ([2, 0], [1, 0])),
}


def holder(function):
    return Holder(function, w=(6, 4), t=(4, 6), b=(6,), heads=(2, 4, 5)).double()


CASES = [
    *((name, capture) for name in SPELLINGS for capture in CAPTURES),
    *((name, "trace") for name in NEED_SHAPES),
]


@pytest.mark.parametrize(("name", "capture"), CASES)
def test_every_spelling_becomes_one_linear(name, capture):
    model, x = holder((SPELLINGS | NEED_SHAPES)[name]), torch.randn(2, 3, 4).double()
    gm = normalised(CAPTURES[capture](model, x))
    (linear,) = find_linears(gm)
    assert linear.node.graph is gm.graph and len(linear.node.args) == 3
    if capture != "make_fx":
        assert linear.name in ("w", "t", "heads")
    assert_equals_eager(gm, model, x)
    if capture != "symbolic_trace":
        assert_values_are_right(gm, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x @ x.mT,
        lambda m, x: F.linear(x, m.w * x.sum()),
        lambda m, x: F.linear(x, F.dropout(m.w, 0.5, training=True)),
        lambda m, x: x + (m.t @ m.w).sum(),
        lambda m, x: x @ m.t[:, 0],
    ],
)
def test_other_products_are_not_layers(function):
    assert find_linears(fxlathe.trace(holder(function), torch.randn(2, 3, 4).double())) == []


def test_a_weight_that_the_graph_writes_is_not_a_layer():
    def forward(m, x):
        weight = m.w.clone()
        view = weight[0]
        y = F.linear(x, weight.detach())
        view.copy_(x[0, 0])
        return y + F.linear(x, weight.detach())

    assert find_linears(fxlathe.trace(holder(forward), torch.randn(2, 3, 4).double())) == []


def test_snapshot():
    def forward(m, x):
        hidden = conv1d(m, x)
        hidden += 1
        return torch.einsum("hsk,khd->hsd", hidden.relu_() @ m.w, m.heads.transpose(0, 1))

    gm = fxlathe.trace(holder(forward).float(), torch.randn(2, 3, 4))
    assert_expected_inline(
        render(gm),
        """\
t: f32[6, 4] = aten.t(t)
linear: f32[2, 3, 6] = aten.linear(x, t, b)
add: f32[2, 3, 6] = aten.add(linear, 1)
relu: f32[2, 3, 6] = aten.relu(add)
t_1: f32[4, 6] = aten.t(w)
linear_1: f32[2, 3, 4] = aten.linear(relu, t_1, None)
transpose: f32[4, 2, 5] = aten.transpose(heads, 0, 1)
einsum: f32[2, 3, 5] = aten.einsum('hsk,khd->hsd', [linear_1, transpose])
# einsum_as_linear declined einsum: the weight has a batch axis, so this is many small products
""",
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.add_(1),
        lambda x: x[0].relu_(),
        lambda x: ((y := x * 2).view(-1).add_(1), y)[1],
        lambda x: (x * 2).add_(x.double()),
        lambda x: (x * 2).long().div_(2, rounding_mode="floor"),
    ],
)
def test_writes_that_matter_stay(function):
    x = torch.randn(2, 3)
    mine, theirs = x.clone(), x.clone()
    torch.testing.assert_close(fxlathe.trace(function, x)(mine), function(theirs))
    torch.testing.assert_close(mine, theirs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).div_(3).relu_(),
        lambda x: (x * 2).view(-1).add_(x.flatten()),
        lambda x: (x * 2).masked_fill_(x > 0, 1),
    ],
)
def test_writes_that_nobody_sees_go(function):
    gm = fxlathe.trace(function, x := torch.randn(2, 3))
    assert not any(node.target._schema.is_mutable for node in gm.graph.nodes if "_f" in node.op)
    assert torch.equal(gm(x), function(x))


def test_the_export_of_a_normalised_graph_is_normalised_again():
    gm = fxlathe.trace(nn.Linear(4, 2), x := torch.randn(4))
    assert len(find_linears(torch.export.export(gm, (x,)).module())) == 1


def test_a_module_that_symbolic_trace_kept_whole_is_reported():
    hooked = nn.Linear(8, 8)
    hooked.register_forward_hook(lambda module, inputs, output: output * 2)
    model = nn.Sequential(hooked, nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, 2)).eval()
    gm = normalised(fx.symbolic_trace(model))
    assert_expected_inline(
        render(gm),
        """\
0 = 0(input)
1 = 1(0)
linear = aten.linear(1, 2.weight, 2.bias)
# normalise declined 0: the graph calls this Linear whole: use fxlathe.trace
# normalise declined 1: the graph calls this TransformerEncoderLayer whole: use fxlathe.trace
""",
    )
    assert_equals_eager(gm, model, torch.randn(3, 2, 8))
