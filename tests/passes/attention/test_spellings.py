import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.fx.experimental.proxy_tensor import make_fx

import fxlathe
from fxlathe.passes import fuse_attention
from fxlathe.passes.attention import chain
from fxlathe.passes.graphs import history
from fxlathe.passes.render import render
from support.attention import Fusing, assert_all_fused, assert_matches, calls, fused_nodes

B, H, D = 2, 4, 8
LOWEST = torch.finfo(torch.float32).min
sdpa = F.scaled_dot_product_attention


def inputs(queries=5, keys=7):
    """q, k, v, a mask with one row wholly True, and a bias."""
    hide = torch.rand(B, 1, queries, keys) < 0.4
    hide[0, 0, 1] = True
    tensors = [torch.randn(B, H, length, D) for length in (queries, keys, keys)]
    return (*tensors, hide, torch.randn(H, queries, keys))


def doubles(tensors):
    return [x.double() if x.is_floating_point() else x for x in tensors]


def some_shown(hide):
    return hide & ~hide.all(-1, keepdim=True)


def expanded(x):
    return x[:, :2, None].expand(B, 2, 2, -1, D).reshape(B, H, -1, D)


def expanded_before_transposing(x):
    x = x[:, :2].transpose(1, 2)
    return x[:, :, :, None].expand(B, -1, 2, 2, D).reshape(B, -1, H, D).transpose(1, 2)


def in_place(q, k, v, hide, bias):
    scores = q @ k.mT
    scores /= 3
    scores += bias
    scores.masked_fill_(hide, -1e9)
    return scores.softmax(-1) @ v


def stabilised(q, k, v, hide, bias):
    scores = q @ k.mT
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


def three_axes_around_a_mask(q, k, v, hide, bias):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2))
    scores = scores.unflatten(0, (B, H)).masked_fill(hide, -1e4).flatten(0, 1)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


def with_baddbmm(q, k, v, hide, bias):
    scores = torch.baddbmm(bias, q[0], k[0].mT, beta=0.5, alpha=0.3)
    return torch.bmm(scores.softmax(2), v[0])


def heads_inside(q, k, v, hide, bias):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scores = torch.einsum("bihd,bjhd->bijh", q, k).masked_fill(hide[:, 0, :, :, None], -1e4)
    return torch.einsum("bijh,bjhd->bihd", scores.softmax(2), v)


def group_axis(q, k, v, hide, bias):
    scores = torch.einsum("bhgqd,bhkd->bhgqk", q.unflatten(1, (2, 2)), k[:, :2])
    scores = (scores + bias.unflatten(0, (2, 2))).masked_fill(hide[:, None], -1e4)
    return scores.softmax(-1) @ v[:, :2, None]


def stacked_queries(q, k, v, hide, bias):
    scores = (q.reshape(B, 2, -1, D) @ k[:, :2].mT).view(B, H, -1, k.shape[2]) + bias
    return scores.softmax(-1).view(B, 2, -1, k.shape[2]) @ v[:, :2]


def one_query(q, k, v, hide, bias):
    scores = torch.einsum("bhd,bhkd->bhk", q[:, :, 0], k) + bias[:, 0]
    return torch.einsum("bhk,bhkd->bhd", scores.softmax(-1), v)


def sink_last(q, k, v, hide, bias):
    scores = (q @ k.mT).masked_fill(hide, LOWEST)
    scores = torch.cat([scores, bias[:, :1, :1].expand(*q.shape[:3], 1)], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def sink_first(q, k, v, hide, bias, kept=slice(1, None)):
    return torch.cat([q[..., :1], q @ k.mT], 3).softmax(-1)[..., kept] @ v


def sink_as_a_gate(q, k, v, hide, bias, gated=lambda scores: scores):
    scores = q @ k.mT + bias
    gate = (gated(scores).logsumexp(-1) - bias[:, :1, 0]).sigmoid()
    return scores.softmax(-1) @ v * gate[..., None]


def gate_of_shifted_scores(q, k, v, hide, bias):
    scores = q @ k.mT
    scores = scores - scores.amax(-1, keepdim=True)
    return scores.softmax(-1) @ v * (scores.logsumexp(-1) - bias[:, :1, 0]).sigmoid()[..., None]


def plain(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def of_scores(change):
    return lambda q, k, v, hide, bias: change(q @ k.mT, hide, bias).softmax(-1) @ v


SPELLINGS = {
    "sdpa": lambda q, k, v, hide, bias: sdpa(q, k, v),
    "sdpa, bool mask": lambda q, k, v, hide, bias: sdpa(q, k, v, ~hide, scale=0.2),
    "sdpa, float mask": lambda q, k, v, hide, bias: sdpa(q, k, v[..., :3], bias),
    "sdpa, causal": lambda q, k, v, hide, bias: sdpa(q, k, v, is_causal=True),
    "sdpa, 3 axes": lambda q, k, v, hide, bias: sdpa(q[0], k[0], v[0], bias),
    "sdpa, 5 axes": lambda q, k, v, hide, bias: sdpa(q[None], k[None], v[None], ~hide),
    "sdpa, broadcast": lambda q, k, v, hide, bias: sdpa(q[:1], k[:, :1], v),
    "scaled operands": lambda q, k, v, hide, bias: (q * 0.5 @ (k.mT / 3)).softmax(3) @ v,
    "one head": lambda q, k, v, hide, bias: plain(q[0, 0], k[0, 0], v[0, 0]),
    "transposed": lambda q, k, v, hide, bias: v.mT @ (k @ q.mT + bias.mT).softmax(-2),
    "scale by width": lambda q, k, v, hide, bias: (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v,
    "scale per head": of_scores(lambda s, hide, bias: s * bias[:, :1, :1] + bias),
    "scale as a tensor": of_scores(lambda s, hide, bias: s / torch.tensor(8.0).sqrt()),
    "scale as a bool": of_scores(lambda s, hide, bias: s * torch.full((), 2, dtype=torch.bool)),
    "masked_fill, -inf": of_scores(lambda s, hide, _: s.masked_fill(some_shown(hide), -math.inf)),
    "where, keeping": of_scores(lambda s, hide, _: torch.where(~hide, s, torch.tensor(LOWEST))),
    "where, hiding": of_scores(lambda s, hide, _: torch.where(hide, torch.full_like(s, -9), s)),
    "fill from a tensor": of_scores(lambda s, hide, bias: s.masked_fill(hide, bias.min())),
    "additive": of_scores(lambda s, hide, bias: bias + s + hide * LOWEST),
    "subtracted": of_scores(lambda s, hide, _: s - 1e4 * some_shown(hide)),
    "three addends": of_scores(lambda s, hide, bias: s + bias + bias[0] + hide + 0),
    "fill, then add": of_scores(lambda s, hide, bias: s.masked_fill(hide, -1e38) + bias),
    "two masks": of_scores(lambda s, hide, b: s.masked_fill(hide, -1e4).where(b < 1, -1e4)),
    "two fills": of_scores(lambda s, hide, b: s.masked_fill(b > 1, -1e38).masked_fill(hide, -5)),
    "mask like scores": of_scores(lambda s, *_: s + torch.ones_like(s).triu(1) * -1e30),
    "mask as scores": of_scores(lambda s, hide, _: s + hide.expand_as(s).type_as(s)),
    "soft cap": of_scores(lambda s, hide, bias: torch.tanh(s * 0.4 / 2) * 2 + bias),
    "negated cap": of_scores(lambda s, hide, bias: -torch.tanh(s)),
    "idle dropout": of_scores(lambda s, hide, bias: F.dropout(s, 0.5, training=False)),
} | {
    function.__name__: function
    for function in (
        in_place,
        stabilised,
        three_axes_around_a_mask,
        with_baddbmm,
        heads_inside,
        one_query,
        sink_last,
        sink_first,
        sink_as_a_gate,
    )
}

GROUPED = {
    "enable_gqa": lambda q, k, v, hide, bias: sdpa(q, k[:, :2], v[:, :2], enable_gqa=True),
    "expand, sdpa": lambda q, k, v, hide, bias: sdpa(q, expanded(k), expanded(v), ~hide),
    "expand": lambda q, k, v, hide, bias: plain(q, expanded(k), expanded(v)),
    "expand first": lambda q, k, v, hide, bias: plain(q, *map(expanded_before_transposing, (k, v))),
    "interleave": lambda q, k, v, *_: plain(q, *(x[:, :2].repeat_interleave(2, 1) for x in (k, v))),
    "one for all": lambda q, k, v, hide, bias: plain(q, k[:, :1].expand_as(k), v[:, :1]),
    "group axis": group_axis,
    "stacked queries": stacked_queries,
}

# These look like grouped heads, and taking them for that would pair the wrong ones.
NOT_GROUPED = {
    "tiled": lambda q, k, v, *_: plain(q, *(x[:, :2].repeat(1, 2, 1, 1) for x in (k, v))),
    "expanded outside": lambda q, k, v, *_: plain(
        q, *(x[:, None, :2].expand(B, 2, 2, -1, D).reshape(x.shape) for x in (k, v))
    ),
    "only keys": lambda q, k, v, hide, bias: plain(q, expanded(k), v),
    "positions": lambda q, k, v, *_: plain(q, *(x.repeat_interleave(2, 2) for x in (k, v))),
}
ALL = SPELLINGS | GROUPED | NOT_GROUPED


def fuse_and_check(function, tensors, trace=fxlathe.trace):
    gm = fuse_attention(trace(function, *tensors))
    assert_all_fused(gm, 1)
    assert_matches(gm(*tensors), function(*doubles(tensors)))
    return gm


@pytest.mark.parametrize("name", ALL)
def test_each_spelling_becomes_one_node(name):
    gm = fuse_and_check(ALL[name], inputs())
    assert not {"matmul", "bmm", "baddbmm", "einsum"} & {*calls(gm)}
    if name in GROUPED:
        _, k, v, *_ = fused_nodes(gm)[0].args
        assert k.meta["val"].shape[1] == v.meta["val"].shape[1] < H


# One of each way in which a size takes part. The other spellings differ only in pointwise steps.
WITH_SIZES = [
    *("sdpa, causal", "sdpa, 5 axes", "sdpa, broadcast", "transposed", "scale by width"),
    *("scale as a tensor", "fill from a tensor", "where, hiding", "mask like scores"),
    *("mask as scores", "in_place", "three_axes_around_a_mask", "heads_inside", "one_query"),
    *("expand first", "interleave", "one for all", "group axis", "stacked queries", "tiled"),
    "sink_last",
]


@pytest.mark.parametrize("name", WITH_SIZES)
def test_dynamic_shapes_need_one_graph(name):
    backend = Fusing()
    compiled = torch.compile(ALL[name], backend=backend, dynamic=True, fullgraph=True)
    for tensors in (inputs(5, 7), inputs(11, 9)):
        assert_matches(compiled(*tensors), ALL[name](*doubles(tensors)))
    (gm,) = backend.graphs
    assert_all_fused(gm, 1)


@pytest.mark.parametrize("name", ["sdpa, causal", "additive", "soft cap", "expand", "in_place"])
def test_graphs_from_after_dispatch(name):
    fuse_and_check(ALL[name], inputs(), lambda function, *args: make_fx(function)(*args))


STEPS = {
    "scale": lambda s, hide, bias: s / 3,
    "bias": lambda s, hide, bias: s + bias,
    "fill": lambda s, hide, bias: s.masked_fill(hide, -1e31),
    "cap": lambda s, hide, bias: 4 * s.tanh(),
}


@pytest.mark.parametrize("order", [*itertools.permutations(STEPS)], ids="-".join)
def test_steps_in_any_order(order):
    def function(q, k, v, hide, bias):
        scores = q @ k.mT
        for step in order:
            scores = STEPS[step](scores, hide, bias)
        return scores.softmax(-1) @ v

    tensors = inputs()
    gm = fuse_attention(fxlathe.trace(function, *tensors))
    assert_matches(gm(*tensors), function(*doubles(tensors)))
    capped_first = order.index("cap") < min(order.index("bias"), order.index("fill"))
    assert len(fused_nodes(gm)) == capped_first


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_upcasts_leave_the_cache_narrow(dtype):
    def function(q, k, v):
        weights = F.softmax(q.float() @ k.float().mT, -1, dtype=torch.float32)
        return weights.to(v.dtype) @ v

    q, k, v = (x.to(dtype) for x in inputs()[:3])
    gm = fuse_attention(fxlathe.trace(function, q, k, v))
    assert [x.meta["val"].dtype for x in fused_nodes(gm)[0].args[1:3]] == [dtype, dtype]
    assert gm(q, k, v).dtype == dtype
    assert_matches(gm(q, k, v), plain(*doubles((q, k, v))))


def returns_weights(q, k, v, hide, bias):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def reads_scores(q, k, v, hide, bias):
    scores = q @ k.mT
    return scores.softmax(-1) @ v + scores.mean()


def overwrites_keys(q, k, v, hide, bias):
    k = k + 1
    scores = q @ k.mT
    k.zero_()
    return scores.softmax(-1) @ v + k.sum()


def overwrites_what_keys_were_copied_from(q, k, v, hide, bias):
    source = k + 1
    k = source.clone()
    source.zero_()
    return sdpa(q, k, v) + source.sum()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (returns_weights, "weights are used elsewhere: they are returned"),
        (reads_scores, "scores are used elsewhere: they are read by mean"),
        (lambda q, k, v, *_: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v, "dropout is active"),
        (lambda q, k, v, *_: sdpa(q, k, v, dropout_p=0.5), "dropout is active"),
        (lambda q, k, v, _, b: (q @ k.mT).softmax(-1) * b @ v, "weights pass through mul"),
        (lambda q, k, v, *_: (q @ k.mT).softmax(-2) @ v, "not those of an attention"),
        (of_scores(lambda s, hide, bias: s.relu()), "scores pass through relu"),
        (of_scores(lambda s, hide, bias: s * bias), "other than a scale"),
        (of_scores(lambda s, hide, bias: s + s), "combined with themselves"),
        (of_scores(lambda s, hide, bias: s.where(hide, bias)), "not by one number"),
        (of_scores(lambda s, hide, bias: s.masked_fill(hide, -5) + bias), "a finite value"),
        (lambda *given: sink_first(*given, slice(-1)), "not dropped right after the softmax"),
        (lambda *given: sink_as_a_gate(*given, torch.neg), "they are read by neg"),
        (gate_of_shifted_scores, "they are read by logsumexp"),
        (overwrites_keys, "may be written to between"),
        (overwrites_what_keys_were_copied_from, "may be written to between"),
    ],
)
def test_what_cannot_be_fused_stays_right_and_says_why(function, reason):
    tensors = inputs()
    gm = fuse_attention(fxlathe.trace(function, *tensors))
    assert not fused_nodes(gm)
    (decline,) = history(gm).declines
    assert reason in decline.reason
    results = []
    for run in (gm, function):
        torch.manual_seed(1)
        results.append(run(*tensors))
    torch.testing.assert_close(*results)


def test_a_softmax_that_is_no_attention_is_not_reported():
    gm = fuse_attention(fxlathe.trace(lambda q, k: q.softmax(-1) @ k.mT, *inputs()[:2]))
    assert not fused_nodes(gm)
    assert not history(gm).declines


def test_a_later_view_still_works():
    fuse_and_check(lambda q, k, v: plain(q, k, v).view(B * H, -1), inputs()[:3])


def test_gradients_survive():
    function = SPELLINGS["soft cap"]
    tensors = inputs()
    leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    gm = fuse_and_check(function, tensors)
    grads = (torch.autograd.grad(run(*tensors).square().sum(), leaves) for run in (gm, function))
    torch.testing.assert_close(*grads)


def test_snapshot():
    def function(q, k, v, hide):
        scores = q @ k.repeat_interleave(2, 1).mT / 4
        return scores.masked_fill(hide, -1e4).softmax(-1) @ v.repeat_interleave(2, 1)

    q, k, v, hide, _ = inputs()
    gm = fuse_attention(fxlathe.trace(function, q, k[:, :2], v[:, :2], hide))
    assert_expected_inline(
        render(gm),
        """\
attention: f32[2, 4, 5, 8] = fxlathe.attention(q, k, v, 0.25, hide, None, None, 0.0, -10000.0, True)
contiguous: f32[2, 4, 5, 8] = aten.contiguous(attention)
""",
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "change",
    [
        lambda s, low, hide, bias: s.masked_fill(hide, low) + bias,
        lambda s, low, hide, bias: s.where(~hide, low).masked_fill(bias > 1, -5),
        lambda s, low, hide, bias: s.masked_fill(bias > 1, -5).masked_fill(hide, low),
    ],
)
def test_a_fill_with_the_lowest_value_of_each_type(change, dtype):
    function = of_scores(lambda s, *rest: change(s, torch.finfo(dtype).min, *rest))
    tensors = [x.to(dtype) if x.is_floating_point() else x for x in inputs()]
    gm = fuse_attention(fxlathe.trace(function, *tensors))
    assert_all_fused(gm, 1)
    assert_matches(gm(*tensors), function(*doubles(tensors)))


def test_the_search_for_scores_does_not_grow_exponentially(monkeypatch):
    def squares(x):
        for _ in range(16):
            x = x * x
        return torch.ones_like(x), x.softmax(-1) @ x

    visits, readings = [], chain._readings
    monkeypatch.setattr(chain, "_readings", lambda node: visits.append(node) or readings(node))
    fuse_attention(fxlathe.trace(squares, torch.rand(3, 3)))
    assert 16 <= len(visits) < 200
