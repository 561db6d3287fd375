import copy
import math

import pytest
import torch
import torch.nn.functional as F

import fxlathe
from fxlathe.nn import MhaCache, MultiHeadAttention
from fxlathe.passes import fuse_attention
from support.attention import Fusing, assert_all_fused, assert_matches

both_routes = pytest.mark.parametrize("need_weights", [True, False])


def layer(*args, **options):
    return MultiHeadAttention(*args, **options).eval()


def future(batch, length):
    return torch.ones(batch, length, length, dtype=torch.bool).triu(1)


def by_hand(module, query, key, value, hidden=None, drop=lambda scores: scores):
    """The context and the weights in float64."""
    module, width = copy.deepcopy(module).double(), module.d_model // module.n_heads
    q, k, v = (
        linear(x.double()).unflatten(-1, (-1, width))
        for linear, x in ((module.query, query), (module.key, key), (module.value, value))
    )
    k, v = (x.repeat_interleave(module.n_heads // module.n_kv_heads, 2) for x in (k, v))
    scores = drop(torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(width))
    if hidden is not None:
        scores = scores.masked_fill(hidden[:, None], module.min_float)
    weights = scores.softmax(-1)
    return module.output(torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2)), weights


@pytest.mark.parametrize("keys", [13, 15])
def test_shapes(keys):
    memory = torch.randn(7, keys, 32) if keys != 13 else None
    result = layer(32, 4)(torch.randn(7, 13, 32), memory, memory)
    assert result._fields == ("context", "weights")
    assert result.context.shape == (7, 13, 32)
    assert result.weights.shape == (7, 4, 13, keys)


@both_routes
@pytest.mark.parametrize("n_kv_heads", [4, 2, 1])
@pytest.mark.parametrize("min_float", [-1e4, -3.0])
def test_matches_the_formula(need_weights, n_kv_heads, min_float):
    module = layer(32, 4, min_float=min_float, n_kv_heads=n_kv_heads, need_weights=need_weights)
    query, key, value = torch.randn(3, 5, 32), torch.randn(3, 9, 32), torch.randn(3, 9, 32)
    mask_pad, mask_attn = torch.rand(3, 9) < 0.3, torch.rand(3, 5, 9) < 0.3
    mask_pad[0] = True
    context, weights = module(query, key, value, mask_pad, mask_attn)
    expected = by_hand(module, query, key, value, mask_pad[:, None] | mask_attn)
    assert_matches(context, expected[0])
    if need_weights:
        assert_matches(weights, expected[1])
        assert_matches(weights[0], torch.full((4, 5, 9), 1 / 9))
    else:
        assert weights is None


@both_routes
def test_padded_positions_do_not_affect_the_others(need_weights):
    module, x = layer(32, 2), torch.randn(3, 6, 32)
    other = torch.cat((x[:, :4], torch.randn(3, 2, 32)), 1)
    mask_pad = (torch.arange(6) >= 4).expand(3, 6)
    one, two = (module(y, mask_pad=mask_pad, need_weights=need_weights).context for y in (x, other))
    assert_matches(one[:, :4], two[:, :4])


@both_routes
def test_dropout_is_on_the_scores_before_masking(need_weights):
    module, x = MultiHeadAttention(12, 2, dropout=0.5), torch.randn(3, 4, 12)
    torch.manual_seed(1)
    kept = F.dropout(torch.ones(3, 2, 4, 4), 0.5)
    torch.manual_seed(1)
    context, _ = module(x, mask_attn=future(3, 4), need_weights=need_weights)
    assert_matches(context, by_hand(module, x, x, x, future(3, 4), lambda s: s * kept)[0])


@both_routes
@pytest.mark.parametrize("chunks", [[1, 1, 1, 1], [7, 9], [9, 7], [1, 250, 10, 1]])
def test_cached_equals_causal(need_weights, chunks):
    module, x = layer(12, 2, need_weights=need_weights), torch.randn(3, sum(chunks), 12)
    cache = MhaCache.autoregressive()
    steps = [module(chunk, cache=cache).context for chunk in x.split(chunks, 1)]
    assert cache.length == sum(chunks)
    assert_matches(torch.cat(steps, 1), by_hand(module, x, x, x, future(3, sum(chunks)))[0])


@both_routes
def test_cached_with_left_padding_and_grouped_heads(need_weights):
    module, x = layer(12, 4, n_kv_heads=2, need_weights=need_weights), torch.randn(2, 6, 12)
    pad, cache = torch.arange(6) < torch.tensor([[0], [2]]), MhaCache.autoregressive(6)
    steps = [module(x[:, a:b], mask_pad=pad[:, :b], cache=cache)[0] for a, b in ((0, 5), (5, 6))]
    expected, _ = by_hand(module, x, x, x, future(2, 6) | pad[:, None])
    assert_matches(torch.cat(steps, 1)[~pad], expected[~pad])


@both_routes
def test_cross_attention_projects_once(need_weights):
    module = layer(12, 2, need_weights=need_weights)
    x, memory = torch.randn(3, 4, 12), torch.randn(3, 9, 12)
    expected, _ = by_hand(module, x, memory, memory)
    projections, cache = [], MhaCache.autoregressive_cross_attention()
    for linear in (module.key, module.value):
        linear.register_forward_hook(lambda *_: projections.append(1))
    steps = [module(x[:, i : i + 1], memory, memory, cache=cache).context for i in range(2)]
    steps.append(module(x[:, 2:], cache=cache).context)
    assert len(projections) == 2
    assert_matches(torch.cat(steps, 1), expected)


@both_routes
def test_a_step_does_not_copy_the_cache(need_weights):
    module = layer(256, 4, n_kv_heads=2, need_weights=need_weights).requires_grad_(False)
    cache = MhaCache.autoregressive()
    module(torch.randn(2, 200, 256), cache=cache)
    with torch.profiler.profile(profile_memory=True) as profile:
        module(torch.randn(2, 1, 256), cache=cache)
    keys_bytes = 2 * 200 * 128 * 4
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < keys_bytes / 8


def test_reordering_for_beam_search():
    module, x, order = layer(12, 2), torch.randn(3, 4, 12), torch.tensor([2, 2, 0, 1])
    cache = MhaCache.autoregressive()
    module(x[:, :3], cache=cache)
    cache.reorder(order)
    x = x[order]
    expected, _ = by_hand(module, x, x, x, future(4, 4))
    assert_matches(module(x[:, 3:], cache=cache).context, expected[:, 3:])


def test_both_routes_have_the_same_gradients():
    module, x = layer(12, 4, n_kv_heads=2), torch.randn(3, 4, 12)
    losses = (
        module(x, mask_attn=future(3, 4), need_weights=on)[0].square() for on in (True, False)
    )
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), module.parameters()) for x in losses))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"query": torch.ones(3, 2, 12)}, ValueError, "cache is full: it holds 3 of 4"),
        ({"query": torch.ones(2, 1, 12)}, ValueError, "one cache for each layer and batch"),
        ({"query": torch.ones(3, 12)}, ValueError, r"query must be \[batch, queries, 12\]"),
        ({"mask_pad": torch.ones(3, 1).bool()}, ValueError, "counting any cached keys"),
        ({"mask_attn": torch.ones(3, 1, 4)}, TypeError, "mask_attn must be bool"),
    ],
)
def test_a_refused_step_leaves_the_cache_as_it_was(call, error, message):
    module, x, cache = layer(12, 2), torch.randn(3, 4, 12), MhaCache.autoregressive(max_length=4)
    module(x[:, :3], cache=cache)
    with pytest.raises(error, match=message):
        module(**{"query": x[:, 3:]} | call, cache=cache)
    expected, _ = by_hand(module, x, x, x, future(3, 4))
    assert_matches(module(x[:, 3:], cache=cache).context, expected[:, 3:])


def test_heads_that_do_not_divide():
    with pytest.raises(ValueError, match=r"n_heads=5 does not divide d_model=12.*\[1, 2, 3, 4, 6"):
        MultiHeadAttention(12, 5)
    with pytest.raises(ValueError, match="n_kv_heads=3 does not divide n_heads=4"):
        MultiHeadAttention(12, 4, n_kv_heads=3)


@pytest.mark.parametrize("n_kv_heads", [4, 2])
def test_the_pass_fuses_it_when_the_weights_are_unused(n_kv_heads):
    module, x = layer(32, 4, n_kv_heads=n_kv_heads), torch.randn(3, 5, 32)
    pad = torch.arange(5) < torch.tensor([[0], [2], [5]])
    gm = fxlathe.trace(lambda x, pad: module(x, None, None, pad, future(3, 5)).context, x, pad)
    gm = fuse_attention(gm)
    assert_all_fused(gm, 1)
    assert_matches(gm(x, pad), by_hand(module, x, x, x, future(3, 5) | pad[:, None])[0])


@both_routes
@torch.no_grad()
def test_compiled_decoding_needs_no_graph_per_length(need_weights):
    module, x = layer(12, 4, n_kv_heads=2, need_weights=need_weights), torch.randn(2, 12, 12)
    backend, cache, pad = Fusing(), MhaCache.autoregressive(), torch.arange(12).expand(2, 12) == 1
    step = torch.compile(
        lambda *args: module(*args, cache=cache)[0], backend=backend, fullgraph=True
    )
    ends = zip([0, *range(4, 12)], range(4, 13), strict=True)
    steps = [step(x[:, a:b].clone(), None, None, pad[:, :b].clone()) for a, b in ends]
    assert_matches(torch.cat(steps, 1), by_hand(module, x, x, x, future(2, 12) | pad[:, None])[0])
    assert 0 < len(backend.graphs) <= 3
    for gm in backend.graphs:
        assert_all_fused(gm, 1)
