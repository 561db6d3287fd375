"""Attention written out in float64, shared masks, and ways to see what was fused."""

import math

import torch

from fxlathe.kernels.attention import attention
from fxlathe.passes.attention import fuse_attention
from fxlathe.passes.effects import name_of
from fxlathe.passes.graphs import history
from fxlathe.passes.normalise import normalised

MASK_STYLES = ("bool", "-inf", "finfo.min")


def reference(
    q,
    k,
    v,
    scale,
    mask=None,
    bias=None,
    diagonal=None,
    softcap=0.0,
    fill=None,
    true_hides=False,
    sinks=None,
):
    repeats = q.shape[1] // k.shape[1]
    k, v = (x.double().repeat_interleave(repeats, 1) for x in (k, v))
    scores = q.double() @ k.mT * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.double()
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(mask == true_hides, -math.inf if fill is None else fill)
    elif mask is not None:
        scores = scores + mask.double()
    if diagonal is not None:
        queries, keys = scores.shape[-2:]
        late = torch.arange(keys) > torch.arange(queries)[:, None] + diagonal
        scores = scores.masked_fill(late, -math.inf)
    empty = scores.amax(-1, keepdim=True) == -math.inf
    weights = scores.softmax(-1)
    if sinks is not None:
        weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks.double()).sigmoid()
    return weights.masked_fill(empty, 0) @ v


def styled(shown, style, dtype=torch.float32):
    if style == "bool":
        return shown
    low = {"-inf": -math.inf, "finfo.min": torch.finfo(dtype).min}[style]
    return torch.zeros(shown.shape, dtype=dtype).masked_fill(~shown, low)


def assert_matches(actual, expected):
    """Within f32 arithmetic and the rounding of the result's own type. Any NaN fails."""
    rounding = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), expected.double(), atol=1e-5, rtol=1e-5 + rounding)


def calls(gm):
    """The name of each op in a graph."""
    return [name_of(node) for node in gm.graph.nodes if node.op == "call_function"]


def fused_nodes(gm):
    return gm.graph.find_nodes(op="call_function", target=attention)


def assert_all_fused(gm, count):
    left = [name for name in calls(gm) if "softmax" in name or "scaled_dot" in name]
    assert not left, history(gm).declines
    assert len(fused_nodes(gm)) == count


class Fusing:
    """A `torch.compile` backend that only fuses attention, and keeps its graphs."""

    def __init__(self):
        self.graphs = []
        torch.compiler.reset()

    def __call__(self, gm, example_inputs):
        self.graphs.append(fuse_attention(normalised(gm, example_inputs)))
        return self.graphs[-1]
