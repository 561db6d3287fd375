"""What fusion makes of small graphs, and why it leaves the rest."""

import functools

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch.testing import assert_close

import fxlathe
from fxlathe.backends.plan.builder import Builder, holders_in
from fxlathe.backends.plan.planner import plan
from fxlathe.backends.plan.steps import trial
from fxlathe.kernels.attention import attention
from fxlathe.kernels.cache import extend_cache
from fxlathe.passes.fusion import fuse
from fxlathe.passes.graphs import history
from fxlathe.passes.render import render
from support.plans import Calls, lowered, rms, rotary


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def linear(weights="bf16", bias=False):
    return fxlathe.compress(nn.Linear(32, 32, bias), weights=weights)


def checked(model, *inputs, dynamic=None):
    """The lowered graph and its plan, whose results and written inputs have to be eager's."""
    gm = lowered(model, *map(torch.clone, inputs), dynamic=dynamic)
    before, planned = render(gm), plan(gm)
    assert render(gm) == before
    ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
    expected = model(*theirs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    assert_close((*planned.forward(*ours), *ours), (*expected, *theirs), rtol=2e-5, atol=2e-5)
    return gm, planned


def snapshot(gm):
    text = render(fuse(gm, functools.partial(trial, Builder(holders_in(gm.graph)))))
    return text.replace(".weight_packed", "").replace("fxlathe_fused.", "").replace(":32x32", "")


def reasons(model, *inputs):
    declines = history(checked(model, *inputs)[1]).declines
    return "".join(f"{each.rule} at {each.node}: {each.reason}\n" for each in declines)


def test_a_gated_ffn():
    def ffn(gate, up, down, x, w):
        h = rms(x) * (1 + w)
        return x + down((g := gate(h)) * g.sigmoid() * up(h))

    model = Calls(ffn, gate=linear(), up=linear(), down=linear(bias=True))
    gm, planned = checked(model, torch.randn(3, 32), torch.randn(32))
    assert_expected_inline(
        snapshot(gm),
        """\
linear: f32[3, 32] = linear(inputs_0, [gate, up], [None, None], ['bf16', 'bf16'], norm='rms_one_plus_weight', weight=inputs_1, bias=None, eps=1e-05, activation='silu', gate=True)
linear_1: f32[3, 32] = linear(linear, [down], [down.bias], ['bf16'], residual=inputs_0)
""",  # noqa: E501
    )
    gated = ("norm", "activation", "gate")
    assert list(planned.meta["fused"].values()) == [gated, gated, ("residual",)]


def test_attention_on_a_cache():
    def attend(q, k, v, x, angles, keys, values):
        # Inputs might be views of the caches.
        h, cos, sin = F.layer_norm(-x, (32,)), angles.cos(), angles.sin()
        keys = extend_cache(keys, None, rotary(k(h), cos, sin), 5, True)
        return attention(
            rotary(q(h), cos, sin), keys, extend_cache(values, None, v(h), 5, False), 0.2
        )

    model = Calls(attend, q=linear(), k=linear(), v=linear())
    inputs = torch.randn(1, 2, 3, 32), torch.randn(3, 32), *torch.randn(2, 1, 2, 7, 32)
    assert_expected_inline(
        snapshot(checked(model, *inputs)[0]),
        """\
neg: f32[1, 2, 3, 32] = aten.neg(inputs_0)
cos: f32[3, 32] = aten.cos(inputs_1)
sin: f32[3, 32] = aten.sin(inputs_1)
siblings = siblings(neg, [k, q, v], [None, None, None], ['bf16', 'bf16', 'bf16'], norm='layer', weight=None, bias=None, eps=1e-05)
getitem: f32[1, 2, 3, 32] = getitem(siblings, 0)
append_to_cache: f32[1, 2, 5, 32] = append_to_cache(inputs_2, None, getitem, 5, True, cos, sin)
getitem_1: f32[1, 2, 3, 32] = getitem(siblings, 1)
rotary: f32[1, 2, 3, 32] = rotary(getitem_1, cos, sin)
getitem_2: f32[1, 2, 3, 32] = getitem(siblings, 2)
append_to_cache_1: f32[1, 2, 5, 32] = append_to_cache(inputs_3, None, getitem_2, 5, False, None, None)
attention: f32[1, 2, 3, 32] = fxlathe.attention(rotary, append_to_cache, append_to_cache_1, 0.2)
""",  # noqa: E501
    )


def test_reshapes_between_the_parts_at_any_size():
    def ffn(up, down, x):
        h = up(F.layer_norm(x, (32,)).flatten(0, 1)).view(x.shape)
        h = 0.5 * h * (1 + torch.tanh(0.7978845608 * (h + 0.044715 * h.pow(3))))
        return down(h.flatten(0, 1)).view(x.shape) + x

    sizes = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},)
    model = Calls(ffn, up=linear(), down=linear())
    gm, _ = checked(model, torch.randn(2, 3, 32), dynamic=sizes)
    assert_expected_inline(
        snapshot(gm),
        """\
linear: f32[s21, s41, 32] = linear(inputs_0, [up], [None], ['bf16'], norm='layer', weight=None, bias=None, eps=1e-05, activation='gelu_tanh')
flatten: f32[s21*s41, 32] = aten.flatten(linear, 0, 1)
linear_1: f32[s21, s41, 32] = linear(flatten, [down], [None], ['bf16'], residual=inputs_0)
""",  # noqa: E501
    )


def test_lookalikes_of_norms_and_rotary_embeddings():
    def lookalikes(x, cos, sin, w):
        return (
            x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-5),
            x * torch.rsqrt(x.pow(2).mean(-1) + 1e-5),
            x * torch.rsqrt(cos.pow(2).mean(-1, keepdim=True) + 1e-5),
            x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + w.square()),
            rms(x) * (2.0 + w),
            rms(x) * w[:, None],
            rms(x.mT),
            F.layer_norm(x, (8, 8)),
            F.layer_norm(x.double(), (8,)),
            x * cos + torch.cat((-x[..., :4], x[..., 4:]), -1) * sin,
            x * cos + torch.cat((-x[..., 2:], x[..., :2]), -1) * sin,
            x * cos + torch.cat((-x[:, 4:], x[:, :4]), 1) * sin,
            x * cos + torch.cat((-x[..., 1::2], x[..., ::2]), -1) * sin,
            rotary(x, cos[..., :1], sin),
        )

    inputs = *torch.randn(3, 8, 8, 8), torch.randn(8)
    assert_expected_inline(
        reasons(Calls(lookalikes), *inputs),
        """\
fuse_norm at mul: it is not over the last dimension alone
fuse_norm at mul_1: it is not over the last dimension alone
fuse_norm at mul_3: its epsilon is not a constant float
fuse_norm at mul_7: its weight is not one value for each feature
fuse_norm at mul_8: the last dimension of an operand is not dense
fuse_norm at layer_norm: it is not over the last dimension alone
fuse_norm at layer_norm_1: the kernel takes no torch.float64
fuse_rotary at add_8: it does not swap the two halves of the last dimension
fuse_rotary at add_9: it does not swap the two halves of the last dimension
fuse_rotary at add_10: it does not swap the two halves of the last dimension
fuse_rotary at add_11: it does not swap the two halves of the last dimension
fuse_rotary at add_12: a table is not as wide as a head
plan at to: the kernel takes no torch.float64
""",
    )


def test_layers_that_stay_apart():
    def apart(a, b, int8, x):
        fresh = iter(x.unbind()).__next__
        shared, normed, h, gate = a(fresh()), rms(fresh()), fresh(), a(y := fresh()).relu()
        return (
            *(shared.relu(), shared + y),
            a(fresh()).half().float().relu(),
            a(fresh()) + y[0],
            torch.add(a(fresh()), y, alpha=2),
            y.mT.contiguous().mT + a(fresh()),
            a(normed) + normed,
            a(rms(fresh().view(6, 16)).view(3, 32)),
            a(fresh()).relu() * b(fresh()),
            a(h).relu() * int8(h),
            *(gate * b(y), gate),
            *(a(z := fresh()), int8(z)),
        )

    model = Calls(apart, a=linear(), b=linear(), int8=linear("int8"))
    assert_expected_inline(
        reasons(model, torch.randn(12, 3, 32)),
        """\
fuse_epilogue at relu_1: the layer's result is also read elsewhere
fuse_residual at add_1: the layer's result is also read elsewhere
fuse_epilogue at relu_2: the layer's result is first rounded to a narrower type
fuse_residual at add_2: an operand is broadcast
fuse_residual at add_4: the last dimension of an operand is not dense
fuse_gate at mul_2: the two layers read different inputs
fuse_gate at mul_3: the two layers have different formats
fuse_gate at mul_4: the activation is also read elsewhere
fuse_siblings at packed_linear_13: no group of up to 3 layers of its format has room
fuse_siblings at packed_linear_14: no group of up to 3 layers of its format has room
fuse_prologue at linear_default_2: the norm's result is also read by something other than linear layers
fuse_prologue at packed_linear_7: the norm is over rows of another width
""",  # noqa: E501
    )


def test_nothing_moves_across_a_write():
    def writes(a, b, x, y):
        first, square = a(x), y.pow(2).mean(-1, keepdim=True)
        late, normed = b(y), rms(x)
        x.mul_(2), y.add_(1)
        return first, b(x), y * torch.rsqrt(square + 1e-5), late + x, a(normed)

    model = Calls(writes, a=linear(), b=linear())
    assert_expected_inline(
        reasons(model, *torch.randn(2, 3, 32)),
        """\
fuse_residual at add_2: inputs_1 may be written to between the matched nodes
fuse_prologue at packed_linear_3: inputs_0 may be written to between the matched nodes
""",
    )


def test_sizes_that_depend_on_data():
    def picks(a, x):
        return a(rms(x[x[:, 0] > 0])).relu()

    assert_expected_inline(
        reasons(Calls(picks, a=linear()), torch.randn(9, 32)),
        """\
fuse_norm at mul: its sizes do not follow from those of the graph's inputs
fuse_epilogue at relu: its sizes do not follow from those of the graph's inputs
plan at relu: its sizes do not follow from those of the graph's inputs
plan at packed_linear: its sizes do not follow from those of the graph's inputs
plan at mul: its sizes do not follow from those of the graph's inputs
plan at rsqrt: its sizes do not follow from those of the graph's inputs
plan at add: its sizes do not follow from those of the graph's inputs
plan at mean: its sizes do not follow from those of the graph's inputs
plan at pow_1: its sizes do not follow from those of the graph's inputs
plan at index: its sizes do not follow from those of the graph's inputs
""",
    )


def test_caches_that_are_copied():
    def attend(q, floats, codes, scales):
        def cache(index, is_key, new=q):
            return extend_cache(floats[index], None, new, 5, is_key)

        def int8(index, is_key, new=q):
            return extend_cache(codes[index], scales[index], new, 5, is_key)

        return (
            cache(0, True).sum(),
            attention(q, cache(1, True), -floats[2, :, :, :5], 1.0),
            attention(q, int8(0, True), cache(3, False), 1.0),
            attention(q, int8(1, True), int8(2, False, q.mT.contiguous().mT), 1.0),
            attention(q, cache(4, True), cache(5, False), 1.0, q[..., :1]),
        )

    codes = torch.randint(-9, 9, (3, 1, 1, 7, 8), dtype=torch.int8)
    inputs = torch.randn(1, 1, 2, 8), torch.randn(6, 1, 1, 7, 8), codes, torch.rand(3, 1, 1, 7)
    assert_expected_inline(
        reasons(Calls(attend), *inputs),
        """\
fuse_cache at extend_cache: not only attention reads it
fuse_cache at extend_cache_1: keys and values are not cached alike
fuse_cache at extend_cache_2: int8 takes both keys and values, each as what it is
fuse_cache at extend_cache_3: int8 takes both keys and values, each as what it is
fuse_cache at extend_cache_4: the last dimension of an operand is not dense
fuse_cache at extend_cache_5: the last dimension of an operand is not dense
fuse_cache at extend_cache_6: a mask does not have a value for each key
fuse_cache at extend_cache_7: a mask does not have a value for each key
plan at attention_3: a mask does not have a value for each key
plan at contiguous: it may be a view of a tensor that is written to
""",
    )
