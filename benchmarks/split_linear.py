"""What splitting a linear layer does to its time on a CPU, relative to the whole layer."""

import functools

import torch
from timing import machine, medians
from torch import nn

import fxlathe

SPLITS = {
    "whole": {},
    "out 4": {"out_max_splits": 4},
    "in 4": {"in_max_splits": 4},
    "4 x 4": {"out_max_splits": 4, "in_max_splits": 4},
}


@torch.no_grad()
def main() -> None:
    print(machine(), "| 2048 -> 8192")
    print("type       rows   whole, ms" + "".join(f"{name:>8}" for name in list(SPLITS)[1:]))
    for dtype in (torch.float32, torch.bfloat16):
        layer = nn.Linear(2048, 8192, dtype=dtype)
        for rows in (1, 128):
            x = torch.randn(rows, 2048, dtype=dtype)
            gm = fxlathe.trace(layer, x)
            cases = {
                name: functools.partial(fxlathe.passes.split_linear(gm, **sizes), x)
                for name, sizes in SPLITS.items()
            }
            whole, *others = medians(cases, rounds=7).values()
            ratios = "".join(f"{seconds / whole:7.2f}x" for seconds in others)
            print(f"{str(dtype).removeprefix('torch.'):9} {rows:5} {whole * 1e3:11.2f}{ratios}")


if __name__ == "__main__":
    main()
