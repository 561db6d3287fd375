"""The `weights` and `overrides` options, on the backend and on `fxlathe.compile`."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxlathe
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_linear
from fxlathe.formats.table import FORMATS
from support.backend import Broken, Mlp, Stack, TinyLm, compressed, error, stored

pytestmark = [
    pytest.mark.filterwarnings("error:fxlathe"),
    pytest.mark.filterwarnings("ignore:.*calibration"),
]

# About 1.5 times the relative error of two layers, each rounded to that many bits.
ERRORS = {"bf16": 0.006, "sfp": 0.05, "int8": 0.015, "int6": 0.04, "int5": 0.08, "int4": 0.17}
ERRORS |= {"int5t": 0.08, "int3": 0.32, "int2": 0.6}


def layouts(spy):
    nodes = (node for gm in spy.graphs for node in gm.graph.nodes)
    return [Layout.parse(node.args[3]) for node in nodes if node.target is packed_linear]


def formats(spy):
    return [layout.format for layout in layouts(spy)]


@pytest.mark.parametrize("weights", FORMATS)
def test_each_format_is_close_to_dense_and_equals_compress(spy, weights):
    model, x = Mlp(171, 33), torch.randn(2, 9, 171)
    dense, state = model(x), {key: value.clone() for key, value in model.state_dict().items()}
    model.compile(backend="fxlathe", options={"weights": weights})
    y = spy.call(model, x, linears=2)
    assert 0 < error(y, dense) < ERRORS.get(weights, ERRORS["int4"])
    assert torch.equal(y, compressed(model, weights=weights)(x))
    assert_close(model.state_dict(), state, atol=0, rtol=0)


SPELLINGS = {
    "functional": lambda x, w, b: F.linear(x, w),
    "matmul": lambda x, w, b: x @ w.T + b,
    "conv1d": lambda x, w, b: torch.addmm(b, x.view(-1, 24), w.view(24, 40)).view(2, 3, 40),
    "einsum": lambda x, w, b: torch.einsum("btk,nk->btn", x, w),
    "broadcast_bias": lambda x, w, b: F.linear(x, w, b[:1]),
    "computed_weight": lambda x, w, b: F.linear(x, w * b[:, None]),
    "rows": lambda x, w, b: F.linear(x, w.chunk(2)[1]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_is_packed(spy, spelling):
    inputs = torch.randn(2, 3, 24), nn.Parameter(torch.randn(40, 24)), nn.Parameter(torch.randn(40))
    function = torch.compile(SPELLINGS[spelling], backend="fxlathe", options={"weights": "int8"})
    for _ in range(2):
        y = spy.call(function, *inputs, linears=1)
        assert error(y, SPELLINGS[spelling](*inputs)) < ERRORS["int8"]
        inputs[2].neg_()


def test_a_weight_that_is_an_activation_stays_dense(spy):
    x, w = torch.randn(3, 8), torch.randn(4, 8)
    function = torch.compile(
        SPELLINGS["functional"], backend="fxlathe", options={"weights": "int8"}
    )
    assert torch.equal(spy.call(function, x, w, None), F.linear(x, w))


def test_a_tied_embedding_reads_the_heads_copy(spy):
    model, ids = fxlathe.compile(TinyLm(), weights="int4"), torch.randint(50, (2, 5))
    y = spy.call(model, ids, linears=3)
    assert (formats(spy), len(stored(model))) == (["int4", "int4", "int8"], 3)
    assert torch.equal(y, compressed(model, weights="int4")(ids))


def test_an_untied_head_stays_wider_too(spy):
    model = fxlathe.compile(TinyLm(tied=False), weights="int4")
    spy.call(model, torch.randint(50, (2, 5)), linears=3)
    assert formats(spy) == ["int4", "int4", "int8"]


@pytest.mark.parametrize("name", ["embed.weight", "head.weight"])
def test_a_tied_weight_answers_to_each_name(spy, name):
    model = TinyLm()
    options = {"weights": "int4", "overrides": {name: "bf16", "*.down.*": None}}
    model.compile(backend="fxlathe", options=options)
    spy.call(model, torch.randint(50, (2, 5)), linears=2)
    assert formats(spy) == ["int4", "bf16"]


def in_a_function(model, **settings):
    return torch.compile(lambda x: model(x), **settings)


def in_place(model, **settings):
    model.compile(**settings)
    return model


ENTRIES = {
    "in_place": in_place,
    "wrapper": torch.compile,
    "forward": lambda model, **settings: torch.compile(model.forward, **settings),
    "function": in_a_function,
    "fxlathe": lambda model, backend, options: fxlathe.compile(model, **options),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_overrides_start_at_the_root_although_layers_share_graphs(spy, entry):
    model, x = Stack([Broken() for _ in range(3)]), torch.randn(3, 32)
    options = {"weights": "int8", "overrides": {"layers.1.*": "bf16", "layers.2.up.weight": None}}
    expected = compressed(model, **options)(x)
    compiled = ENTRIES[entry](model, backend="fxlathe", options=options)
    for _ in range(2):
        assert torch.equal(spy.call(compiled, x, linears=5), expected)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"up": "int8"}}, "'up' matches no parameter.*'up.weight'"),
        ({"weight": "int8"}, "'weight' is not a valid option.*'weights', 'bits', 'overrides'"),
        ({"weights": "int7"}, "'int7' is not a valid format.*'int8'.*'int4'"),
        ({"bits": 4.5}, "bits needs calibration.*fxlathe.compress"),
    ],
)
def test_bad_options_name_the_valid_ones(spy, entry, options, message):
    with pytest.raises((ValueError, torch._dynamo.exc.BackendCompilerFailed), match=message):
        ENTRIES[entry](Mlp(), backend="fxlathe", options=options)(torch.randn(3, 32))


@pytest.mark.parametrize(("hadamard", "rotated"), [("auto", True), ("all", True), (None, False)])
def test_integer_formats_rotate_unless_told_not_to(spy, hadamard, rotated):
    model, x = fxlathe.compile(Mlp(), weights="int8", hadamard=hadamard), torch.randn(3, 32)
    y = spy.call(model, x, linears=2)
    assert [layout.block > 1 for layout in layouts(spy)] == [rotated] * 2
    assert torch.equal(y, compressed(model, hadamard=hadamard)(x))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_weight_that_is_not_finite_is_refused_by_name(spy, value):
    model, x = Stack([Broken(), Broken()]), torch.randn(3, 32)
    model.layers[1].down.weight[2, 3] = value
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    model.compile(backend="fxlathe", options={"weights": "int8"})
    with pytest.raises(ValueError, match=r"^layers\.1\.down\.weight holds NaN or infinite"):
        model(x)
    assert_close(model.state_dict(), state, atol=0, rtol=0, equal_nan=True)
    model.layers[1].down.weight[2, 3] = 0
    assert torch.equal(spy.call(model, x, linears=4), compressed(model)(x))


@pytest.mark.parametrize("weights", ["bf16", "sfp", "int8", "int4"])
def test_nan_stays_in_its_row_and_empty_batches_work(spy, weights):
    model, x = fxlathe.compile(nn.Linear(40, 24), weights=weights), torch.randn(7, 40)
    clean = spy.call(model, x, linears=1)
    x[2, 5] = float("nan")
    y = spy.call(model, x, linears=1)
    assert y[2].isnan().all()
    assert torch.equal(y[torch.arange(7) != 2], clean[torch.arange(7) != 2])
    assert spy.call(model, x[:0], linears=1).shape == (0, 24)


@torch.enable_grad()
def test_trainable_weights_warn_once_and_run_dense(spy):
    model, x = Broken(), torch.randn(3, 32)
    expected = model(x)
    gradients = torch.autograd.grad(expected.sum(), list(model.parameters()))
    fxlathe.compile(model, weights="int8")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y = spy.call(model, x)
        model.up.weight.detach().mul_(1)
        spy.call(model, x[:2])
    assert sum("torch.no_grad()" in str(warning.message) for warning in caught) == 1
    assert torch.equal(y, expected)
    assert_close(torch.autograd.grad(y.sum(), list(model.parameters())), gradients)
    with torch.no_grad():
        spy.call(model, x, linears=2)


@torch.enable_grad()
def test_no_grad_inside_the_model_counts(spy):
    class Frozen(Mlp):
        def forward(self, x):
            with torch.no_grad():
                return super().forward(x)

    spy.call(fxlathe.compile(Frozen(), weights="int8"), torch.randn(3, 32), linears=2)


@pytest.mark.parametrize("how", ["option", "compress"])
def test_frozen_weights_pass_gradients_to_inputs(spy, how):
    model, x = Mlp().requires_grad_(False), torch.randn(3, 32, requires_grad=True)
    with torch.enable_grad():
        (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    if how == "option":
        fxlathe.compile(model, weights="bf16")
    else:
        fxlathe.compile(fxlathe.compress(model, weights="bf16"))
    with torch.inference_mode():
        spy.call(model, x.detach(), linears=2)
    with torch.enable_grad():
        (actual,) = torch.autograd.grad(spy.call(model, x, linears=2).square().sum(), x)
    assert error(actual, expected) < 2 * ERRORS["bf16"]


def test_autocast_shares_the_copy_and_keeps_its_type(spy):
    model, x = fxlathe.compile(Mlp(), weights="int8"), torch.randn(3, 32)
    plain = spy.call(model, x, linears=2)
    with torch.autocast("cpu", torch.bfloat16):
        y = spy.call(model, x, linears=2)
    assert (y.dtype, len(stored(model))) == (torch.bfloat16, 2)
    assert error(y, plain) < ERRORS["int8"]


class Spelt(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product, self.weight = product, nn.Parameter(torch.randn(32, 48))

    def forward(self, x):
        return self.product(x, self.weight)


@pytest.mark.parametrize(
    "product",
    [lambda x, w: torch.einsum("ti,io->to", x, w), lambda x, w: torch.tensordot(x, w, 1)],
    ids=["einsum", "tensordot"],
)
def test_a_product_that_autocast_narrows_from_within(spy, product):
    model, x = Spelt(product), torch.randn(3, 32)
    packed = torch.compile(model, backend="fxlathe", options={"weights": "bf16"})
    plain = spy.call(packed, x, linears=1)
    with torch.autocast("cpu"):
        assert_close(spy.call(torch.compile(model, backend="fxlathe"), x), model(x))
        y = spy.call(packed, x, linears=1)
    assert (y.dtype, len(stored(model))) == (torch.bfloat16, 1)
    assert error(y, plain) < ERRORS["bf16"]


def test_dynamic_fullgraph_and_strided_inputs(spy):
    model = fxlathe.compile(Mlp(), weights="int8", dynamic=True, fullgraph=True)
    twin = compressed(model)
    for rows in (3, 7, 20):
        x = torch.randn(64, rows).t()[:, ::2]
        assert torch.equal(spy.call(model, x, linears=2), twin(x.contiguous()))
    assert len(spy.graphs) == 1


def test_forward_hooks_run(spy):
    model, x, seen = Mlp(), torch.randn(3, 32), []
    model.up.register_forward_hook(lambda module, inputs, output: -output)
    model.register_forward_hook(lambda module, inputs, output: seen.append(output))
    expected = compressed(model)(x)
    y = spy.call(fxlathe.compile(model, weights="int8"), x, linears=2)
    assert torch.equal(y, expected)
    assert len(seen) == 2
    assert torch.equal(seen[1], y)


def test_code_that_reads_a_compressed_weight_gets_the_kernel(spy):
    class Raw(TinyLm):
        def forward(self, ids):
            x = F.embedding(ids, self.embed.weight)
            first, second = self.mlp.up.weight.chunk(2)
            return (F.linear(x, first) * F.linear(x, second)) @ self.head.weight.T

    model, ids = compressed(Raw()), torch.randint(50, (2, 5))
    expected = model(ids)
    assert torch.equal(spy.call(fxlathe.compile(model), ids, linears=3), expected)
    assert "fxlathe.unpack" not in spy.graphs[0].code


def test_a_model_that_stays_mostly_dense_gets_a_warning(spy):
    model = nn.Sequential(nn.Conv1d(16, 32, 3), nn.Linear(4, 4))
    compiled = torch.compile(model, backend="fxlathe", options={"weights": "int8"})
    with pytest.warns(UserWarning, match="most of this model's weights uncompressed.*explain"):
        spy.call(compiled, torch.randn(1, 16, 6), linears=1)
