"""Random weights on other quantisers' grids."""

import torch

from fxlathe.formats.grids import Grid, layout_of, pack_grid
from fxlathe.formats.table import GRIDS


def random_grid(format, rows, cols, group=32, dtype=torch.float16, zeros=False, ordered=False):
    codes = torch.randint(len(GRIDS[format].grid), (rows, cols), dtype=torch.uint8)
    scales = (torch.randn(rows, -(-cols // group)) / max(GRIDS[format].grid)).to(dtype)
    points = torch.randint(-8, 8, scales.shape).to(dtype) if zeros else None
    order = torch.randperm(cols, dtype=torch.int32) if ordered else None
    return Grid(format, codes, scales, group, points, order)


def packed_grid(grid):
    layout = layout_of([grid])
    return pack_grid(grid, layout), str(layout)
