import math
import random

import pytest
import torch
import torch.nn.functional as F

from fxlathe.kernels import native
from fxlathe.kernels.attention import attention, kernel_arguments, to_int8
from fxlathe.kernels.hadamard import hadamard
from fxlathe.kernels.library import DEFINITIONS
from support.attention import MASK_STYLES, assert_matches, reference, styled

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
both_paths = pytest.mark.parametrize("queries", [1, 37], ids=["decode", "prefill"])


def inputs(queries, keys, batch=2, heads=4, kv_heads=2, width=16, value_width=None):
    return (
        torch.randn(batch, heads, queries, width),
        torch.randn(batch, kv_heads, keys, width),
        torch.randn(batch, kv_heads, keys, value_width or width),
    )


def check(q, k, v, clean=None, **options):
    """The kernel and the aten definition against float64, which reads `clean` if given."""
    scale = q.shape[-1] ** -0.5
    expected = reference(q, *(clean or (k, v)), scale, **options)
    for _ in range(2):  # The second call reuses the first one's arguments.
        assert_matches(attention(q, k, v, scale, **options), expected)
    assert_matches(DEFINITIONS[attention](q, k, v, scale, **options), expected)


@pytest.fixture(params=[1, 2, 5])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def random_mask(rng, shape):
    shape = [rng.choice([1, n]) for n in shape[:3]] + [shape[3]]
    position = torch.arange(shape[3])
    ends = torch.randint(shape[3] + 1, (2, *shape[:3], 1))
    span = (position >= ends.amin(0)) & (position < ends.amax(0))
    shown = rng.choice([span, ~span, torch.rand(shape) < 0.7])
    if rng.random() < 0.5:
        return {"mask": styled(shown, rng.choice(MASK_STYLES), rng.choice(FLOATS[:2]))}
    fill = rng.choice([None, -1e4, -1e9, torch.finfo(torch.float32).min, -2.0, 0.0])
    return rng.choice([{"mask": shown}, {"mask": ~shown, "true_hides": True}]) | {"fill": fill}


@pytest.mark.parametrize("seed", range(6))
def test_random_problems_match_float64(isa, seed):
    rng = random.Random(seed)
    for _ in range(20):
        batch, kv_heads, group = rng.randint(1, 2), rng.randint(1, 3), rng.choice([1, 2, 3, 5, 7])
        queries, keys = rng.choice([1, 1, 2, 3, 9, 17, 45]), rng.choice([1, 5, 31, 64, 65, 150])
        widths = [rng.choice([1, 3, 8, 16, 20, 32, 64, 80, 144]) for _ in range(2)]
        shape = (batch, kv_heads * group, queries, keys)
        q, k, v = inputs(queries, keys, batch, shape[1], kv_heads, *widths)
        options = random_mask(rng, shape) if rng.random() < 0.7 else {}
        if rng.random() < 0.3:
            options["bias"] = torch.randn(shape[rng.randint(0, 3) :]).to(rng.choice(FLOATS))
        if rng.random() < 0.3:
            options["diagonal"] = rng.choice([0, keys - queries, -2])
        if rng.random() < 0.2:
            options["softcap"] = rng.choice([0.5, 50.0])
        if rng.random() < 0.3:
            sinks = torch.randn(*shape[rng.randint(0, 3) : 3], 1) * rng.choice([3, 100])
            options["sinks"] = sinks.to(rng.choice(FLOATS))
        cache = rng.choice(FLOATS)
        check(q.to(rng.choice([torch.float32, cache])), k.to(cache), v.to(cache), **options)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1500), (2, 900), (150, 150)])
def test_any_number_of_threads_shares_the_work(isa, threads, queries, keys):
    q, k, v = inputs(queries, keys, batch=3, heads=3, kv_heads=1, width=32)
    lengths = torch.tensor([keys, 3, 0])[:, None, None, None]
    check(q, k, v, mask=torch.arange(keys) < lengths, diagonal=keys - queries)


def test_many_long_heads_are_claimed_by_threads(isa, threads):
    check(*inputs(1, 1100, batch=2, heads=16, kv_heads=16, width=4))


@pytest.mark.parametrize(
    ("group", "width", "cache", "window"),
    [(1, 64, torch.float16, 999), (5, 20, torch.float32, 300), (3, 32, torch.int8, 520)],
)
def test_a_query_gets_the_same_bits_alone_as_among_16(isa, threads, group, width, cache, window):
    """Alone, it has one thread, no later keys, and a window that has dropped more of its blocks."""
    past, room = 760, 1100
    q, k, v = inputs(16, room, batch=1, heads=group, kv_heads=1, width=width)
    v[:, :, past + 15 if group == 3 else past + 16 :] = math.nan
    held = {"k": k.to(cache), "v": v.to(cache)}
    if cache == torch.int8:
        held["k"], held["k_scales"] = to_int8(k, rotate=True)
        held["v"], held["v_scales"] = to_int8(v, rotate=False)
    back = past + torch.arange(16)[:, None] - torch.arange(room)
    shown = (back >= 0) & (back < window)
    options = {"scale": 0.3, "softcap": 9.0 * (group == 5), "sinks": torch.randn(group, 1, 1)}
    together = attention(q, **held, mask=styled(shown, MASK_STYLES[group % 3]), **options)
    torch.set_num_threads(1)
    for i in range(15):
        kept = slice(max(past + i + 1 - window, 0) // 64 * 64, past + i + 1)
        own = {name: x[:, :, kept] for name, x in held.items()}
        alone = attention(q[:, :, i : i + 1], **own, mask=shown[i, kept], **options)
        assert torch.equal(alone[:, :, 0], together[:, :, i])


def test_alike_queries_get_the_same_bits_in_any_number(isa):
    q, k, v = inputs(70, 330, batch=1, heads=2, kv_heads=1, width=16)
    together = torch.empty(1, 2, 70, 16)
    arguments = kernel_arguments(together, q, k.half(), v.half(), 0.25, diagonal=260)
    native.run("attention", **arguments | {"alike": True, "coarse": True})
    for i in (0, 31, 32, 69):
        seen = (x[:, :, : 261 + i].half() for x in (k, v))
        assert torch.equal(attention(q[:, :, i : i + 1], *seen, 0.25)[:, :, 0], together[:, :, i])


def coarsely(q, k, v, **options):
    out = torch.empty(*q.shape[:3], v.shape[3])
    native.run("attention", **kernel_arguments(out, q, k, v, 0.25, **options) | {"coarse": True})
    return out


def test_coarse_attention_is_as_fine_as_float16(isa):
    q, k, v = inputs(131, 211, heads=2, width=21, value_width=35)
    q[:, :, :9], k[:, :, 7], k[..., 3] = 0, k[:, :, 7] * 20, k[..., 3] * 5
    v[..., 0] = 3  # Under equal weights, the largest sum that there can be.
    shown = torch.arange(211) >= torch.tensor([0, 20])[:, None, None, None]
    options = {"mask": shown, "bias": torch.randn(131, 1) * torch.ones(211), "sinks": q[..., :1]}
    expected = reference(q, k, v, 0.25, **options)
    halves = reference(q.half(), k.half(), v.half(), 0.25, **options)
    sizes = 2.0 ** torch.arange(-17, 18)
    k, v = (x.masked_fill(~shown.mT, 1e9) for x in (k, v * sizes))
    ours, theirs = coarsely(q, k, v, **options) / sizes - expected, halves - expected
    assert ours.norm() < theirs.norm() and ours.abs().max() < theirs.abs().max()


@pytest.mark.parametrize("window", [999, 290])
def test_coarse_prefill_on_a_cache_of_halves(isa, threads, window):
    """Each slot that no query sees would swamp its block, and no query may feel a later token."""
    q, k, v = inputs(150, 500, batch=1, heads=2, kv_heads=1, width=24)
    back = 300 + torch.arange(150)[:, None] - torch.arange(500)
    shown = (back >= 0) & (back < window) & (torch.arange(500) >= 7)
    expected = reference(q, k, v, 0.25, shown)
    k, v = (x.masked_fill(~shown.any(0)[:, None], 6e4).half() for x in (k, v))
    held, actual = reference(q, k, v, 0.25, shown), coarsely(q, k, v, mask=shown)
    assert (actual - held).norm() < 0.7 * (held - expected).norm()
    torch.set_num_threads(1)
    v[:, :, 400:] = 6e4
    assert torch.equal(coarsely(q, k, v, mask=shown)[:, :, :100], actual[:, :, :100])


def test_coarse_attention_keeps_nan_and_leaves_holes_to_floats(isa):
    q, k, v = inputs(128, 140, heads=2)
    for options in ({"mask": torch.arange(140) % 50 != 9}, {"diagonal": 12}):
        assert_matches(coarsely(q, k, v, **options), reference(q, k, v, 0.25, **options))
    q[0, 0, 0, 3] = k[0, 1, 70, 2] = v[1, 0, 5, 1] = math.nan
    assert torch.equal(coarsely(q, k, v).isnan(), reference(q, k, v, 0.25).isnan())


@pytest.mark.heavy
def test_memory_and_time_follow_the_keys_that_are_shown():
    """All the scores would take four terabytes."""
    q, k, v = inputs(2**20, 2**20, batch=1, heads=1, kv_heads=1, width=1)
    actual = attention(q, k, v, 1.0, torch.arange(2**20) < 3)
    assert_matches(actual, reference(q, k[:, :, :3], v[:, :, :3], 1.0))


@pytest.mark.parametrize("style", MASK_STYLES)
def test_left_padded_batch(isa, style):
    length = 70
    real = torch.arange(length) >= torch.tensor([0, 5, 66])[:, None, None, None]
    mask = styled(real & torch.ones(length, length, dtype=torch.bool).tril(), style)
    q, k, v = inputs(length, length, batch=3)
    check(q, k, v, mask=mask)
    check(q[:, :, -1:], k, v, mask=mask[:, :, -1:])


@pytest.mark.parametrize("style", MASK_STYLES)
def test_window_of_10_over_600_tokens(isa, style):
    mask = styled(torch.ones(600, 600, dtype=torch.bool).tril().triu(-9), style)
    q, k, v = inputs(600, 600, batch=1, heads=2, kv_heads=1)
    check(q, k, v, mask=mask)
    check(q[:, :, -1:], k, v, mask=mask[-1:])


@both_paths
@pytest.mark.parametrize("style", MASK_STYLES)
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
def test_unused_slots_may_hold_anything(isa, queries, style, garbage):
    used = torch.zeros(3, 1, 1, 300, dtype=torch.bool)
    used[0, ..., 3:40] = used[1, ..., :7] = used[1, ..., 9:20] = used[1, ..., 200:211] = True
    q, k, v = inputs(queries, 300, batch=3)
    clean = [x * used.mT for x in (k, v)]
    k, v = (x.masked_fill(~used.mT, garbage) for x in (k, v))
    check(q, k, v, clean=clean, mask=styled(used, style))


@both_paths
def test_nan_that_a_query_sees_is_kept(isa, queries):
    q, k, v = inputs(queries, 90)
    q[0, 0, 0, 3] = k[0, 1, 70, 2] = v[1, 0, 5, 1] = math.nan
    expected = reference(q, k, v, 0.25).isnan()
    assert not expected.all()
    assert torch.equal(attention(q, k, v, 0.25).isnan(), expected)


@both_paths
def test_a_finite_fill_wins_over_still_lower_scores(isa, queries):
    q, k, v = inputs(queries, 100)
    bias = torch.full((100,), -3e4)
    shown = torch.arange(100) < 10
    check(q, k, v, mask=shown, fill=-1e4, bias=bias)
    assert_matches(attention(q, k, v, 1.0, shown, bias, fill=-1e4)[0, 0, 0], v[0, 0, 10:].mean(0))


@both_paths
def test_half_precision_mask_and_negative_zero(isa, queries):
    shown = (torch.arange(100) % 60 > 20).half()
    check(*inputs(queries, 100), mask=(1 - shown) * torch.finfo(torch.float16).min)


@both_paths
def test_scores_far_apart_do_not_overflow(isa, queries):
    q, k, v = (x.mul(9).round() for x in inputs(queries, 200))
    check(q, k, v / 16)


@pytest.mark.parametrize("chunk", [7, 9])
def test_prefill_in_chunks_equals_prefill_at_once(isa, chunk):
    q, k, v = inputs(16, 16)
    chunks = [
        attention(q[:, :, start : start + chunk], k, v, 0.25, diagonal=start)
        for start in range(0, 16, chunk)
    ]
    assert_matches(torch.cat(chunks, 2), reference(q, k, v, 0.25, diagonal=0))


@pytest.mark.parametrize(("queries", "keys"), [(3, 9), (40, 7)])
def test_diagonal_zero_is_causal_as_in_sdpa(isa, queries, keys):
    q, k, v = inputs(queries, keys)
    doubles = (x.double() for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*doubles, is_causal=True, enable_gqa=True)
    assert_matches(attention(q, k, v, 0.25, diagonal=0), expected)


@both_paths
def test_views_of_any_layout(isa, queries):
    q, k, v = torch.randn(2, 40, 3, 4, 16).permute(2, 0, 3, 1, 4)
    q = q[:, :, :queries]
    check(q, k, v)
    check(q, k.mT.contiguous().mT, v[:1].expand_as(v), mask=(torch.rand(40, queries) < 0.5).T)
    check(q, k, v, mask=torch.rand(queries, 1) < 0.5, bias=torch.tensor(2.0))
    assert attention(q, k, v, 1.0).transpose(1, 2).is_contiguous()


@both_paths
@pytest.mark.parametrize("width", [64, 48, 10])
def test_int8_cache(isa, queries, width):
    q, k, v = inputs(queries, 100, width=width)
    (k_codes, k_scales), (v_codes, v_scales) = to_int8(k, rotate=True), to_int8(v, rotate=False)
    k_held = hadamard(k_codes.double() * k_scales[..., None], width & -width, False, True)
    v_held = v_codes * v_scales[..., None]
    assert (k_held - k).norm() < 0.01 * k.norm()
    assert (v_held - v).norm() < 0.01 * v.norm()
    mask = torch.arange(100) < 90
    k_scales[..., 90:] = v_scales[..., 90:] = math.nan
    scales = {"k_scales": k_scales, "v_scales": v_scales.mT.contiguous().mT}
    for op in (attention, DEFINITIONS[attention]):
        actual = op(q, k_codes, v_codes, 0.2, mask, **scales)
        assert_matches(actual, reference(q, k_held, v_held, 0.2, mask))


def test_rotation_protects_int8_keys_from_a_huge_channel():
    k = torch.randn(1, 1, 200, 64)
    k[..., 7] += 50
    codes, scales = to_int8(k, rotate=True)
    rotated = hadamard(codes * scales[..., None], 64, False, True)
    codes, scales = to_int8(k, rotate=False)
    assert (rotated - k).norm() < (codes * scales[..., None] - k).norm() / 3


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_dimensions(empty):
    q, k, v = inputs(**{"queries": 3, "keys": 5} | {empty: 0})
    assert torch.equal(attention(q, k, v, 1.0), torch.zeros_like(q))


def test_gradients_match_finite_differences():
    q, k, v = (x.double().requires_grad_() for x in inputs(3, 4, batch=1, width=2))
    bias = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    mask = torch.tensor([[0, 0, 0, 0], [1, 0, 1, 0], [1, 1, 1, 0]], dtype=torch.bool)
    assert torch.autograd.gradcheck(
        lambda q, k, v, bias: attention(q, k, v, 0.7, mask, bias, 1, 2.0), (q, k, v, bias)
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(2, 5, 3, 16)}, ValueError, "5 query heads do not divide among 2"),
        ({"q": torch.ones(2, 4, 3, 8)}, ValueError, "takes q"),
        ({"v": torch.ones(2, 2, 4, 16)}, ValueError, "takes q"),
        ({"v": torch.ones(2, 2, 5, 16).half()}, TypeError, "one floating-point type"),
        ({"mask": torch.ones(3, 4)}, ValueError, "does not broadcast"),
        ({"bias": torch.ones(3, 1, 1, 5)}, ValueError, "does not broadcast"),
        ({"mask": torch.ones(5).long()}, TypeError, "bool or floating-point"),
        ({"k_scales": torch.ones(2, 2, 5)}, ValueError, "an int8 cache, and no other"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        attention(**dict(zip("qkv", inputs(3, 5), strict=True)) | change, scale=1.0)


@pytest.mark.parametrize("shape", [(0, 2, 5, 8), (1, 0, 5, 8), (2, 2, 0, 8)])
def test_any_axis_may_be_empty(shape):
    """Attention over three axes has its batch in the place of the heads."""
    x = torch.randn(shape, requires_grad=True)
    y = torch.ops.fxlathe.attention(x, x, x, 1.0, diagonal=0)
    assert y.shape == torch.autograd.grad(y.sum(), x)[0].shape == shape
