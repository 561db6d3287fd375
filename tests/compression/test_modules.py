import copy
import io
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlathe
from fxlathe.compression import compress, modules
from fxlathe.compression.packed import unpacked

pytestmark = pytest.mark.filterwarnings("ignore:int4 without calibration")


def error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


@pytest.fixture
def unpacks(monkeypatch):
    """The dense copies that eager code asked for."""
    calls = []
    monkeypatch.setattr(
        "fxlathe.compression.packed.unpacked", lambda *a: calls.append(a[1]) or unpacked(*a)
    )
    return calls


class Conv1DLike(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.w = nn.Parameter(torch.randn(inputs, outputs) / 8)
        self.b = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        y = torch.addmm(self.b, x.view(-1, x.size(-1)), self.w)
        return y.view(*x.shape[:-1], -1)


class Clamped(Conv1DLike):
    def forward(self, x):
        return super().forward(x.clamp(-0.5, 0.5))


class ScaledEmbedding(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids + 1) * 3


class Positions(nn.Embedding):
    def forward(self, ids):
        return self.weight[2 : 2 + ids.shape[-1]]


class RawLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias).relu()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = ScaledEmbedding(100, 64)
        self.positions = Positions(20, 64)
        self.square = Conv1DLike(64, 64)
        self.fc = nn.Linear(64, 64)
        self.head = nn.Linear(64, 100, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.fc(self.square(self.embed(ids) + self.positions(ids)).tanh()))


IDS = torch.arange(14).view(2, 7)


@pytest.mark.parametrize(
    ("format", "limit"),
    [
        ("bf16", 0.004),
        ("sfp", 0.04),
        ("int8", 0.015),
        ("int6", 0.03),
        ("int5", 0.06),
        ("int4", 0.11),
    ],
)
@pytest.mark.parametrize(("inputs", "outputs"), [(171, 33), (576, 1), (5, 70)])
def test_any_width_compresses(format, limit, inputs, outputs):
    dense = nn.Linear(inputs, outputs)
    model = fxlathe.compress(copy.deepcopy(dense), weights=format)
    x = torch.randn(200, inputs)
    assert isinstance(model, nn.Linear) and model.weight.shape == dense.weight.shape
    assert modules.packed_weights(model)["weight"].layout.format == format
    assert 0 < error(model(x), dense(x)) < limit


def test_ties_stay_the_vocabulary_stays_wide_and_the_dense_copy_is_freed(unpacks):
    model = Tied()
    expected = model(IDS).detach()
    dense = [weakref.ref(p) for p in model.parameters() if p.dim() == 2]
    assert fxlathe.compress(model, weights="int4") is model
    assert [ref() for ref in dense] == [None] * 4
    assert model.head.weight_packed is model.embed.weight_packed
    formats = {name: w.layout.format for name, w in modules.packed_weights(model).items()}
    assert formats == {
        **dict.fromkeys(["embed.weight", "positions.weight", "head.weight"], "int8"),
        **dict.fromkeys(["square.w", "fc.weight"], "int4"),
    }
    assert error(model(IDS), expected) < 0.3 and not unpacks


def test_an_untied_head_stays_wide():
    model = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64), nn.Linear(64, 64))
    packed = modules.packed_weights(fxlathe.compress(model, weights="int4"))
    assert [w.layout.format for w in packed.values()] == ["int8", "int4", "int8"]


@pytest.mark.parametrize(
    ("positions", "options", "expected"),
    [
        (16, {}, "bf16"),
        (16, {"weights": "int4"}, "bf16"),
        (16, {"weights": "sfp"}, "bf16"),
        (16, {"overrides": {"1.*": "int8"}}, "int8"),
        (16, {"weights": None, "overrides": {"0.*": "int8"}}, None),
        (64, {}, "int8"),
    ],
)
def test_small_tables_beside_the_largest_stay_wide(positions, options, expected):
    model = nn.ModuleList([nn.Embedding(100, 64), nn.Embedding(positions, 64), nn.Linear(256, 256)])
    packed = modules.packed_weights(fxlathe.compress(model, **options))
    formats = {name: weight.layout.format for name, weight in packed.items()}
    assert formats.get("1.weight") == expected and formats["0.weight"] != "bf16"


def test_overrides_answer_to_each_name_of_a_tie():
    model = fxlathe.compress(Tied(), overrides={"head.*": "int6", "fc.weight": None})
    packed = modules.packed_weights(model)
    assert packed["embed.weight"].layout.format == "int6" and "fc.weight" not in packed
    with pytest.raises(ValueError, match="matches no parameter"):
        fxlathe.compress(Tied(), overrides={"nothing.*": "int6"})


SPELLINGS = {
    "linear": lambda x, w: F.linear(x, w),
    "keywords": lambda x, w: F.linear(input=x, weight=w),
    "matmul": lambda x, w: x @ w.T,
    "einsum": lambda x, w: torch.einsum("btk,nk->btn", x, w),
    "einsum stack": lambda x, w: torch.einsum("enk,etk->ten", w, x),
    "pooled": lambda x, w: torch.einsum("btk,nk->bn", x, w),
    "pooled stack": lambda x, w: torch.einsum("etk,enk->en", x, w),
    "strided": lambda x, w: x.expand(2, -1, -1, -1).transpose(0, 2) @ w.T,
    "left": lambda x, w: w @ x[0].T,
    "cast": lambda x, w: F.linear(x.double(), w.double()).float(),
    "rows": lambda x, w: F.linear(x, w.chunk(3)[1]),
    "transposed": lambda x, w: x[..., :48] @ w,
    "tensordot": lambda x, w: torch.tensordot(x, w, ([2], [1])),
    "scaled": lambda x, w: torch.addmm(x[0, 0, :1], x[0], w.T, beta=2, alpha=3),
    "repeated": lambda x, w: torch.bmm(x, w.T[None].expand(3, -1, -1)),
    "stack as heads": lambda x, w: torch.einsum("kbt,knd->btnd", x, w),
    "stack of summed heads": lambda x, w: torch.einsum("btn,bnd->td", x[..., :48], w),
    "stack": lambda x, w: F.linear(x, w[1]) + x @ w[torch.tensor(2)].T,
    "transposed stack": lambda x, w: torch.bmm(x[..., :48], w),
}


class Raw(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.use = SPELLINGS[spelling]
        self.w = nn.Parameter(torch.randn((3, 48, 64) if "stack" in spelling else (48, 64)))
        self.unrelated = nn.Parameter(torch.randn(1, 1))

    def forward(self, x):
        return self.use(x, self.w) * self.unrelated


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_example_inputs_find_a_weight_in_any_spelling(spelling, mode, unpacks):
    model, x = Raw(spelling), torch.randn(3, 5, 64)
    with mode():
        expected = model(x)
        fxlathe.compress(model, example_inputs=(x,))
        assert list(modules.packed_weights(model)) == ["w"]
        assert 0 < error(model(x), expected) < 0.015 and not unpacks


@pytest.mark.parametrize("shape", [(5, 64), (1, 5, 64)])
def test_a_parameter_that_is_a_layers_input_stays_dense(shape):
    class Queries(nn.Module):
        def __init__(self):
            super().__init__()
            self.queries, self.fc = nn.Parameter(torch.randn(shape)), nn.Linear(64, 64)

        def forward(self, x):
            return self.fc(self.queries) @ x.mT

    model = fxlathe.compress(Queries(), example_inputs=torch.randn(3, 7, 64))
    assert list(modules.packed_weights(model)) == ["fc.weight"]


def test_a_matrix_with_three_axes_keeps_its_shape(tmp_path):
    dense, x = Raw("stack as heads").bfloat16().float(), torch.randn(3, 5, 64)
    fxlathe.save(fxlathe.compress(copy.deepcopy(dense), example_inputs=x, weights="bf16"), tmp_path)
    model = fxlathe.load(tmp_path, copy.deepcopy(dense).to("meta"))
    assert modules.packed_weights(model)["w"].shape == (3, 48 * 64)
    torch.testing.assert_close(model(x), dense(x))
    for read in (torch.clone, lambda w: w[1, 2:9] * 1, lambda w: x @ w[2].T, lambda w: x @ w.mT):
        torch.testing.assert_close(read(model.w), read(dense.w))


def test_a_mostly_missed_model_is_reported():
    with pytest.warns(UserWarning, match="such as w.*example_inputs"):
        fxlathe.compress(Raw("linear"))


@pytest.mark.filterwarnings("error:compress also")
@pytest.mark.parametrize("freeze", [fxlathe.compress, lambda base: base.requires_grad_(False)])
def test_packing_an_adapter_is_reported(freeze):
    def adapted():
        return nn.Sequential(freeze(nn.Linear(64, 64)), nn.Linear(64, 4))

    with pytest.warns(UserWarning, match=r"trainable weights, such as 1\.weight"):
        fxlathe.compress(adapted())
    assert fxlathe.compress(adapted(), overrides={"1.weight": None})[1].weight.requires_grad
    fxlathe.compress(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 4)))


@pytest.mark.parametrize("build", [Clamped, RawLinear])
def test_a_forward_that_does_more_than_a_linear_is_kept(build):
    model, x = build(64, 32), torch.randn(3, 5, 64)
    expected = model(x)
    assert 0 < error(fxlathe.compress(model, example_inputs=x)(x), expected) < 0.015


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_torch_transformers_run_on_the_kernels(mode, unpacks):
    model = nn.Transformer(64, 4, 1, 1, 96, batch_first=True).eval()
    source, target = torch.randn(2, 6, 64), torch.randn(2, 4, 64)
    expected = model(source, target)
    fxlathe.compress(model)
    assert not [name for name, p in model.named_parameters() if p.dim() > 1]
    with mode():
        assert 0 < error(model(source, target), expected) < 0.02 and not unpacks


@pytest.mark.parametrize(
    "build", [lambda: nn.Linear(64, 8), lambda: Conv1DLike(64, 8), lambda: Raw("matmul")]
)
def test_gradients_reach_the_inputs(build):
    dense, x = build(), torch.randn(3, 5, 64, requires_grad=True)
    model = fxlathe.compress(copy.deepcopy(dense), example_inputs=x)
    actual, expected = (torch.autograd.grad(m(x).square().sum(), x)[0] for m in (model, dense))
    assert error(actual, expected) < 0.03


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_weight_that_is_not_finite_is_refused_by_name(value):
    model = Tied()
    model.fc.weight.data[3, 4] = value
    before = dict(model.named_parameters())
    with pytest.raises(ValueError, match=r"fc\.weight holds NaN or infinite"):
        fxlathe.compress(model)
    assert all(before[name] is p for name, p in model.named_parameters())
    assert not modules.packed_weights(model)


def test_coarse_int4_is_noted_once():
    compress._note_coarse.cache_clear()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for format in ("int8", "int4", "int4"):
            fxlathe.compress(nn.Linear(32, 8), weights=format)
    assert [str(w.message)[:34] for w in seen] == ["int4 without calibration is coarse"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int7"}, "int8"),
        ({"weight": "int4"}, "weights"),
        ({"bits": 4.5}, "calibration"),
        ({"split": {"out_max_splits": 2}}, "fxlathe.compile"),
    ],
)
def test_bad_options_name_the_fix(options, message):
    with pytest.raises(ValueError, match=message):
        fxlathe.compress(nn.Linear(32, 8), **options)


def test_compressing_twice_is_refused():
    with pytest.raises(ValueError, match="compressed already"):
        fxlathe.compress(fxlathe.compress(Tied()), weights="int4")


def dynamo_graph(model, *args):
    graphs = []
    compiled = torch.compile(model, backend=lambda gm, _: graphs.append(gm) or gm, fullgraph=True)
    return compiled(*args), graphs[0]


def export_graph(model, *args):
    gm = torch.export.export(model, args).module()
    return gm(*args), gm


@pytest.mark.parametrize("trace", [dynamo_graph, export_graph])
def test_it_traces_to_plain_packed_nodes(trace):
    model = fxlathe.compress(Tied(), weights="int4")
    actual, gm = trace(model, IDS)
    ours = [n for n in gm.graph.nodes if "fxlathe" in str(n.target)]
    assert [str(n.target).split(".")[1] for n in ours] == [
        *("packed_embedding", "unpack"),
        *["packed_linear"] * 3,
    ]
    assert all(n.args[1].op in ("placeholder", "get_attr") for n in ours[2:])
    torch.testing.assert_close(actual, model(IDS))


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
def test_a_copy_is_equal_separate_and_tied(clone):
    model = fxlathe.compress(Tied())
    twin = clone(model)
    assert twin.head.weight_packed is twin.embed.weight_packed is not model.embed.weight_packed
    assert torch.equal(twin(IDS), model(IDS))


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_moves_between_models_compressed_alike(assign):
    source, target = fxlathe.compress(Tied()), Tied()
    with torch.inference_mode():
        fxlathe.compress(target)
    target.load_state_dict(source.state_dict(), assign=assign)
    with torch.no_grad():
        assert torch.equal(target(IDS), source(IDS))


def test_another_kind_of_state_dict_says_what_to_use():
    model = fxlathe.compress(Tied())
    with pytest.raises(RuntimeError, match=r"before calling fxlathe\.compress"):
        model.load_state_dict(Tied().state_dict(), strict=False)
    with pytest.raises(RuntimeError, match=r"fxlathe\.load"):
        model.load_state_dict(fxlathe.compress(Tied(), hadamard=None).state_dict())


def test_to_changes_the_float_type():
    model = fxlathe.compress(Tied())
    expected = model(IDS)
    y = model.to(torch.bfloat16)(IDS)
    assert y.dtype == model.fc.weight.dtype == torch.bfloat16
    assert error(y.float(), expected) < 0.05
    with pytest.raises(TypeError, match=r"\.to\(dtype\)"):
        model.type(torch.float32)


def test_a_weight_can_be_read_but_not_replaced():
    dense = Tied()
    model = fxlathe.compress(copy.deepcopy(dense))
    assert error(torch.tensor(model.square.w.numpy()), dense.square.w) < 0.01
    assert error(model.fc.weight.flatten() * 2, dense.fc.weight.flatten() * 2) < 0.01
    model.head.weight = model.embed.weight
    with pytest.raises(AttributeError, match="compressed"):
        model.fc.weight = dense.fc.weight


def test_packed_weights_install_on_a_skeleton():
    model = fxlathe.compress(Tied(), weights="int5")
    with torch.device("meta"):
        skeleton = Tied()
    packed = modules.packed_weights(model)
    modules.install_all(skeleton, packed)
    skeleton.load_state_dict(dict(model.named_parameters()), strict=False, assign=True)
    assert torch.equal(skeleton(IDS), model(IDS))
    with pytest.raises(ValueError, match="same architecture"):
        modules.install_all(skeleton, {"fc.weight": packed["head.weight"]})


def test_bits_per_weight_counts_a_tie_once():
    model = Tied()
    count = sum(p.numel() for p in model.parameters())
    assert modules.bits_per_weight(model) == 32
    fxlathe.compress(model)
    stored = sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    assert modules.bits_per_weight(model) == 8 * stored / count


@pytest.mark.parametrize("shape", [(1,), (), (1, 8), (3, 8)])
def test_a_bias_may_broadcast(shape):
    dense, x = nn.Linear(8, 8).bfloat16().float(), torch.randn(3, 8)
    dense.bias = nn.Parameter(torch.randn(shape))
    model = fxlathe.compress(copy.deepcopy(dense), weights="bf16")
    torch.testing.assert_close(model(x), dense(x))
    torch.testing.assert_close(F.linear(x, model.weight, model.bias), dense(x))


def test_a_weight_in_a_product_follows_autocast_and_an_empty_batch():
    dense = nn.Linear(8, 8)
    model = fxlathe.compress(copy.deepcopy(dense))

    def products(layer, x):
        repeated = layer.weight.expand(len(x), 8, 8)
        return layer(x), x @ layer.weight.T, torch.baddbmm(layer.bias, x, repeated.mT)

    for batch, narrow in ((0, False), (2, True)):
        x = torch.randn(batch, 3, 8)
        with torch.autocast("cpu", enabled=narrow):
            torch.testing.assert_close(products(model, x), products(dense, x), atol=0.05, rtol=0)


def test_an_element_of_a_packed_weight_formats_as_a_number():
    layer = torch.nn.Linear(32, 32)
    torch.nn.init.constant_(layer.weight, 0.25)
    assert f"{fxlathe.compress(layer, weights='bf16').weight[0, 0]:.3f}" == "0.250"
