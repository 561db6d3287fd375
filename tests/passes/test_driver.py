import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import fxlathe
from fxlathe.passes import Declined, apply_rules, find_linears, rule
from fxlathe.passes.driver import RewriteError
from fxlathe.passes.graphs import history, module_of
from fxlathe.passes.render import render
from support.rewriting import SwiGlu, assert_equals_eager, assert_values_are_right, calls

aten = torch.ops.aten


@rule(aten.silu)
def open_silu(node):
    (x,) = node.args
    gate = node.graph.call_function(aten.sigmoid.default, (x,))
    return node.graph.call_function(aten.mul.Tensor, (x, gate))


@rule(aten.neg.default)
def cancel_negations(node):
    inner = node.args[0]
    if inner.target is not aten.neg.default:
        return None
    return node.graph.call_function(aten.clone.default, inner.args)


@rule(aten.sin.default)
def merge_sines(node):
    return next((n for n in node.graph.nodes if n.target is node.target and n < node), None)


def test_new_nodes_get_values_and_module_names():
    model, x = nn.Sequential(SwiGlu()), torch.randn(3, 8)
    before = fxlathe.trace(model, x)
    text = render(before)
    gm = apply_rules(before, [open_silu])
    assert_equals_eager(gm, model, x)
    assert_values_are_right(gm, x)
    assert [module_of(node) for node in calls(gm, aten.sigmoid.default)] == ["0"]
    assert history(gm).hits == {"open_silu": 1}
    assert render(before) == text and not history(before).hits


def test_a_decline_is_recorded_once_and_leaves_nothing_behind():
    @rule(aten.linear.default)
    def fussy(node):
        node.graph.call_function(aten.relu_.default, node.args[:1])
        return Declined("too small")

    gm = apply_rules(fxlathe.trace(SwiGlu(), torch.randn(3, 8)), [fussy, open_silu])
    assert history(gm).declines[0].weights == ("a.weight",)
    assert_expected_inline(
        render(gm),
        """\
linear: f32[3, 16] = aten.linear(x, a.weight, None)
sigmoid: f32[3, 16] = aten.sigmoid(linear)
mul: f32[3, 16] = aten.mul(linear, sigmoid)
linear_1: f32[3, 16] = aten.linear(x, b.weight, None)
mul_1: f32[3, 16] = aten.mul(mul, linear_1)
linear_2: f32[3, 8] = aten.linear(mul_1, c.weight, None)
# fussy declined a: too small
# fussy declined b: too small
# fussy declined c: too small
""",
    )


def test_rules_see_the_node_names_that_the_finders_give():
    program = torch.export.export(SwiGlu(bias=True), (torch.randn(3, 8),)).run_decompositions()
    for graph in (program, apply_rules(program, [open_silu])):
        seen = []
        apply_rules(graph, [rule(aten.linear)(lambda node, seen=seen: seen.append(node.name))])
        assert seen == [linear.node.name for linear in find_linears(graph)] and len(seen) == 3


def test_a_rule_may_add_a_tensor():
    @rule(aten.neg.default)
    def scale_instead(node):
        node.graph.owning_module.register_buffer("minus", -torch.ones(4))
        return node.graph.call_function(
            aten.mul.Tensor, (node.args[0], node.graph.get_attr("minus"))
        )

    x = torch.randn(3, 4)
    before = fxlathe.trace(lambda x: -x, x)
    gm = apply_rules(before, [scale_instead])
    assert torch.equal(gm(x), -x) and not hasattr(before, "minus")
    assert_values_are_right(gm, x)


def input_written(x, other):
    y = -x
    x.add_(1)
    return -y


def view_written(x, other):
    fresh = x * 2
    y = -fresh
    fresh.view(-1)[2:].zero_()
    return -y, fresh


def undeclared_view_written(x, other):
    fresh = x * 2
    y = -fresh
    nn.functional.dropout(fresh, training=False).zero_()
    return -y, fresh


def other_input_written(x, other):
    y = -x
    other.add_(1)
    return -y


def intermediate_written(x, other):
    y = -x
    y[0].zero_()
    return -y


def merged_across_write(x, other):
    first = x.sin()
    x[0].add_(1)
    return first + x.sin()


def merged_with_written(x, other):
    first = x.sin()
    first[0].zero_()
    return first + x.sin()


def merged_then_written(x, other):
    first, second = x.sin(), x.sin()
    second[0].zero_()
    return first + second


@pytest.mark.parametrize(
    "function",
    [
        *(input_written, view_written, undeclared_view_written, other_input_written),
        *(intermediate_written, merged_across_write, merged_with_written, merged_then_written),
    ],
)
def test_nothing_moves_or_merges_across_a_write(function):
    x = torch.randn(3, 4)
    gm = apply_rules(fxlathe.trace(function, x, x.clone()), [cancel_negations, merge_sines])
    mine, theirs = x.clone(), x.clone()
    torch.testing.assert_close(gm(mine, mine[:]), function(theirs, theirs[:]))
    torch.testing.assert_close(mine, theirs)
    (decline,) = history(gm).declines
    assert "written" in decline.reason


def test_writes_elsewhere_stop_nothing():
    def function(x, cache):
        cache[0].add_(1)
        fresh = cache * x
        y, first = -fresh, fresh.sin()
        cache[1].add_(1)
        result = -y + first + fresh.sin()
        fresh[0].zero_()
        return result, fresh

    x, cache = torch.randn(3, 4), torch.randn(3, 4)
    gm = apply_rules(fxlathe.trace(function, x, cache), [cancel_negations, merge_sines])
    assert history(gm).hits == {"cancel_negations": 1, "merge_sines": 1}
    mine, theirs = cache.clone(), cache.clone()
    torch.testing.assert_close((gm(x, mine), mine), (function(x, theirs), theirs))


def test_nothing_moves_across_a_change_of_grad_mode():
    def function(x):
        with torch.no_grad():
            y = -x
        return -y

    x = torch.randn(3, requires_grad=True)
    gm = apply_rules(fxlathe.trace(function, x), [cancel_negations])
    assert not gm(x).requires_grad
    assert "gradient mode" in history(gm).declines[0].reason


@pytest.mark.parametrize(
    ("old", "new"),
    [(aten.relu_.default, aten.relu.default), (aten.alias.default, aten.clone.default)],
)
def test_a_rule_cannot_lose_a_write(old, new):
    lossy = rule(old)(lambda node: node.graph.call_function(new, node.args))
    gm = apply_rules(fxlathe.trace(lambda x: aten.alias(x).relu_(), torch.ones(3)), [lossy])
    gm(x := -torch.ones(3))
    assert x.tolist() == [0, 0, 0] and len(history(gm).declines) == 1


@pytest.mark.parametrize(
    ("function", "copies"),
    [
        (lambda x: x.sin().view(-1), 1),
        (lambda x: x.permute(2, 0, 1).sin().permute(1, 2, 0).view(-1), 1),
        (lambda x: x.sin().reshape(-1), 0),
    ],
)
def test_strides_are_restored_only_where_they_matter(function, copies):
    @rule(aten.sin.default)
    def as_swapped_cosine(node):
        call = node.graph.call_function
        swapped = call(aten.transpose.int, (node.args[0], 0, 2))
        shifted = call(aten.sub.Tensor, (call(aten.clone.default, (swapped,), DENSE), torch.pi / 2))
        return call(aten.transpose.int, (call(aten.cos.default, (shifted,)), 0, 2))

    x = torch.randn(2, 3, 4)
    gm = apply_rules(fxlathe.trace(function, x), [as_swapped_cosine])
    torch.testing.assert_close(gm(x), function(x))
    assert len(calls(gm, aten.contiguous.default)) == copies
    assert_values_are_right(gm, x)


DENSE = {"memory_format": torch.contiguous_format}


def call(node, op, *args):
    return node.graph.call_function(op, args)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda n: n.graph.node_copy(n), "do not settle: broken"),
        (lambda n: call(n, aten.add.Tensor, *map(n.graph.node_copy, (n, n))), "do not settle"),
        (lambda n: call(n, aten.sum.default, *n.args), r"shape \(3, 4\), by .* shape \(\)"),
        (lambda n: call(n, aten.to.dtype, *n.args, torch.int8), "by torch.int8"),
        (lambda n: call(n, aten.mm.default, *n.args, *n.args), "cannot run"),
        (lambda n: call(n, aten.abs.default, n), "reads that node itself"),
        (lambda n: False, "returned False"),
    ],
)
def test_a_broken_rule_is_named(function, message):
    gm = fxlathe.trace(lambda x: -x, torch.randn(3, 4))
    with pytest.raises(RewriteError, match=message):
        apply_rules(gm, [rule(aten.neg.default, name="broken")(function)])


def test_rules_must_be_decorated():
    with pytest.raises(TypeError, match="Decorate it"):
        apply_rules(fxlathe.trace(lambda x: -x, torch.randn(3)), [lambda node: None])
    with pytest.raises(TypeError, match="needs the ops"):
        rule()
