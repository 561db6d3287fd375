"""Gives each kind of kernel an output of more than 2^31 elements. It needs 9 GB of memory.

The inputs repeat every 61 rows, so all of each output is compared with a small call's.
"""

import torch
from torch import nn

import fxlathe
from fxlathe.formats import sfp
from fxlathe.kernels.attention import attention

PERIOD, WIDTH = 61, 4096
REPEATS = 2**31 // (PERIOD * WIDTH) + 2


def check(name, function, rows):
    """`function` makes a row of WIDTH elements from each of the PERIOD `rows`."""
    expected = function(rows)
    y = function(rows.repeat(REPEATS, *[1] * (rows.dim() - 1)))
    assert y.numel() > 2**31 and expected.isfinite().all() and expected.any()
    assert all(torch.equal(part, expected) for part in y.split(PERIOD)), f"{name} differs"
    print(f"{name}: {y.numel():,} elements are right", flush=True)


class Planned(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = fxlathe.compress(nn.Linear(32, 32))
        self.wide = nn.Parameter(torch.randn(WIDTH // 32, 32))

    def forward(self, x):
        return (self.layer(x)[:, None] * self.wide).flatten(1)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    narrow, wide = (torch.rand(PERIOD, width).bfloat16() for width in (32, WIDTH))
    for weights in ("int8", "sfp", "nuq"):
        layer = fxlathe.compress(nn.Linear(32, WIDTH).bfloat16(), weights=weights)
        check(f"{weights} linear", layer, narrow)
    table = fxlathe.compress(nn.Embedding(PERIOD, WIDTH).bfloat16(), weights="bf16")
    check("embedding", table, torch.arange(PERIOD))
    k, v = (torch.randn(1, 1, 3, width).bfloat16() for width in (32, WIDTH))
    check("attention", lambda q: attention(q[None, None], k, v, 1.0)[0, 0], narrow)
    check("hadamard", fxlathe.hadamard_transform, wide)
    check("sfp.encode", sfp.encode, wide)
    model = fxlathe.compile(Planned().bfloat16(), dynamic=True, fullgraph=True)
    check("native plan", model, narrow)


if __name__ == "__main__":
    main()
