"""The passes together, the folding of weights, and the route for other devices."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxlathe
from fxlathe.backends import devices, pipeline, store
from fxlathe.backends.parameters import Treatment
from fxlathe.compression.options import Options
from fxlathe.passes.render import render
from support.backend import Broken, Mlp, Stack, TinyLm, compressed, error, stored, tiny_llama

pytestmark = pytest.mark.filterwarnings("error:fxlathe")

SPLIT = {"out_max_splits": 2, "in_max_splits": 2}


def lowered_without_dynamo(model, x, **options):
    """The graph after packing as text, and the result of running it."""
    parsed, gm, stages = Options(**options), fxlathe.trace(model, x), {}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    treatments = {name: Treatment(parsed.format_for([name])) for name in parameters}
    lowered = pipeline.lower(
        gm, parsed, treatments, observe=lambda stage, graph: stages.update({stage: render(graph)})
    )
    profiles = store.profiles_for(lowered.recipes, [model])
    folded = [
        store.fetch(recipe, [parameters[name] for name in recipe.inputs], None, profiles)
        for recipe in lowered.recipes
    ]
    (y,) = lowered.graph(x, *folded)
    return stages["packed"], y


def test_snapshot_of_split_hadamard_and_pack():
    model, x = Mlp(32, 128), torch.randn(3, 32)
    split = {"in_target_split_size": 64, "in_max_splits": 2}
    text, y = lowered_without_dynamo(model, x, weights="int8", hadamard="ffn", split=split)
    assert_expected_inline(
        text,
        """\
pack: u8[4416] = fxlathe.pack(up.weight, 'int8:128x32')
packed_linear: f32[3, 128] = fxlathe.packed_linear(x, pack, up.bias, 'int8:128x32')
relu: f32[3, 128] = aten.relu(packed_linear)
hadamard: f32[3, 128] = fxlathe.hadamard(relu, 128, True)
hadamard_1: f32[32, 128] = fxlathe.hadamard(down.weight, 128, True)
slice: f32[3, 64] = aten.slice(hadamard, -1, 0, 64)
slice_1: f32[3, 64] = aten.slice(hadamard, -1, 64, 128)
slice_2: f32[32, 64] = aten.slice(hadamard_1, 1, 0, 64)
pack_1: u8[2240] = fxlathe.pack(slice_2, 'int8:32x64')
packed_linear_1: f32[3, 32] = fxlathe.packed_linear(slice, pack_1, None, 'int8:32x64')
slice_3: f32[32, 64] = aten.slice(hadamard_1, 1, 64, 128)
pack_2: u8[2240] = fxlathe.pack(slice_3, 'int8:32x64')
packed_linear_2: f32[3, 32] = fxlathe.packed_linear(slice_1, pack_2, None, 'int8:32x64')
add: f32[3, 32] = aten.add(packed_linear_1, packed_linear_2)
""",
    )
    assert 0 < error(y, model(x)) < 0.02


def test_snapshot_of_a_tied_embedding():
    model, ids = TinyLm(), torch.randint(50, (2, 5))
    text, y = lowered_without_dynamo(model, ids, weights="int8", overrides={"mlp.*": None})
    assert_expected_inline(
        text,
        """\
pack: u8[2240] = fxlathe.pack(head.weight, 'int8:50x32:h32')
packed_embedding: f32[2, 5, 32] = fxlathe.packed_embedding(ids, pack, 'int8:50x32:h32', f32)
linear: f32[2, 5, 64] = aten.linear(packed_embedding, mlp.up.weight, mlp.up.bias)
relu: f32[2, 5, 64] = aten.relu(linear)
linear_1: f32[2, 5, 32] = aten.linear(relu, mlp.down.weight, None)
pack_1: u8[2240] = fxlathe.pack(head.weight, 'int8:50x32:h32')
packed_linear: f32[2, 5, 50] = fxlathe.packed_linear(linear_1, pack_1, None, 'int8:50x32:h32')
""",
    )
    assert torch.equal(y, compressed(model, overrides={"mlp.*": None})(ids))


@pytest.mark.parametrize("hadamard", ["ffn", "all"])
def test_rotated_dense_weights_are_folded_once_and_follow_updates(spy, hadamard):
    model, x = fxlathe.compile(Mlp(), hadamard=hadamard, split=SPLIT), torch.randn(3, 32)
    for _ in range(2):
        assert_close(spy.call(model, x), model.forward(x))
        transforms = spy.kernels["hadamard"]
        model(x)
        assert spy.kernels["hadamard"] - transforms == (1 if hadamard == "ffn" else 2)
        rotated = [model.down.weight] if hadamard == "ffn" else [model.up.weight, model.down.weight]
        assert sum(t.untyped_storage().nbytes() for t in stored(model)) == sum(
            weight.nbytes for weight in rotated
        )
        model.down.weight.add_(0.1)


@torch.enable_grad()
def test_split_and_rotated_layers_train(spy):
    model, x = fxlathe.compile(Mlp(), hadamard="all", split=SPLIT), torch.randn(3, 32)
    actual, expected = (
        torch.autograd.grad(y.square().sum(), list(model.parameters()))
        for y in (spy.call(model, x), model.forward(x))
    )
    assert_close(actual, expected)
    assert not stored(model)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_prerotated_checkpoints(spy, weights):
    model, x = Mlp(), torch.randn(3, 32)
    expected = model(x)
    model.down.weight.copy_(fxlathe.hadamard_transform(model.down.weight))
    fxlathe.compile(model, weights=weights, hadamard="prerotated")
    y = spy.call(model, x, linears=2 if weights else 0)
    assert error(y, expected) < (0.02 if weights else 1e-6)


class BreaksBefore(Mlp):
    def forward(self, x):
        x = self.down(self.up(x).relu())
        hidden = self.up(x).relu()
        torch._dynamo.graph_break()
        return self.down(self.up(self.down(hidden)).relu())


class Checkpointed(Mlp):
    def forward(self, x):
        inner = super().forward
        return checkpoint(inner, inner(x), use_reentrant=False)


@pytest.mark.parametrize("by_torch", [False, True])
@pytest.mark.parametrize(
    "make", [Broken, BreaksBefore, lambda: Stack([Mlp(), Broken()]), Checkpointed]
)
def test_prerotated_refuses_an_ffn_that_it_could_miss(spy, make, by_torch):
    model, options = make(), {"hadamard": "prerotated"}
    if by_torch:
        model.compile(backend="fxlathe", options=options)
    else:
        fxlathe.compile(model, **options)
    with pytest.raises(RuntimeError, match=r"gives a wrong result|in one graph|graph_break"):
        model(torch.randn(3, 32))


def test_prerotated_says_what_it_cannot_do(spy):
    x = torch.randn(3, 32)
    with pytest.raises(RuntimeError, match="found no FFN"):
        fxlathe.compile(nn.Linear(32, 32), hadamard="prerotated")(x)
    with pytest.raises(RuntimeError, match=r"48 input features.*insert_hadamard.*group_size"):
        fxlathe.compile(Mlp(32, 48), hadamard="prerotated")(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_split_pieces_are_packed(spy, dtype):
    model, x = Mlp(64, 128).to(dtype), torch.randn(3, 64, dtype=dtype)
    y = spy.call(fxlathe.compile(model, weights="int8", split=SPLIT), x, linears=8)
    assert y.dtype == dtype
    assert error(y, model.forward(x)) < 0.02


def test_a_compressed_model_is_cut_once(spy):
    model, x = compressed(Mlp()), torch.randn(3, 32)
    fxlathe.compile(model, split={"out_max_splits": 2})
    assert torch.equal(spy.call(model, x, linears=4), model.forward(x))
    assert "cut_packed" not in spy.graphs[0].code
    model.load_state_dict(compressed(Mlp()).state_dict())
    assert torch.equal(spy.call(model, x, linears=4), model.forward(x))


def test_a_weight_computed_by_a_linear_layer(spy):
    x, seed, basis = torch.randn(3, 48), *map(nn.Parameter, torch.randn(2, 48, 48))

    def function(x):
        return F.linear(x, F.linear(seed, basis))

    compiled = torch.compile(function, backend="fxlathe", options={"weights": "int8"})
    assert error(spy.call(compiled, x, linears=1), function(x)) < 0.03


@pytest.fixture
def inductor(monkeypatch):
    """Forces the route of other devices, and gives the module whose `compile_fx` it ends in."""
    from torch._inductor import compile_fx, config

    monkeypatch.setattr(devices, "NATIVE_DEVICES", frozenset())
    # Probing for vector instructions and precompiling headers would take most of a minute.
    with config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        yield compile_fx


def graphs_given_to(inductor, monkeypatch, *, build):
    codes, compile_fx = [], inductor.compile_fx

    def spied(gm, *args, **kwargs):
        codes.append(gm.code)
        return compile_fx(gm, *args, **kwargs) if build else gm.forward

    monkeypatch.setattr(inductor, "compile_fx", spied)
    return codes


def test_other_devices_go_to_inductor(spy, inductor, monkeypatch):
    model, x = nn.Linear(32, 16), torch.randn(3, 32)
    expected, codes = compressed(model)(x), graphs_given_to(inductor, monkeypatch, build=True)
    y = spy.call(fxlathe.compile(model, weights="int8"), x, linears=1)
    assert len(codes) == 1 and "fxlathe" not in codes[0]
    assert_close(y, expected, atol=1e-4, rtol=0)


def test_a_whole_model_in_every_format_reaches_inductor_as_one_aten_graph(
    spy, inductor, monkeypatch
):
    """Inductor takes minutes to build it, and does so only with FXLATHE_EXHAUSTIVE=1."""
    formats = {"q": "int5", "k": "bf16", "v": "int6", "o": "int4", "up": "sfp", "down": "nuq"}
    overrides = {f"*.{name}_proj.weight": format for name, format in formats.items()}
    eager, ids = (
        compressed(tiny_llama(use_cache=False), overrides=overrides),
        torch.randint(96, (2, 5)),
    )
    codes = graphs_given_to(inductor, monkeypatch, build=bool(os.environ.get("FXLATHE_EXHAUSTIVE")))
    kernels = spy.kernels.copy()
    y = spy.call(fxlathe.compile(copy.deepcopy(eager)), ids, linears=8).logits
    assert len(codes) == 1 and "fxlathe" not in codes[0] and spy.kernels == kernels
    assert error(y, eager(ids).logits) < 1 / 127  # A tie in a rounding to int8 may fall either way.
