"""Closed loops against the same code run token by token, in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers.models.mamba.modeling_mamba import mamba_selective_state_update
from transformers.models.mamba2.modeling_mamba2 import mamba2_selective_state_update
from transformers.models.qwen3_5.modeling_qwen3_5 import (
    causal_conv1d_fn,
    causal_conv1d_update,
    torch_recurrent_gated_delta_rule,
)
from transformers.models.rwkv.modeling_rwkv import rwkv_linear_attention_cpu

from fxlathe.backends.pipeline import lower
from fxlathe.backends.plan.planner import plan
from fxlathe.compression.options import Options
from fxlathe.kernels.carry import carry_in, carry_out
from fxlathe.kernels.recurrent import scan
from fxlathe.passes.effects import SHAPE_CHECK
from fxlathe.passes.graphs import history
from support.rewriting import calls, declines

WIDTH = 96


def cut(x, *shapes):
    """Pieces of each row, one after another."""
    sizes = [torch.Size(shape).numel() for shape in shapes]
    pieces = x[..., : sum(sizes)].split(sizes, -1)
    return [piece.unflatten(-1, shape) for piece, shape in zip(pieces, shapes, strict=True)]


# Each takes one token's inputs, some weights and its states, and gives a result and new states.


def convolution(x, w, state):
    weight, bias = cut(w, (18, 4), (18,))
    return causal_conv1d_update(x[:, :18, None], state, weight, bias, "silu"), state


def dilated(x, w, state):
    window = torch.cat((state, x[:, :18, None]), -1)
    return causal_conv1d_fn(window, *cut(w, (18, 3)), dilation=3)[..., -1:], window[..., -6:]


def weighted_sum(x, w, state):
    window = torch.cat((state[..., 1:], x[:, :18, None]), -1)
    return (window * cut(w, (18, 3))[0]).sum(-1), window


def window_read_otherwise(x, w, state):
    window = torch.cat((state, x[:, :18, None]), -1)
    return window.flip(-1).cumsum(-1), window[..., 1:]


def backward_taps(x, w, state):
    window = torch.cat((state, x[:, :18, None]), -1)
    return F.conv1d(window, *cut(w, (18, 1, 3)), groups=18)[..., :1], window[..., 1:]


def token_shift(x, w, state):
    return state * w + x, x.tanh()


def delta_rule(x, w, state):
    q, k, v, g, beta = cut(x[:, None], (2, 5), (2, 5), (4, 6), (4,), (4,))
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    y, new = torch_recurrent_gated_delta_rule(q, k, v, -g.exp(), beta.sigmoid(), state, **options)
    return y, state.copy_(new)


def delta_rule_by_rows(x, w, state):
    """With a decay for each row, heads that take turns at a key, and the state transposed."""
    q, k, v, g = cut(x, (4, 5), (2, 5), (4, 6), (4, 1, 5))
    k = k[:, None].expand(-1, 2, 2, 5).reshape(-1, 4, 5) / 4
    state = state * g.sigmoid()
    state = state + torch.einsum("bhv,bhk->bhvk", v - torch.einsum("bhvk,bhk->bhv", state, k), k)
    return torch.einsum("bhvk,bhk->bhv", state, q), state


def mamba(x, w, state):
    (u, dt, b, c), (a, d) = cut(x, (18,), (18,), (4,), (4,)), cut(w, (18, 4), (18,))
    return mamba_selective_state_update(state, u, dt, -a.exp(), b, c, d, dt_softplus=True), state


def mamba2(x, w, state):
    (u, dt, b, c), (a, bias) = cut(x, (4, 6), (4, 1), (2, 6), (2, 6)), cut(w, (4, 1, 1), (4, 1))
    dt, a, bias = dt.expand(-1, -1, 6), (-a.exp()).expand(-1, 6, 6), bias.expand(-1, 6)
    y = mamba2_selective_state_update(new := state.clone(), u, dt, a, b, c, None, bias, True)
    return y, state.copy_(new)


def lightning(x, w, state):
    q, k, v = cut(x, *[(4, 1, 5)] * 3)
    state = cut(w, (4, 1, 1))[0].sigmoid() * state + k.transpose(-1, -2) @ v
    return q @ state, state


def read_twice(x, w, state):
    y, new = lightning(x, w, state)
    return y + new.sum(-1)[:, :, None], new


def griffin(x, w, state):
    y = (x.sigmoid() * ~(x > 1))[:, None] * state[:, None]
    y += (x * w)[:, None]
    return y, y[:, -1]


def rwkv(x, w, numerator, denominator, largest):
    states = numerator, denominator, largest
    y, new = rwkv_linear_attention_cpu(*cut(w, (9,), (9,)), *cut(x, (1, 9), (1, 9)), states)
    return y, *new


def not_linear(x, w, state):
    return state + 1, (state * w + x).tanh()


def coupled(x, w, one, other):
    return one + other, one * w.sigmoid() + other * x.tanh(), other * 0.5 + one


def partly_written(x, w, state):
    state[:, :5] = x[:, :5]
    return state * 2, state


def overwritten_operand(x, w, state):
    added = x.clone()
    new = state * 0.5 + added
    added.mul_(2)
    return new + added, new


CLOSED = [
    (convolution, [(18, 4)], "short_conv"),
    (dilated, [(18, 6)], "short_conv"),
    (weighted_sum, [(18, 3)], "short_conv"),
    (window_read_otherwise, [(18, 3)], "delayed"),
    (backward_taps, [(18, 3)], "delayed"),
    (token_shift, [(WIDTH,)], "delayed"),
    (delta_rule, [(4, 5, 6)], "scan"),
    (delta_rule_by_rows, [(4, 6, 5)], "scan"),
    (mamba, [(18, 4)], "scan"),
    (mamba2, [(4, 6, 6)], "scan"),
    (lightning, [(4, 5, 5)], "scan"),
    (read_twice, [(4, 5, 5)], "running"),
    (griffin, [(WIDTH,)], "running"),
    (rwkv, [(9,)] * 3, "running"),
]
OPEN = [
    (not_linear, [(WIDTH,)], "goes through tanh"),
    (coupled, [(WIDTH,)] * 2, "goes through running"),
    (partly_written, [(WIDTH,)], "a part of its state is written"),
    (overwritten_operand, [(WIDTH,)], "is written to in place"),
]


class Folded(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, w, states):
        batch, tokens, _ = x.shape
        y, *new = self.function(x.flatten(0, 1), w, *(carry_in(each, tokens) for each in states))
        for state, value in zip(states, new, strict=True):
            carry_out(state, value, tokens)
        return y.reshape(batch, tokens, -1) * 1.0


def inputs(shapes, batch, tokens):
    states = [torch.rand(batch, *shape) + 0.5 for shape in shapes]
    return torch.randn(batch, tokens, WIDTH), torch.randn(WIDTH), states


def lowered(function, shapes):
    batch, tokens = (torch.export.Dim(name, min=1) for name in ("batch", "tokens"))
    sizes = {0: batch, 1: tokens}, None, [{0: batch}] * len(shapes)
    gm = torch.export.export(Folded(function), inputs(shapes, 2, 3), dynamic_shapes=sizes).module()
    for node in gm.graph.find_nodes(op="call_module", target=SHAPE_CHECK):
        gm.graph.erase_node(node)
    return lower(gm, Options(weights=None)).graph


def assert_equals_token_by_token(gm, function, shapes, tokens):
    x, w, states = inputs(shapes, 3, tokens)
    wanted, steps = [state.double() for state in states], []
    for token in x.double().unbind(1):
        y, *wanted = function(token, w.double(), *(each.double().clone() for each in wanted))
        steps.append(y.reshape(len(x), -1))
    for graph in (gm, plan(gm)):
        held = [state.clone() for state in states]
        [y] = graph(x, w, *held)
        assert_close(
            (y, held), (torch.stack(steps, 1), wanted), check_dtype=False, rtol=1e-5, atol=1e-5
        )


def named(cases):
    return pytest.mark.parametrize(
        ("function", "shapes", "outcome"), cases, ids=[case[0].__name__ for case in cases]
    )


@named(CLOSED)
def test_a_closed_loop_takes_many_tokens(function, shapes, outcome):
    gm = lowered(function, shapes)
    assert history(gm).hits[f"close_loop_as_{outcome}"] == len(shapes), declines(gm)
    assert_equals_token_by_token(gm, function, shapes, 7)
    if function in (delta_rule, mamba2):  # What heads share is not repeated.
        [node] = calls(gm, scan)
        decay, key, _, query = (x.meta["val"].shape[1:] for x in node.args[1:5])
        assert (decay, key[0], query[0]) == ((4, 1, 1), 2, 2)


@named(OPEN)
def test_an_open_loop_says_why_and_takes_one_token(function, shapes, outcome):
    gm = lowered(function, shapes)
    assert calls(gm, carry_in)
    assert outcome in declines(gm)
    assert_equals_token_by_token(gm, function, shapes, 1)
    x, w, states = inputs(shapes, 1, 2)
    with pytest.raises((ValueError, IndexError)):
        plan(gm)(x, w, *states)
