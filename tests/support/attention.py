"""Attention written out in float64, and the masks that tests share."""

import math

import torch

MASK_STYLES = ("bool", "-inf", "finfo.min")


def reference(
    q, k, v, scale, mask=None, bias=None, diagonal=None, softcap=0.0, fill=None, true_hides=False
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
    return scores.softmax(-1).masked_fill(empty, 0) @ v


def styled(shown, style, dtype=torch.float32):
    if style == "bool":
        return shown
    low = {"-inf": -math.inf, "finfo.min": torch.finfo(dtype).min}[style]
    return torch.zeros(shown.shape, dtype=dtype).masked_fill(~shown, low)


def assert_matches(actual, expected):
    """Within f32 arithmetic and the rounding of the result's own type. Any NaN fails."""
    rounding = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), expected.double(), atol=1e-5, rtol=1e-5 + rounding)
