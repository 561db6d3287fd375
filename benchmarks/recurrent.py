"""Times the kernels of recurrent state on one layer of some models: python benchmarks/recurrent.py

Decoding goes through more states than the caches hold, as it does between a model's weights.
"""

import functools

import torch
from timing import medians

from fxlathe.kernels import native
from fxlathe.kernels.recurrent import scan, short_conv

COLD_BYTES, PROMPT = 128 << 20, 512


def convolution(batch, tokens, channels=6144):
    state, x = torch.rand(batch, channels, 4), torch.rand(batch * tokens, channels)
    return short_conv, state, x, torch.rand(channels, 4), None, tokens, 1, "silu"


def delta_rule(batch, tokens, heads=16, size=128):
    count = batch * tokens
    key, query = torch.rand(2, count, heads, size, 1) / size
    decay, value = torch.rand(count, heads, 1, 1), torch.rand(count, heads, 1, size)
    state = torch.rand(batch, heads, size, size)
    return scan, state, decay, key, value, query, decay, decay, key, -decay, None, tokens, False


def mamba2(batch, tokens, heads=48, width=32, size=128):
    key, query = torch.rand(2, batch * tokens, 1, size, 1)
    decay, value = (torch.rand(batch * tokens, heads, 1, last) for last in (1, width))
    state = torch.rand(batch, heads, width, size)
    return scan, state, decay, key, value, query, decay, *[None] * 4, tokens, True


def mamba(batch, tokens, channels=1536, size=16):
    key, query = torch.rand(2, batch * tokens, 1, size, 1)
    step, value = torch.rand(2, batch * tokens, 1, 1, channels)
    state, rates = torch.rand(batch, channels, size), -torch.rand(channels, size)
    return scan, state, step, key, value, query, step, *[None] * 3, rates, tokens, True


def microseconds_a_token(layer, batch, tokens):
    seconds = medians({"call": functools.partial(*layer(batch, tokens))}, rounds=5)["call"]
    return 1e6 * seconds / (batch * tokens)


if __name__ == "__main__":
    print(f"{native.isa()}, {native.threads()} threads; microseconds a token")
    for layer in (convolution, delta_rule, mamba2, mamba):
        states = COLD_BYTES // layer(1, 1)[1].nbytes
        decode, prefill = (microseconds_a_token(layer, *x) for x in ((states, 1), (1, PROMPT)))
        print(f"{layer.__name__:12} decode {decode:6.1f}  prefill {prefill:6.2f}")
