"""Packs weights that another quantiser has rounded, and changes none of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxlathe.formats.layout import GRID_GROUPS, STEP_COLS, Layout
from fxlathe.formats.panels import assemble
from fxlathe.formats.table import GRIDS

_FARTHEST_ZERO = 1024


class Grid(NamedTuple):
    """Some rows of a matrix. A weight is `(GRIDS[format].grid[code] - zero) * scale`."""

    format: str
    codes: Tensor
    """uint8 `[rows, cols]`."""
    scales: Tensor
    """`[rows, groups]`. The last group may be short."""
    group: int
    zeros: Tensor | None = None
    order: Tensor | None = None
    """The input that each column of `codes` takes, if not its own."""

    def rows(self, picked: Tensor | slice) -> "Grid":
        zeros = None if self.zeros is None else self.zeros[picked]
        return self._replace(codes=self.codes[picked], scales=self.scales[picked], zeros=zeros)

    def values(self) -> Tensor:
        """In float32, which rounds a product only if its scale is a float32 too."""
        values = torch.tensor(GRIDS[self.format].grid, dtype=torch.float32)[self.codes.int()]
        groups = torch.arange(values.shape[1]) // self.group
        if self.zeros is not None:
            values -= self.zeros[:, groups]
        values *= self.scales[:, groups]
        return values if self.order is None else values[:, self.order.argsort()]


def evenly_spaced(
    codes: Tensor, bits: int, scales: Tensor, group: int, zeros: Tensor | None = None
) -> Grid:
    """For `(codes - zeros) * scales`, of unsigned integers. No zeros stand for the middle code."""
    format, middle = "q4" if bits <= 4 else "q8", 1 << bits - 1
    shift = -int(GRIDS[format].grid[0]) - middle
    centred = None if zeros is None else (zeros.int() - middle).to(scales.dtype)
    return Grid(format, codes + shift if shift else codes, scales, group, centred)


def with_minimums(codes: Tensor, scales: Tensor, minimums: Tensor) -> Grid:
    """For `codes * scales + minimums` in 4 bits. Only those two are rounded, to float16."""
    flat = minimums.abs() >= _FARTHEST_ZERO * scales.half().float().abs()
    rounded = torch.where(flat, minimums + 8 * scales, scales).half()
    zeros = torch.where(flat, -1, -minimums / rounded - 8).half()
    if flat.any():  # Its steps are too small to matter, and its zero point too large to store.
        codes = codes.masked_fill(flat.repeat_interleave(STEP_COLS, 1), 8)
    return Grid("q4", codes, rounded, STEP_COLS, zeros)


def regrouped(grid: Grid, groups: Tensor) -> Grid:
    """Column k belongs to `groups[k]`, as after GPTQ has taken the columns in another order."""
    order, regular = groups.argsort(stable=True), torch.arange(len(groups)) // grid.group
    if torch.equal(groups.long(), regular):
        return grid
    if not torch.equal(groups[order].long(), regular):
        raise ValueError(f"its g_idx does not give each group {grid.group} columns")
    return grid._replace(codes=grid.codes[:, order], order=order.int())


def _are_alike(grids: Sequence[Grid]) -> bool:
    return len({(g.format, g.group, g.scales.dtype, g.order is None) for g in grids}) == 1


def _zeros(grid: Grid) -> Tensor:
    return torch.zeros_like(grid.scales) if grid.zeros is None else grid.zeros


def joined(grids: Sequence[Grid]) -> Grid | None:
    """Their rows in turn. None if they do not share a grid."""
    first, *rest = grids
    if not rest or not _are_alike(grids):
        return None if rest else first
    if any(torch.ne(g.order, first.order).any() for g in rest if g.order is not None):  # type: ignore[arg-type]
        return None
    codes, scales, zeros = zip(*((g.codes, g.scales, _zeros(g)) for g in grids), strict=True)
    return first._replace(codes=torch.cat(codes), scales=torch.cat(scales), zeros=torch.cat(zeros))


def layout_of(grids: Sequence[Grid]) -> Layout | None:
    """One for all the matrices of a stack. None if the kernels have none."""
    first = grids[0]
    rows, cols = first.codes.shape
    group = 0 if first.group >= cols else math.gcd(first.group, GRID_GROUPS[-1])
    if group not in GRID_GROUPS or not _are_alike(grids):
        return None
    zeros = any(each.zeros is not None and each.zeros.any() for each in grids)
    ordered = first.order is not None
    return Layout(first.format, rows, cols, group, 1, first.scales.dtype, zeros, ordered)


def pack_grid(grid: Grid, layout: Layout) -> Tensor:
    scales = torch.stack([grid.scales, _zeros(grid)][: 1 + layout.zeros], 2)
    if not scales.isfinite().all():
        raise ValueError("it has scales that are NaN or infinite")
    scales = scales[:, torch.arange(layout.groups) * layout.group // grid.group].flatten(1)
    padding = torch.arange(layout.cols, layout.padded_cols, dtype=torch.int32)
    codes = F.pad(grid.codes, (0, len(padding))) if len(padding) else grid.codes
    order = None if grid.order is None else torch.cat([grid.order, padding])
    return assemble(layout, codes, scales, order)
