import copy

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxlathe
from fxlathe.formats.cut import cut_layout, cut_packed
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_linear, unpack
from fxlathe.formats.pack import pack
from fxlathe.formats.table import FORMATS
from fxlathe.nn import SplitLinear, replace_linear_with_split_linear
from fxlathe.passes import find_linears, insert_hadamard, split_linear
from fxlathe.passes.cuts import Cuts
from fxlathe.passes.render import render
from support.rewriting import Holder, SwiGlu, assert_equals_eager, assert_values_are_right, declines


def shapes(gm):
    return [(linear.out_features, linear.in_features) for linear in find_linears(gm)]


def split_module(model, x, **sizes):
    return fxlathe.trace(replace_linear_with_split_linear(model, **sizes), x)


def split_graph(model, x, **sizes):
    return split_linear(fxlathe.trace(model, x), **sizes)


both_ways = pytest.mark.parametrize("split", [split_graph, split_module])


@given(st.integers(1, 5000), st.integers(1, 600), st.integers(1, 20), st.sampled_from([1, 16, 64]))
def test_pieces_follow_the_formula_and_are_even(features, target, most, unit):
    spans = Cuts(in_target_split_size=target, in_max_splits=most).columns(features, unit)
    assert spans == Cuts(target, most).rows(features, unit)
    assert len(spans) == min(max(features // target, 1), most, -(-features // unit))
    assert [index for span in spans for index in span] == list(range(features))
    assert all(span.start % unit == 0 for span in spans)
    assert max(map(len, spans)) - min(map(len, spans)) <= unit


def test_snapshot():
    gm = fxlathe.trace(nn.Linear(7, 5), torch.randn(3, 7))
    assert_expected_inline(
        render(split_linear(gm, 2, 8, 1, 2)),
        """\
slice: f32[3, 3] = aten.slice(input, -1, 0, 3)
slice_1: f32[3, 4] = aten.slice(input, -1, 3, 7)
slice_2: f32[2] = aten.slice(bias, 0, 0, 2)
slice_3: f32[2, 7] = aten.slice(weight, 0, 0, 2)
slice_4: f32[2, 3] = aten.slice(slice_3, 1, 0, 3)
linear: f32[3, 2] = aten.linear(slice, slice_4, slice_2)
slice_5: f32[2, 4] = aten.slice(slice_3, 1, 3, 7)
linear_1: f32[3, 2] = aten.linear(slice_1, slice_5, None)
add: f32[3, 2] = aten.add(linear, linear_1)
slice_6: f32[3] = aten.slice(bias, 0, 2, 5)
slice_7: f32[3, 7] = aten.slice(weight, 0, 2, 5)
slice_8: f32[3, 3] = aten.slice(slice_7, 1, 0, 3)
linear_2: f32[3, 3] = aten.linear(slice, slice_8, slice_6)
slice_9: f32[3, 4] = aten.slice(slice_7, 1, 3, 7)
linear_3: f32[3, 3] = aten.linear(slice_1, slice_9, None)
add_1: f32[3, 3] = aten.add(linear_2, linear_3)
cat: f32[3, 5] = aten.cat([add, add_1], -1)
""",
    )


def test_snapshot_of_16_bits():
    gm = fxlathe.trace(nn.Linear(8, 4).bfloat16(), torch.randn(3, 8).bfloat16())
    assert_expected_inline(
        render(split_linear(gm, in_max_splits=2)),
        """\
to: f32[3, 8] = aten.to(input, f32)
slice: f32[3, 4] = aten.slice(to, -1, 0, 4)
slice_1: f32[3, 4] = aten.slice(to, -1, 4, 8)
to_1: f32[4] = aten.to(bias, f32)
slice_2: bf16[4, 4] = aten.slice(weight, 1, 0, 4)
to_2: f32[4, 4] = aten.to(slice_2, f32)
linear: f32[3, 4] = aten.linear(slice, to_2, to_1)
slice_3: bf16[4, 4] = aten.slice(weight, 1, 4, 8)
to_3: f32[4, 4] = aten.to(slice_3, f32)
linear_1: f32[3, 4] = aten.linear(slice_1, to_3, None)
add: f32[3, 4] = aten.add(linear, linear_1)
to_4: bf16[3, 4] = aten.to(add, bf16)
""",
    )


@both_ways
def test_the_defaults_split_nothing(split):
    assert shapes(split(nn.Linear(7, 5), torch.randn(7))) == [(5, 7)]


@both_ways
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("leading", [(), (3,), (0,), (2, 1, 3, 2)])
def test_equals_eager_at_any_rank(split, bias, leading):
    model, x = nn.Linear(11, 7, bias), torch.randn(*leading, 11)
    plain = copy.copy(model)
    gm = split(model, x, out_max_splits=2, in_target_split_size=3, in_max_splits=9)
    assert shapes(gm) == [(3, 3), (3, 4), (3, 4), (4, 3), (4, 4), (4, 4)]
    assert type(plain) is nn.Linear
    assert_equals_eager(gm, plain, x)


@pytest.mark.parametrize("shape", [(), (1,), (3, 6)])
def test_a_broadcast_bias_is_added_once(shape):
    model = Holder(lambda m, x: nn.functional.linear(x, m.w, m.b), w=(6, 4), b=shape)
    gm = split_graph(model, x := torch.randn(3, 4), out_max_splits=2, in_max_splits=2)
    assert len(shapes(gm)) == 4
    assert_equals_eager(gm, model, x)
    assert_values_are_right(gm, x)


@both_ways
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_partial_sums_are_not_rounded(split, dtype):
    model = nn.Linear(4, 1, bias=False, dtype=dtype)
    nn.init.ones_(model.weight)
    x = torch.tensor([4096, 1, -4096, 0], dtype=dtype)
    y = split(model, x, in_max_splits=2)(x)
    assert y.dtype == dtype and y.item() == 1


@both_ways
@pytest.mark.parametrize("wanted", ["0.c", "*.c.weight", ["?.c"], lambda name: name == "0.c"])
def test_a_filter_picks_layers_by_name(split, wanted):
    gm = split(nn.Sequential(SwiGlu()), torch.randn(8), out_max_splits=2, fqn_filter=wanted)
    assert shapes(gm) == [(16, 8), (16, 8), (4, 16), (4, 16)]


@both_ways
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fqn_filter": "d"}, "'d' matches no linear layer.*such as 'c'"),
        ({"in_max_splits": 0}, "in_max_splits must be a whole number"),
        ({"out_target_split_size": 2.5}, "out_target_split_size must be"),
    ],
)
def test_bad_arguments_are_named(split, options, message):
    with pytest.raises(ValueError, match=message):
        split(SwiGlu(), torch.randn(8), **options)


def test_the_module_keeps_parameters_ties_and_hooks():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    model[1].weight = model[0].weight
    model[1].register_forward_hook(lambda module, inputs, output: output + 1)
    ids, keys = torch.arange(5), list(model.state_dict())
    expected = model(ids)
    assert replace_linear_with_split_linear(model, 1, 2, 1, 2) is model
    assert model[1].weight is model[0].weight and list(model.state_dict()) == keys
    torch.testing.assert_close(copy.deepcopy(model)(ids), expected)
    assert repr(model[1]) == repr(SplitLinear(4, 9, 1, 2, 1, 2))
    assert (model[1].out_split_sizes, model[1].in_split_sizes) == ([4, 5], [2, 2])


def test_subclasses_of_linear_are_left_with_a_warning():
    with pytest.warns(UserWarning, match="first self_attn.out_proj"):
        layer = replace_linear_with_split_linear(nn.TransformerEncoderLayer(8, 2, 16), 1, 2)
    assert isinstance(layer.linear1, SplitLinear)


@pytest.mark.parametrize(
    ("width", "group_size", "pieces"),
    [
        (160, None, [32, 64, 64]),
        (64, 16, [16, 16, 32]),
        (64, 32, [32, 32]),
        (64, None, [21, 21, 22]),
    ],
)
def test_cuts_fall_between_hadamard_blocks(width, group_size, pieces):
    model, x = nn.Linear(width, 4), torch.randn(width)
    gm = split_linear(insert_hadamard(fxlathe.trace(model, x), "all", group_size), in_max_splits=3)
    assert shapes(gm) == [(4, size) for size in pieces]
    assert_equals_eager(gm, model, x)


class Packed(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.layout, self.bias = str(layout), nn.Parameter(torch.randn(layout.rows))
        self.register_buffer("data", pack(torch.randn(layout.rows, layout.cols), self.layout))

    def forward(self, x):
        return packed_linear(x, self.data, self.bias, self.layout)


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "nuq"])
def test_packed_weights_are_cut_without_rounding_again(format):
    layout = Layout.choose(format, 40, 171)
    model, x = Packed(layout), torch.randn(3, 171)
    dense = unpack(model.data, model.layout, torch.float32)
    corners = (16, 40, 64, 171)
    part = cut_packed(model.data, model.layout, *corners)
    cut = unpack(part, str(cut_layout(layout, *corners)), torch.float32)
    assert torch.equal(cut, dense[16:, 64:])

    assert torch.equal(split_graph(model, x, out_max_splits=2)(x), model(x))
    gm = split_graph(model, x, out_max_splits=2, in_max_splits=2)
    assert len(shapes(gm)) == 4
    assert all(cols % layout.column_unit == 0 for _, cols in shapes(gm)[::2])
    # Each piece rounds its own activations to int8, and no more coarsely than the whole did.
    exact = x @ dense.T + model.bias
    assert (gm(x) - exact).norm() <= (model(x) - exact).norm() * 1.2 + 1e-3


def test_a_cut_inside_a_group_is_refused():
    with pytest.raises(ValueError, match="multiples of 64"):
        cut_layout(Layout.choose("int4", 16, 192), 0, 16, 32, 192)


def test_snapshot_of_declines():
    model = Holder(lambda m, x: nn.functional.linear(x, x) + m.nuq(x) + m.small(x))
    model.nuq, model.small = (Packed(Layout.choose(name, 3, 64)) for name in ("nuq", "int4"))
    gm = split_graph(model, torch.randn(3, 64), out_max_splits=2, in_max_splits=2)
    assert_expected_inline(
        declines(gm),
        """\
split_linear declined linear: the weight is not a matrix computed from parameters alone
split_linear declined nuq: 3 x 64 features leave no room for a cut on multiples of 16 x 64
split_linear declined small: 3 x 64 features leave no room for a cut on multiples of 16 x 64
""",
    )
