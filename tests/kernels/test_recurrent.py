"""Recurrent kernels, against their definitions in float64 and across cuts of a text."""

import pytest
import torch
from torch.testing import assert_close

from fxlathe.kernels.library import DEFINITIONS
from fxlathe.kernels.recurrent import running, scan, short_conv

BATCH, TOKENS = 2, 11


def per_token(*shape):
    return torch.randn(BATCH, TOKENS, *shape)


def convolution(channels, history, taps, dilation, activation):
    weight, bias = torch.randn(channels, taps), torch.randn(channels) if taps > 2 else None
    state = torch.randn(BATCH, channels, history)
    return short_conv, state, [per_token(channels)], [weight, bias], [dilation, activation]


def pointwise(maximum):
    return running, torch.randn(BATCH, 3, 15), [per_token(45).tanh(), per_token(1)], [], [maximum]


def matrices(rows, cols, decay, probes, transposed):
    state = torch.randn(BATCH, 4, *((cols, rows) if transposed else (rows, cols)))
    rates = -torch.rand(state.shape[1:]) if decay == "rates" else None
    tail = {"heads": (1, 1), "rows": (rows, 1)}.get(decay, (1, cols))
    key, query, probe = (per_token(groups, rows, 1) / rows**0.5 for groups in (2, 1, 4))
    operands = [per_token(4, *tail).sigmoid(), key, per_token(4, 1, cols), query]
    if probes:
        weight, scale, gain = (per_token(*x).tanh() for x in ((2, 1, cols), (4, 1, 1), (4, 1, 1)))
        return scan, state, [*operands, weight, scale, probe, gain], [rates], [transposed]
    return scan, state, operands, [*[None] * 4, rates], [transposed]


CASES = {
    "conv": lambda: convolution(600, 4, 4, 1, "silu"),
    "conv of three": lambda: convolution(83, 3, 3, 1, "none"),
    "conv of two": lambda: convolution(64, 1, 2, 1, "relu"),
    "dilated conv": lambda: convolution(21, 13, 5, 3, "gelu"),
    "sum": lambda: pointwise(False),
    "maximum": lambda: pointwise(True),
    "delta rule": lambda: matrices(32, 64, "heads", True, False),
    "decay of rows": lambda: matrices(19, 45, "rows", True, False),
    "decay of columns": lambda: matrices(32, 64, "cols", False, True),
    "transposed decay of rows": lambda: matrices(21, 32, "rows", True, True),
    "rates of rows": lambda: matrices(7, 64, "rates", False, False),
    "rates": lambda: matrices(16, 70, "rates", False, True),
    "rates and a probe": lambda: matrices(5, 37, "rates", True, True),
}


def run(function, state, varying, fixed, options, cuts, dtype=torch.float32):
    results, fixed = [], [x if x is None else x.to(dtype) for x in fixed]
    for pieces in zip(*(x.to(dtype).split(cuts, 1) for x in varying), strict=True):
        tokens = pieces[0].shape[1]
        y = function(state, *(x.flatten(0, 1) for x in pieces), *fixed, tokens, *options)
        results.append(y.unflatten(0, (BATCH, tokens)))
    return torch.cat(results, 1), state


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_gives_its_definition_however_the_text_is_cut(isa, case):
    op, state, *rest = CASES[case]()
    exact = run(DEFINITIONS[op], state.double(), *rest, [TOKENS], torch.float64)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        whole, cut = (
            run(op, state.to(dtype, copy=True), *rest, cuts) for cuts in ([TOKENS], [1, 7, 1, 2])
        )
        assert_close(cut, whole, rtol=0, atol=0)
        tolerance = 16 * torch.finfo(dtype).eps
        assert_close(whole, exact, check_dtype=False, rtol=tolerance, atol=tolerance)
