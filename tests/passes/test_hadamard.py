import copy
import warnings

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import fxlathe
from fxlathe.kernels.hadamard import hadamard
from fxlathe.passes import decompose, find_linears, insert_hadamard, split_linear
from fxlathe.passes.graphs import history
from fxlathe.passes.render import render
from fxlathe.passes.weights import is_weight
from support.rewriting import (
    CAPTURES,
    Holder,
    SwiGlu,
    assert_equals_eager,
    calls,
    declines,
    sylvester,
)


def transforms(gm):
    return [node for node in calls(gm, hadamard) if not is_weight(node)]


@pytest.mark.parametrize("options", [{}, {"where": "all"}, {"fold": False, "group_size": 4}])
def test_rotating_twice_rotates_once(options):
    x = torch.randn(3, 8)
    once = insert_hadamard(fxlathe.trace(SwiGlu(), x), **options)
    assert render(insert_hadamard(once, **options)) == render(once)
    split = split_linear(once, 1, 2, 1, 2)
    assert render(insert_hadamard(split, **options)) == render(split)
    for program in (*(torch.export.export(gm, (x,)) for gm in (once, split)), decompose(split)):
        with warnings.catch_warnings(action="ignore"):
            assert not history(insert_hadamard(program, **options)).hits - history(split).hits


def test_snapshot_of_ffn():
    gm = fxlathe.trace(SwiGlu(), torch.randn(3, 8))
    assert_expected_inline(
        render(insert_hadamard(gm)),
        """\
linear: f32[3, 16] = aten.linear(x, a.weight, None)
silu: f32[3, 16] = aten.silu(linear)
linear_1: f32[3, 16] = aten.linear(x, b.weight, None)
mul: f32[3, 16] = aten.mul(silu, linear_1)
hadamard: f32[3, 16] = fxlathe.hadamard(mul, 16, True)
hadamard_1: f32[8, 16] = fxlathe.hadamard(c.weight, 16, True)
linear_2: f32[3, 8] = aten.linear(hadamard, hadamard_1, None)
""",
    )


def test_snapshot_of_all():
    gm = fxlathe.trace(SwiGlu(), torch.randn(3, 8))
    assert_expected_inline(
        render(insert_hadamard(gm, "all", fold=False)),
        """\
hadamard: f32[3, 8] = fxlathe.hadamard(x, 8, False)
linear: f32[3, 16] = aten.linear(hadamard, a.weight, None)
silu: f32[3, 16] = aten.silu(linear)
linear_1: f32[3, 16] = aten.linear(hadamard, b.weight, None)
mul: f32[3, 16] = aten.mul(silu, linear_1)
hadamard_1: f32[3, 16] = fxlathe.hadamard(mul, 16, False)
linear_2: f32[3, 8] = aten.linear(hadamard_1, c.weight, None)
""",
    )


@pytest.mark.parametrize("width", [12, 171, 1536, 4864, 10944, 11008, 13696, 29568])
@pytest.mark.parametrize("group_size", [None, 32])
def test_folding_keeps_the_function_at_any_width(width, group_size):
    model, x = SwiGlu(4, width, bias=True), torch.randn(2, 4)
    gm = insert_hadamard(fxlathe.trace(model, x), group_size=group_size)
    assert len(transforms(gm)) == 1
    assert_equals_eager(gm, model, x)


def test_folding_spreads_an_outlier_and_an_offset():
    gm = insert_hadamard(fxlathe.trace(nn.Linear(256, 2), torch.randn(256)), "all")
    (node,) = transforms(gm)
    for x in (torch.ones(256), torch.eye(256)[7] * 16):
        assert hadamard(x, *node.args[1:]).abs().max() < 4


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize(("width", "group_size"), [(64, None), (48, 16)])
@pytest.mark.parametrize("first", ["nothing", "split", "fold", "fold and split"])
def test_a_prerotated_checkpoint_gives_the_original_model(capture, width, group_size, first):
    model, x = SwiGlu(8, width, bias=True).double(), torch.randn(3, 8).double()
    block = group_size or width
    checkpoint = copy.deepcopy(model)
    rotation = torch.block_diag(*[sylvester(block)] * (width // block))
    checkpoint.c.weight.data = model.c.weight.data @ rotation
    gm = CAPTURES[capture](checkpoint, x)
    gm = insert_hadamard(gm) if "fold" in first else gm
    gm = split_linear(gm, 1, 2, 1, 3) if "split" in first else gm
    gm = insert_hadamard(gm, group_size=group_size, fold=False)
    torch.testing.assert_close(gm(x), model(x))
    assert len([node for node in transforms(gm) if not node.args[2]]) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fold": False}, "c has 48 input features.*group_size.*divides 16"),
        ({"fold": False, "group_size": 32}, "group_size=32 does not divide the 48 features of c"),
        ({"group_size": 12}, "group_size must be a power of two"),
        ({"where": "mlp"}, "where must be 'ffn' or 'all'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        insert_hadamard(fxlathe.trace(SwiGlu(8, 48), torch.randn(8)), **options)


def test_a_prerotation_cannot_go_under_a_fold_behind_unknown_cuts():
    gm = insert_hadamard(fxlathe.trace(nn.Linear(8, 4), x := torch.randn(8)), "all")
    gm = torch.export.export(split_linear(gm, in_max_splits=2), (x,))
    with pytest.raises(ValueError, match="fold=False before any other pass"):
        insert_hadamard(gm, "all", fold=False)


def test_finding_nothing_is_not_silent():
    with pytest.warns(UserWarning, match="found no FFN"):
        insert_hadamard(fxlathe.trace(nn.Linear(4, 4), torch.randn(4)), fold=False)


def test_layers_share_a_transform_under_autocast():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ m.q + x @ m.k

    gm = insert_hadamard(
        fxlathe.trace(Holder(forward, q=(8, 8), k=(8, 8)), torch.randn(3, 8)), "all"
    )
    assert len(transforms(gm)) == 1 and len({linear.input for linear in find_linears(gm)}) == 1


def test_a_transform_is_not_shared_across_a_write():
    def forward(m, x):
        x = x * 2
        q = x @ m.q
        x[0].add_(1)
        return q + x @ m.k

    model, x = Holder(forward, q=(8, 8), k=(8, 8)), torch.randn(3, 8)
    gm = insert_hadamard(fxlathe.trace(model, x), "all")
    torch.testing.assert_close(gm(x), model(x))
    assert len(transforms(gm)) == 2
    assert_expected_inline(
        declines(gm),
        """\
share_prefix declined hadamard_default_2: mul may be written to between the matched nodes
""",
    )


def test_a_compressed_model_is_declined():
    model = fxlathe.compress(SwiGlu(32, 64), weights="int8")
    gm = insert_hadamard(fxlathe.trace(model, torch.randn(3, 32)))
    assert_expected_inline(
        declines(gm),
        """\
insert_hadamard declined c: the weight is packed as int8:32x64:h64: rotate it before packing
""",
    )
