import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fxlathe
from fxlathe.kernels.torch_private import dynamo_can_read
from fxlathe.passes import find_linears, insert_hadamard, split_linear
from fxlathe.passes.graphs import dotted, history
from fxlathe.passes.normalise import normalised
from support.rewriting import Holder, SwiGlu, assert_equals_eager, assert_values_are_right


@pytest.fixture
def convert():
    """`convert(model)` is compiled through `normalised`; `convert.graphs` has what that made."""
    torch.compiler.reset()

    def backend(gm, inputs):
        guards = torch._guards.TracingContext.get().fake_mode.shape_env.guards
        before = len(guards)
        compile.graphs.append(normalised(gm, inputs))
        assert len(guards) == before
        return compile.graphs[-1]

    def compile(model, **options):
        return torch.compile(model, backend=backend, fullgraph=True, **options)

    compile.graphs = []
    yield compile
    assert compile.graphs


def python_calls(gm):
    return [
        node.target
        for node in gm.graph.nodes
        if node.op.startswith("call")
        and isinstance(node.meta.get("val"), torch.Tensor)
        and not isinstance(node.target, torch._ops.OpOverload)
        and getattr(node.target, "__name__", None) != "getitem"
    ]


def shapely(m, x):
    batch, length, _ = x.shape
    y = (x @ m.w.T).view(batch * length, -1)[1:, None, ::2].squeeze(1)
    first, second = y.chunk(2, -1)
    ramp = torch.arange(y.size(0), dtype=x.dtype)[:, None] / length
    return torch.cat((first * batch, F.pad(second[: length // 2], (0, 0, 0, 0))[:1], ramp + first))


def test_one_dynamic_graph_serves_all_shapes(convert):
    model = Holder(shapely, w=(8, 4))
    compiled = convert(model, dynamic=True)
    for shape in ((3, 7, 4), (5, 6, 4), (2, 11, 4)):
        assert_equals_eager(compiled, model, torch.randn(shape))
    (gm,) = convert.graphs
    assert python_calls(gm) == []
    assert [linear.name for linear in find_linears(gm)] == ["w"]


def test_sizes_that_python_code_derives_are_rebuilt(convert):
    attention = nn.MultiheadAttention(8, 2)
    model = Holder(lambda m, x: m.attention(x, x, x)[0])
    model.attention = attention
    compiled = convert(model, dynamic=True)
    for shape in ((5, 3, 8), (7, 4, 8)):
        assert_equals_eager(compiled, model, torch.randn(shape))
    (gm,) = convert.graphs
    assert python_calls(gm) == []
    assert len(find_linears(gm)) == 2


def test_a_changed_float_attribute_is_not_baked_in(convert):
    model = Holder(lambda m, x: F.leaky_relu(x @ m.w, m.slope) * m.scale, w=(4, 4))
    compiled, x = convert(model, dynamic=True), torch.randn(3, 4)
    for model.slope, model.scale in ((0.1, 2.0), (0.1, 3.0), (0.7, 3.0)):
        torch.testing.assert_close(compiled(x), model(x))


def test_values_match_what_runs(convert):
    model, x = Holder(shapely, w=(8, 4)), torch.randn(3, 7, 4)
    convert(model)(x)
    (gm,) = convert.graphs
    inputs = [
        model.w if n.meta.get("is_parameter") else x for n in gm.graph.find_nodes(op="placeholder")
    ]
    assert_values_are_right(gm, *inputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, cache: (cache.index_copy_(0, torch.tensor([1]), x[:1]), cache.sum(0) + x),
        lambda x, cache: (cache[1:3].mul_(2), cache.__setitem__(0, x[0]), cache[1:], cache)[2:],
        lambda x, cache: ((y := x + 1).t_(), (x + 1) @ y, y.unsqueeze_(0).shape[0] * y),
        lambda x, cache: (torch.add(x, 1, out=cache), cache * 2),
        lambda x, cache: (x[[0, 2]], x.max(0).values, x.sort().indices, x * 1, x.int() * 1.0),
        lambda x, cache: (F.batch_norm(x, cache[0], cache[1], training=True).sum() * 0, x)[1],
        lambda x, cache: (torch.rand(2), F.dropout(x, 0.5), torch.rand(2))[1:],
        lambda x, cache: torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,)) * 2,
        lambda x, cache: torch.vmap(lambda row: (row * 2).sum().view(1))(x),
    ],
)
def test_effects_and_results_are_those_of_eager(convert, function):
    x, cache = torch.randn(3, 4), torch.rand(3, 4)
    results = []
    for run in (convert(function), function):
        torch.manual_seed(1)
        results.append((run(x, mine := cache.clone()), mine))
    torch.testing.assert_close(*results)


def test_data_dependent_shapes_stay_as_they_are(convert):
    model = Holder(lambda m, x: x[x[:, 0] > 0] @ m.w, w=(4, 4))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = convert(model)
        for _ in range(3):
            assert_equals_eager(compiled, model, torch.randn(9, 4))
    assert len(find_linears(convert.graphs[0])) == 1


def switching(m, x):
    with torch.no_grad():
        frozen = m.w.T
        y = x @ m.w
    with torch.autocast("cpu", torch.bfloat16):
        z = x @ m.w.T
    return y * (x @ frozen) + z.float() + x @ m.w


def test_grad_mode_and_autocast_from_dynamo(convert):
    model = Holder(switching, w=(4, 4))
    assert_equals_eager(convert(model), model, torch.randn(3, 4))
    dtypes = [linear.node.meta["val"].dtype for linear in find_linears(convert.graphs[0])]
    assert dtypes.count(torch.bfloat16) == 1 and len(dtypes) >= 3
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_grad_mode_and_autocast_from_export():
    model, x = Holder(switching, w=(4, 4)), torch.randn(3, 4)
    gm = fxlathe.trace(model, x)
    assert len(find_linears(gm)) >= 3
    assert_values_are_right(gm, x)
    assert_equals_eager(gm, model, x)
    assert_equals_eager(torch.export.export(gm, (x,)).module(), model, x)
    if dynamo_can_read(gm.graph):
        assert_equals_eager(torch.compile(gm, backend="aot_eager"), model, x)
    with torch.no_grad():
        assert not gm(x).requires_grad


def test_autocast_around_the_call(convert):
    model, x = SwiGlu(), torch.randn(3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(convert(model)(x), model(x))
    linears = find_linears(convert.graphs[0])
    assert [linear.node.meta["val"].dtype for linear in linears] == [torch.bfloat16] * 3


def test_layers_inside_a_higher_order_op_are_reported(convert):
    model = Holder(lambda m, x: checkpoint(lambda x: x @ m.w, x, use_reentrant=False), w=(4, 4))
    assert_equals_eager(convert(model), model, torch.randn(3, 4))
    (decline,) = history(convert.graphs[0]).declines
    assert decline.weights == ("w",) and "checkpoint" in decline.reason


def test_a_custom_gradient_is_kept(convert):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: -grad)

    model = Holder(lambda m, x: Reverse.apply(x) @ m.w, w=(4, 4))
    assert_equals_eager(convert(model), model, torch.randn(3, 4))


def test_names_come_from_the_root(convert):
    model = Holder(lambda m, x: m.blocks[1](x))
    model.blocks = nn.ModuleList([SwiGlu(), SwiGlu()])
    convert(model)(torch.randn(3, 8))
    names = [(linear.module, linear.name) for linear in find_linears(convert.graphs[0])]
    assert names == [(f"blocks.1.{name}", f"blocks.1.{name}.weight") for name in "abc"]
    assert dotted("L['args'][0]._modules['h']._modules['0']._parameters['w']") == "h.0.w"


@pytest.mark.parametrize("capture", ["trace", "export", "make_fx"])
def test_passes_keep_shapes_dynamic(capture):
    model, x = SwiGlu(bias=True).double(), torch.randn(2, 5, 8).double()
    shapes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},)
    if capture == "make_fx":
        program = make_fx(model, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x)
    elif capture == "export":
        program = torch.export.export(model, (x,), dynamic_shapes=shapes)
    else:
        program = fxlathe.trace(model, x, dynamic_shapes=shapes)
    gm = split_linear(insert_hadamard(program), out_max_splits=2, in_max_splits=3)
    assert len(find_linears(gm)) == 18
    exported = torch.export.export(gm, (x,), dynamic_shapes=shapes).module()
    for run in (gm, exported, fxlathe.passes.decompose(gm)):
        assert_equals_eager(run, model, torch.randn(3, 9, 8).double())


def test_trace_takes_functions_and_keywords():
    def function(x, *, weight):
        return {"y": x @ weight}

    x, weight = torch.randn(3, 4), nn.Parameter(torch.randn(4, 5))
    gm = fxlathe.trace(function, x, weight=weight)
    torch.testing.assert_close(gm(x, weight=weight), function(x, weight=weight))
    assert [linear.name for linear in find_linears(split_linear(gm))] == ["weight"]


def test_a_graph_of_fixed_shape_refuses_another():
    gm = split_linear(fxlathe.trace(SwiGlu(), torch.randn(3, 8)), out_max_splits=2)
    with pytest.raises(AssertionError, match=r"x.size\(\)\[0\] == 3"):
        gm(torch.randn(5, 8))


def test_a_module_is_not_a_graph():
    with pytest.raises(TypeError, match=r"not SwiGlu.*fxlathe.trace"):
        split_linear(SwiGlu())
