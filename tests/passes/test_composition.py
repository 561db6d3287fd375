"""Passes together: any order, any source of the graph, and any use of the result."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx, nn

import fxlathe
from fxlathe.kernels.hadamard import hadamard
from fxlathe.kernels.library import DEFINITIONS
from fxlathe.passes import decompose, find_linears, fuse_attention, insert_hadamard, split_linear
from fxlathe.passes.graphs import module_of
from fxlathe.passes.pack import pack_weights
from fxlathe.passes.render import render
from support.rewriting import (
    CAPTURES,
    Holder,
    SwiGlu,
    assert_equals_eager,
    assert_values_are_right,
    randomised,
)


def fused(m, x):
    gate, up = (x @ m.both + m.bias).chunk(2, dim=-1)
    return x + (nn.functional.gelu(gate) * up) @ m.down.T


def attention(m, x):
    q, k, v = x @ m.q, x @ m.k, x @ m.v
    return x + torch.softmax(q @ k.transpose(-1, -2) / 8, -1) @ v


def plain(width, hidden, bias):
    return nn.Sequential(nn.Linear(width, hidden, bias), nn.ReLU(True), nn.Linear(hidden, width))


BLOCKS = [
    SwiGlu,
    plain,
    lambda w, h, bias: Holder(fused, both=(w, 2 * h), bias=(2 * h,), down=(w, h)),
    lambda w, h, bias: Holder(attention, q=(w, h), k=(w, h), v=(w, w)),
    lambda w, h, bias: Holder(lambda m, x: torch.tanh(x @ m.tied) @ m.tied.T, tied=(w, h)),
]
blocks = st.tuples(st.sampled_from(BLOCKS), st.sampled_from([1, 7, 12, 16, 96]), st.booleans())
sizes, counts = st.integers(1, 6), st.integers(1, 3)
passes = st.one_of(
    st.builds(
        functools.partial,
        st.just(split_linear),
        out_target_split_size=sizes,
        out_max_splits=counts,
        in_target_split_size=sizes,
        in_max_splits=st.integers(1, 2),
    ),
    st.builds(
        functools.partial,
        st.just(insert_hadamard),
        where=st.sampled_from(["ffn", "all"]),
        group_size=st.sampled_from([None, 4]),
    ),
    st.sampled_from([decompose, fuse_attention]),
)


@pytest.mark.filterwarnings("ignore:insert_hadamard found no")
@pytest.mark.parametrize("capture", CAPTURES)
@settings(max_examples=12)
@given(
    st.lists(blocks, min_size=1, max_size=2),
    st.sampled_from([5, 8]),
    st.lists(passes, min_size=2, max_size=4),
)
def test_any_order_of_passes_equals_eager(capture, chosen, width, order):
    torch.manual_seed(0)
    layers = [(make(width, hidden, bias), nn.LayerNorm(width)) for make, hidden, bias in chosen]
    model = randomised(nn.Sequential(*(layer for pair in layers for layer in pair))).double()
    x, state = torch.randn(2, 3, width).double(), copy.deepcopy(model.state_dict())
    gm = CAPTURES[capture](model, x)
    for each in order:
        before, text = gm, str(gm.graph)
        gm = each(gm)
        assert isinstance(gm, fx.GraphModule) and str(before.graph) == text
    assert_equals_eager(gm, model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    if capture != "symbolic_trace":
        assert_values_are_right(gm, x)


def rewritten(model, x):
    return split_linear(
        insert_hadamard(fxlathe.trace(model, x)), in_target_split_size=64, in_max_splits=2
    )


def test_parameters_and_module_names_survive():
    model, x = nn.Sequential(SwiGlu(8, 192, bias=True)), torch.randn(3, 8)
    gm = decompose(rewritten(model, x))
    assert dict(gm.named_parameters()).keys() == gm.state_dict().keys() == model.state_dict().keys()
    assert all(gm.get_parameter(name) is tensor for name, tensor in model.named_parameters())
    modules = {module_of(node) for node in gm.graph.nodes if node.op == "call_function"}
    assert modules == {"0", "0.a", "0.b", "0.c"}
    torch.testing.assert_close(copy.deepcopy(gm)(x), model(x))


@pytest.mark.parametrize("backend", ["aot_eager", "fxlathe"])
def test_the_result_compiles_in_one_graph(backend):
    torch.compiler.reset()
    model, x = SwiGlu(8, 192), torch.randn(3, 8)
    assert_equals_eager(
        torch.compile(rewritten(model, x), backend=backend, fullgraph=True), model, x
    )


def test_snapshot_of_split_hadamard_and_pack():
    model, x = SwiGlu(32, 192), torch.randn(3, 32)
    gm = rewritten(model, x)
    pack_weights(gm, lambda names: "int8", rotate=False)
    gm.recompile()
    assert_expected_inline(
        render(gm),
        """\
pack: u8[6592] = fxlathe.pack(a.weight, 'int8:192x32')
packed_linear: f32[3, 192] = fxlathe.packed_linear(x, pack, None, 'int8:192x32')
silu: f32[3, 192] = aten.silu(packed_linear)
pack_1: u8[6592] = fxlathe.pack(b.weight, 'int8:192x32')
packed_linear_1: f32[3, 192] = fxlathe.packed_linear(x, pack_1, None, 'int8:192x32')
mul: f32[3, 192] = aten.mul(silu, packed_linear_1)
hadamard: f32[3, 192] = fxlathe.hadamard(mul, 64, True)
hadamard_1: f32[32, 192] = fxlathe.hadamard(c.weight, 64, True)
slice: f32[3, 64] = aten.slice(hadamard, -1, 0, 64)
slice_1: f32[3, 128] = aten.slice(hadamard, -1, 64, 192)
slice_2: f32[32, 64] = aten.slice(hadamard_1, 1, 0, 64)
pack_2: u8[2240] = fxlathe.pack(slice_2, 'int8:32x64')
packed_linear_2: f32[3, 32] = fxlathe.packed_linear(slice, pack_2, None, 'int8:32x64')
slice_3: f32[32, 128] = aten.slice(hadamard_1, 1, 64, 192)
pack_3: u8[4416] = fxlathe.pack(slice_3, 'int8:32x128')
packed_linear_3: f32[3, 32] = fxlathe.packed_linear(slice_1, pack_3, None, 'int8:32x128')
add: f32[3, 32] = aten.add(packed_linear_2, packed_linear_3)
""",
    )
    assert (gm(x) - model(x)).norm() < 0.03 * model(x).norm()


def test_snapshot_of_decompose():
    gm = fxlathe.trace(fxlathe.nn.Hadamard(), torch.randn(3, 2))
    assert_expected_inline(
        render(decompose(gm)),
        """\
unflatten: f32[3, 1, 2] = aten.unflatten(x, -1, [1, 2])
matmul: f32[3, 1, 2] = aten.matmul(unflatten, _constant0)
flatten: f32[3, 2] = aten.flatten(matmul, -2)
""",
    )


def test_attention_decomposes_with_dynamic_shapes():
    def forward(m, x):
        with torch.no_grad():
            x = fxlathe.hadamard_transform(x)
        return nn.functional.scaled_dot_product_attention(x @ m.q, x, x, is_causal=True)

    model, shapes = (
        Holder(forward, q=(8, 8)),
        ({0: torch.export.Dim("b"), 2: torch.export.Dim("s")},),
    )
    fused = fuse_attention(fxlathe.trace(model, torch.randn(3, 2, 5, 8), dynamic_shapes=shapes))
    assert len({node.target for node in fused.graph.nodes} & set(DEFINITIONS)) == 2
    for shape in ((2, 2, 9, 8), (1, 2, 1, 8)):
        assert_equals_eager(decompose(fused), model, torch.randn(shape))


def test_what_cannot_be_decomposed_is_an_error():
    graph = fx.Graph()
    graph.output(graph.call_function(hadamard, (graph.placeholder("x"), 8)))
    with pytest.raises(ValueError, match=r"cannot decompose fxlathe.hadamard.*fxlathe.trace"):
        decompose(fx.GraphModule(nn.Module(), graph))


LOAD_WITHOUT_FXLATHE = """
import sys, torch
sys.modules["fxlathe"] = None
x, expected = torch.load("example.pt")
y = torch.export.load("model.pt2").module()(x)
torch.testing.assert_close(y, expected, atol=1e-4, rtol=1e-4)
assert not hasattr(torch.ops.fxlathe, "hadamard")
"""


def test_a_decomposed_export_loads_without_fxlathe(tmp_path):
    packed = fxlathe.compress(nn.Sequential(nn.Linear(8, 32)), weights="bf16")
    model = nn.Sequential(Holder(attention, q=(8, 8), k=(8, 8), v=(8, 8)), SwiGlu(8, 171), packed)
    x = torch.randn(2, 3, 8)
    gm = split_linear(insert_hadamard(fuse_attention(fxlathe.trace(model, x))), out_max_splits=2)
    assert len({node.target for node in gm.graph.nodes} & set(DEFINITIONS)) == 4
    plain = decompose(gm)
    assert not {node.target for node in plain.graph.nodes} & set(DEFINITIONS)
    torch.export.save(torch.export.export(plain, (x,)), tmp_path / "model.pt2")
    torch.save((x, model(x).detach()), tmp_path / "example.pt")
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_FXLATHE], cwd=tmp_path, check=True)


@pytest.mark.parametrize("format", ["int8", "int6", "int5", "int4", "sfp", "nuq"])
def test_every_packed_format_decomposes(format):
    model = nn.Sequential(nn.Embedding(40, 64), nn.Linear(64, 32))
    model = fxlathe.compress(model, overrides={"*": format})
    ids = torch.arange(6)
    gm = fxlathe.trace(model, ids)
    assert [linear.layout.split(":")[0] for linear in find_linears(gm)] == [format]
    # One activation that rounds the other way moves a result by about a thousandth of their size.
    assert (decompose(gm)(ids) - model(ids)).norm() < 2e-3 * model(ids).norm()
