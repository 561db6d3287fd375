"""Planned graphs against the same functions run op by op."""

import concurrent.futures
import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from fxlathe.backends.plan.planner import plan
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding, packed_linear
from fxlathe.formats.pack import pack
from fxlathe.formats.panels import assemble, disassemble
from fxlathe.kernels import native
from fxlathe.kernels.cache import extend_cache
from fxlathe.passes.graphs import history
from support.plans import Calls, kernels_of, lowered, rms, rotary, run_call_by_call, segments_of


def planned(function, *inputs, dynamic=None):
    return plan(lowered(Calls(function), *inputs, dynamic=dynamic))


def layer(rows, cols, format="bf16", bias=True, smoothed=False):
    layout = Layout.choose(format, rows, cols)
    data = pack(torch.randn(rows, cols) / cols**0.5, str(layout))
    if smoothed:
        codes, scales, channels = disassemble(layout, data)
        data = assemble(layout, codes, scales, channels * torch.rand_like(channels).add(0.5))
    added = torch.randn(rows) if bias else None
    return lambda x: packed_linear(x, data, added, str(layout))


def check(function, *inputs, kernels=None, gm=None):
    """Also compares strides, and what was written to the inputs."""
    gm = gm or planned(function, *map(torch.clone, inputs))
    ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
    expected = function(*theirs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    actual = gm.forward(*ours)
    torch.testing.assert_close((*actual, *ours), (*expected, *theirs), rtol=2e-5, atol=2e-5)
    assert [x.is_contiguous() for x in actual] == [x.is_contiguous() for x in expected]
    assert kernels is None or kernels_of(gm) == kernels
    return gm


@pytest.fixture
def check_on_isa(isa, monkeypatch, _traces={}):  # noqa: B006
    """Traces a case once for all instruction sets."""
    run_call_by_call(monkeypatch)

    def run(key, function, *inputs, kernels):
        function, gm = _traces.get(key, (function, None))
        _traces[key] = function, check(function, *inputs, kernels=kernels, gm=gm)
        return _traces[key][1]

    return run


NORMS = {
    "rms": lambda x, w, b: w * rms(x),
    "bare rms": lambda x, w, b: rms(x),
    "one plus": lambda x, w, b: rms(x.float()) * (1.0 + w.float()),
    "F.rms_norm": lambda x, w, b: F.rms_norm(x, w.shape, w, 1e-3),
    "layer": lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    "bare layer": lambda x, w, b: F.layer_norm(x, w.shape),
}
ACTIVATIONS = {
    "relu": F.relu,
    "silu": F.silu,
    "x sigmoid": lambda x: x * torch.sigmoid(x),
    "gelu": F.gelu,
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "spelled": lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3)))),
}


@pytest.mark.parametrize(("norm", "activation"), list(zip(NORMS, ACTIVATIONS, strict=True)))
def test_a_block_is_two_linear_kernels(check_on_isa, norm, activation):
    w, b, gate, up, down = *torch.randn(2, 45), layer(70, 45), layer(70, 45), layer(45, 70)

    def block(x):
        h = NORMS[norm](x, w, b)
        x = x + down(ACTIVATIONS[activation](gate(h)) * up(h))
        return ACTIVATIONS[activation](NORMS[norm](x, w, b))

    kernels = ["float_linear float_linear norm pointwise"]
    check_on_isa(norm, block, torch.randn(2, 7, 45) * 3 + 1, kernels=kernels)


@pytest.mark.parametrize(("rows", "smoothed"), [(1, True), (5, False), (5, True), (20, True)])
def test_merged_layers_keep_their_own_channel_factors(check_on_isa, rows, smoothed):
    q, k, v, gate, up = (layer(n, 96, "int4", n != 16, smoothed) for n in (40, 16, 7, 50, 50))

    def layers(x):
        return q(x), k(x), v(x), F.silu(gate(x)) * up(x)

    inputs = torch.randn(rows, 96)
    check_on_isa((rows, smoothed), layers, inputs, kernels=["int_linear int_linear"])


@pytest.mark.parametrize("format", ["int6", "sfp", "nuq"])
def test_layers_of_different_formats_and_shared_results(format):
    first, second, third = layer(64, 64, "int4"), layer(64, 64, format), layer(64, 64, format)

    def layers(x):
        shared = third(x)
        return F.relu(first(x)) * second(x), F.gelu(second(x)) * third(x), shared + x, shared

    assert len(kernels_of(check(layers, torch.randn(3, 64)))) == 1


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(torch.float32, 32), (torch.float16, 12), (torch.int8, 12), (torch.int8, 32)],
    ids=str,
)
def test_attention_reads_the_cache_in_place(check_on_isa, dtype, width):
    def step(q, k, v, cos, sin, keys, values, *scales):
        q, k, v, cos, sin = -q, -k, -v, -cos, -sin  # Inputs might be views of the caches.
        key_scales, value_scales = scales or (None, None)
        k = extend_cache(keys, key_scales, rotary(k, cos, sin), 7, True)
        v = extend_cache(values, value_scales, v, 7, False)
        return F.scaled_dot_product_attention(rotary(q, cos, sin), k, v, enable_gqa=True)

    new = [torch.randn(2, 3, heads, width).transpose(1, 2) for heads in (4, 2, 2)]
    caches = [torch.randn(2, 2, 9, width).mul(2).to(dtype) for _ in range(2)]
    scales = [torch.rand(2, 2, 9) for _ in range(2 * (dtype == torch.int8))]
    writes = "rotary store_int8 store_int8" if scales else "rotary pointwise"
    inputs = (*new, *torch.randn(2, 3, width), *caches, *scales)
    kernels = [f"{'pointwise ' * 5}{writes} rotary attention"]
    check_on_isa((dtype, width), step, *inputs, kernels=kernels)


def test_masks_and_tables_are_built_in_the_plan(check_on_isa):
    def step(q, padding, positions, frequencies):
        angles = positions[:, None, :, None].float() * frequencies
        q = rotary(q, torch.cat([angles, angles], -1).cos(), torch.cat([angles, angles], -1).sin())
        keys, queries = torch.arange(70), torch.arange(2, 72)[:, None] - 2
        shown = q.new_ones((), dtype=torch.bool) & (keys <= queries) & (keys > queries - 9)
        shown = shown & padding.bool()[torch.arange(2)[:, None, None, None], keys - 70]
        shown = shown | (keys == queries) | ((keys * 3 < 7.5) != (keys >= 1))
        return F.scaled_dot_product_attention(q, q, q, torch.where(shown, 0.0, -1e9))

    inputs = torch.randn(2, 3, 70, 8), torch.randint(2, (2, 70)), torch.randint(99, (2, 70))
    gm = check_on_isa("masks", step, *inputs, torch.rand(4), kernels=None)
    assert not [node for node in gm.graph.nodes if "aten" in str(node.target)]


def test_ops_that_the_kernels_leave_to_torch():
    linear = layer(16, 16)

    def others(x):
        h = linear(x)
        return (
            torch.div(h, 3, rounding_mode="floor"),
            h.double() + 1,
            h.long() ** 5,
            h.round(decimals=1),
            h == 1j,
            linear(x.bfloat16().float()).half().float(),
        )

    declines = history(check(others, torch.randn(16, 16))).declines
    assert_expected_inline(
        "".join(f"{each}\n" for each in declines),
        """\
plan declined eq: a constant is neither a float nor an int64
plan declined round_1: the kernel takes other arguments
plan declined pow_1: the kernel has no powers of integers
plan declined add: the kernel takes no torch.float64
plan declined to: the kernel takes no torch.float64
plan declined div: only an integer's quotient by a number is rounded
""",
    )


def test_writes_keep_their_order():
    first, second = layer(8, 8), layer(8, 8)

    def writes(x, cache, index):
        a, kept = first(x), x.clone()
        x.mul_(2)
        b = second(x)
        before = cache.sum()
        cache.index_copy_(2, index, b.view(1, 1, 2, 8))
        index.add_(1)
        view = a[0]
        a.add_(1)
        return a, view, first(kept) + kept, before, cache.sum(), second(cache)

    check(writes, torch.randn(2, 8), torch.randn(1, 1, 5, 8), torch.tensor([3, 1]))


def test_outputs_alias_as_they_do_in_eager_and_are_fresh():
    linear = layer(8, 8)
    gm = planned(lambda x: ((h := linear(x)), h.T, h.clone(), x[0]), torch.randn(3, 8))
    x = torch.randn(3, 8)
    h, transposed, copy, row = gm.forward(x)
    assert h.data_ptr() == transposed.data_ptr() != copy.data_ptr()
    assert row.data_ptr() == x.data_ptr()
    gm.forward(-x)
    assert torch.equal(h, linear(x))


def test_an_index_out_of_range_is_an_error():
    layout = str(Layout.choose("int8", 10, 8))
    data = pack(torch.randn(10, 8), layout)

    def update(ids, cache, index):
        return cache.index_copy_(2, index, packed_embedding(ids, data, layout, torch.float32))

    ids, cache, index = torch.tensor([[[9]]]), torch.zeros(1, 1, 4, 8), torch.tensor([3])
    gm = check(update, ids, cache, index)
    with pytest.raises(IndexError, match="embedding of 10 rows"):
        gm.forward(ids + 1, cache, index)
    with pytest.raises(IndexError, match="it is full"):
        gm.forward(ids, cache, index + 1)


_LINEAR = layer(12, 12)
_MOVES = [
    lambda a, b: _LINEAR(a),
    lambda a, b: _LINEAR(a) + b,
    lambda a, b: F.silu(_LINEAR(a)) * _LINEAR(a),
    lambda a, b: a * b[:1],
    lambda a, b: a - b[:, -1:] / 3,
    lambda a, b: a.transpose(0, 1).contiguous().transpose(0, 1),
    lambda a, b: a.transpose(0, 1).reshape(a.shape),
    lambda a, b: a.unflatten(2, (3, 4)).transpose(2, 3).flatten(2),
    lambda a, b: torch.cat([a.chunk(2, 2)[1], b.split([6, 6], 2)[0]], 2),
    lambda a, b: torch.cat([a, b], 1)[:, 1 : a.shape[1] + 1],
    lambda a, b: a[:, -1].unsqueeze(1).expand_as(b),
    lambda a, b: F.layer_norm(a, (12,)),
    lambda a, b: rotary(a, b[0], b[:, :1]),
    lambda a, b: a.softmax(1),
    lambda a, b: a.clone().add_(b),
]


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_at_any_size(seed):
    """Each has every move, and needs the result of each."""

    def function(*inputs):
        values, dice = list(inputs), random.Random(seed)
        for move in dice.sample(_MOVES, len(_MOVES)):
            values.append(move(values[-1], dice.choice(values)))
        return _LINEAR(values[-1]), values[-4] * 1

    sizes = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},) * 2
    gm = planned(function, torch.randn(3, 5, 12), torch.randn(3, 5, 12), dynamic=sizes)
    for shape in ((3, 5, 12), (37, 40, 12)):
        check(function, torch.randn(shape), torch.randn(shape), gm=gm)


def test_threads_share_one_plan():
    up, down = layer(256, 128, "int8"), layer(128, 256, "int8")
    inputs = [torch.randn(rows, 128) for rows in (2, 9, 70, 300) * 6]
    gm = planned(lambda x: down(up(x).relu()), inputs[0], dynamic=({0: torch.export.Dim.AUTO},))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for x, (y,) in zip(inputs, pool.map(gm.forward, inputs), strict=True):
            assert torch.equal(y, down(up(x).relu()))


def test_attention_is_coarse_only_where_its_result_is_rounded_to_int8():
    int8, bf16 = layer(32, 32, "int8"), layer(32, 32)

    def function(x):
        a, b, c = (
            F.scaled_dot_product_attention(x, x, x, scale=n).transpose(1, 2) for n in (1, 2, 3)
        )
        return int8(a.flatten(2)), bf16(b.flatten(2)), int8(c.flatten(2)) + c.flatten(2)

    at = native.signature("attention").names.index("coarse")
    steps = (
        each.data["steps"] for each in segments_of(planned(function, torch.randn(1, 2, 3, 16)))
    )
    calls = [slots for each in steps for kernel, *_, slots in each if kernel == "attention"]
    assert [slots[at][1] for slots in calls] == [1, 0, 0]
