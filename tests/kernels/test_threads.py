"""Every kernel that threads share gives one thread's result, whoever claims its items.

`.ci/sanitized thread` runs those with helpers under ThreadSanitizer, which cannot follow OpenMP.
"""

import contextlib
import ctypes
import functools

import pytest
import torch
import torch.nn.functional as F

from fxlathe.backends.plan.planner import plan
from fxlathe.formats.experts import packed_experts
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_linear, unpack
from fxlathe.formats.pack import pack
from fxlathe.kernels import _native, native
from fxlathe.kernels.attention import attention
from fxlathe.kernels.hadamard import hadamard
from fxlathe.kernels.recurrent import running, scan, short_conv
from support.grids import packed_grid, random_grid
from support.habits import assert_survives_a_fork, torch_threads
from support.plans import Calls, kernels_of, lowered, rms, rotary, segments_of


def packed(format, *shape):
    layout = str(Layout.choose(format, *shape[-2:]))
    return pack(torch.randn(shape) / shape[-1] ** 0.5, layout), layout


def linear(format, batch, rows, cols):
    x, (data, layout) = torch.randn(batch, cols), packed(format, rows, cols)
    return lambda: packed_linear(x, data, None, layout)


def on_a_grid(batch):
    x, (data, layout) = torch.randn(batch, 576), packed_grid(random_grid("q4", 260, 576))
    return lambda: packed_linear(x, data, None, layout)


def experts(*counts):
    picks = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    x, (data, layout) = torch.randn(len(picks), 128), packed("int8", len(counts) - 1, 260, 128)
    return lambda: packed_experts(x, data, picks, layout)


def attending(queries, keys):
    q, k, v = torch.randn(1, 3, queries, 16), *torch.randn(2, 1, 1, keys, 16)
    mask = torch.rand(queries, keys) < 0.9
    return lambda: attention(q, k, v, 0.25, mask)


def recurrent(op, state, *rest):
    def call():
        held = torch.from_numpy(state.numpy().copy())
        return op(held, *rest), held

    return call


def rounding(format):
    weight, layout = torch.randn(48, 256), str(Layout.choose(format, 48, 256))
    return lambda: unpack(pack(weight, layout), layout, torch.float32)


def plans():
    """Three runs in one call: some of their kernels are joined, some small and some shared."""
    (data, layout), router = packed("int4", 128, 128), torch.randn(64, 128)

    def function(x, router):
        y = packed_linear(x, data, None, layout)
        y = rotary(rms(y).view(1, 1, -1, 128), x[None, None], x[None, None])[0, 0]
        return F.linear((y * x).sin() + x, router).topk(2)[0]

    dynamic = ({0: torch.export.Dim.AUTO}, None)
    inputs = [torch.randn(rows, 128) for rows in (2, 3, 130)]
    gm = plan(lowered(Calls(function), inputs[0], router, dynamic=dynamic))
    assert kernels_of(gm) == ["int_linear norm rotary pointwise matmul top_k"]
    [segment], runs = segments_of(gm), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segment, "run", lambda one, run=segment.run: runs.extend(one) or run(one))
        for x in inputs:
            gm.forward(x, router)
    return lambda: segment.run(
        [(each, addresses[: segment.data["inputs"]], written) for each, addresses, written in runs]
    )


CASES = {
    "one row": lambda: linear("int4", 1, 2100, 64),
    "rows on a grid": lambda: on_a_grid(20),
    "a few rows": lambda: linear("bf16", 3, 700, 64),
    "blocks of rows": lambda: linear("int8", 600, 40, 64),
    "nuq": lambda: linear("nuq", 1, 300, 256),
    "lone experts": lambda: experts(1, 0, 1, 1, 2),
    "large and small experts": lambda: experts(1, 40, 3, 20),
    "decode": lambda: attending(1, 3000),
    "prefill": lambda: attending(70, 90),
    "hadamard": lambda: functools.partial(hadamard, torch.randn(67, 512), 512),
    "windows": lambda: functools.partial(
        torch.ops.fxlathe.windows, torch.randn(2, 30, 200), [3], [1], [1], [1, 1]
    ),
    "running": lambda: recurrent(running, torch.randn(2, 1500), *torch.rand(2, 6, 1500), 3, False),
    "convolution": lambda: recurrent(
        short_conv, *map(torch.randn, [(2, 1500, 4), (6, 1500), (1500, 3)]), None, 3, 1, "silu"
    ),
    "scan": lambda: recurrent(
        scan,
        torch.randn(2, 4, 8, 70),
        *map(torch.rand, [(6, 4, 1, 1), (6, 2, 8, 1), (6, 4, 1, 70), (6, 2, 8, 1)]),
        *[None] * 5,
        *(3, False),
    ),
    "rounding": lambda: rounding("int4"),
    "clustering": lambda: rounding("nuq"),
    "plans": plans,
}


@contextlib.contextmanager
def helpers():
    _native.assume_busy(1e6)
    yield
    _native.assume_busy(0)


@contextlib.contextmanager
def openmp():
    _native.assume_busy(0)
    yield


@contextlib.contextmanager
def nobody_comes():
    """OpenMP then starts no threads, and the caller has to do every share."""
    library = ctypes.CDLL(str(native.LIBRARY))
    levels = library.omp_get_max_active_levels()
    library.omp_set_max_active_levels(0)
    with openmp():
        yield
    library.omp_set_max_active_levels(levels)


@functools.cache
def with_result(case):
    with torch_threads(1):
        call = CASES[case]()
        return call, call()


@pytest.mark.parametrize("team", [helpers, openmp, nobody_comes])
@pytest.mark.parametrize("threads", [3, 64])
def test_any_team_gives_the_result_of_one_thread(team, threads):
    for case in CASES:
        call, expected = with_result(case)
        with torch_threads(threads), team():
            actual = call()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=f"{case} differs")


def test_late_helpers_do_not_touch_a_later_call():
    (first, ours), (second, theirs) = map(with_result, ["lone experts", "hadamard"])
    with torch_threads(8), helpers():
        results = [(first(), second()) for _ in range(100)]
    assert all(torch.equal(a, ours) and torch.equal(b, theirs) for a, b in results)


def test_a_fork_on_a_busy_machine():
    with helpers():
        assert_survives_a_fork(with_result("one row")[0])
