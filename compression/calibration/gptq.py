"""GPTQ in its LDL form: each column is rounded after taking on the errors of those before it.

With the inputs' second moment H = L L^T, the loss |(W - Q) L|^2 is a sum over columns j of
L[j, j]^2 (target - Q[:, j])^2, where the target depends only on the errors of columns after j.
So columns go from last to first, and H is never inverted.

The products run on the weight's device, and the search within each group of columns on the CPU.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxlathe.compression.calibration.arithmetic import quick
from fxlathe.formats import trellis
from fxlathe.formats.layout import PANEL_ROWS, STEP_COLS, Layout
from fxlathe.formats.pack import round_groups
from fxlathe.kernels import native

_WIDEST_STEP = 128  # The most columns that the kernel takes.


def column_order(diagonal: Tensor, layouts: Iterable[Layout]) -> Tensor:
    """By rising second moment, so that the costliest errors leave the most columns to offset them.

    It suits all these layouts: a group's columns stay together, and a ring's in their own order.
    """
    layouts = list(layouts)
    order, sizes = diagonal.argsort(stable=True), {layout.group for layout in layouts} - {0}
    if any(layout.spec.trellis_spread for layout in layouts):
        order = trellis.by_place(torch.arange(len(order), device=order.device))
        sizes.add(STEP_COLS)
    for size in sorted(sizes):
        ranks = diagonal.view(-1, size).sum(1).argsort(stable=True).argsort()
        order = order[ranks[order // size].argsort(stable=True)]
    return order


class Factor:
    """What rounding needs of the Cholesky factor L, of H with its columns in `order`."""

    def __init__(self, factor: Tensor, order: Tensor) -> None:
        self.order = order
        self.costs = factor.diagonal().square().cpu()
        self.shares = quick(factor.div_(factor.diagonal().clone()).T).contiguous()
        """[j, i]: how much of column i's error column j takes on."""


class Rounded(NamedTuple):
    codes: Tensor
    scales: Tensor


def _candidates(targets: Tensor, format: str, count: int) -> Tensor:
    """Scales to try for each row: `[count, rows]`, spread around the best for plain rounding."""
    best = round_groups(targets.T, format)[1].float()
    if count == 1:
        return best[None]
    factors = torch.linspace(0.95, 1.07, count - 1)
    return (torch.cat((torch.ones(1), factors))[:, None] * best).bfloat16().float()


def round_gptq(weight: Tensor, factor: Factor, layout: Layout, tries: int) -> Rounded:
    """The codes and scales of some rows of a rotated, padded weight.

    `tries`, 1 or a multiple of 4, is how many scales each group tries.
    """
    spec, padding = layout.spec, (0, -len(weight) % PANEL_ROWS)
    columns = F.pad(weight.float().T[factor.order], padding).contiguous()
    (width, rows), on_cpu = columns.shape, columns.cpu()
    step = layout.group or min(width & -width, _WIDEST_STEP)
    levels = torch.tensor(spec.levels, dtype=torch.float32)
    codes = torch.empty(width, rows, dtype=torch.uint8)
    scales = torch.empty(width // step, rows, dtype=torch.float32)
    errors = factor.shares.new_empty(width, rows)
    latest = torch.empty(step, rows, dtype=torch.float32)
    if spec.trellis_spread:
        scales[:] = F.pad(trellis.scales_for(weight.float(), spec).cpu(), padding)
    elif not layout.group:
        scales[:] = _candidates(on_cpu, layout.format, 1)
    for start in reversed(range(0, width, step)):
        here, after = slice(start, start + step), slice(start + step, None)
        targets = (columns[here] + factor.shares[here, after] @ errors[after]).contiguous().cpu()
        arguments = {
            "weights": on_cpu[here],
            "targets": targets,
            "shares": factor.shares[here, here].float().contiguous().cpu(),
            "costs": factor.costs[here],
            "levels": levels,
            "codes": codes[here],
            "scales": scales[start // step],
            "errors": latest,
            "rows": rows,
            "columns": step,
            "level_count": len(levels),
        }
        if spec.trellis_spread:
            native.run("round_trellis", **arguments)
        else:
            tried = _candidates(targets, layout.format, tries) if layout.group else scales[:1]
            native.run("round_gptq", **arguments, candidates=tried, count=len(tried))
        errors[here] = latest.to(errors.device)
    codes, scales = codes.to(weight.device)[factor.order.argsort()], scales.to(weight.device)
    if layout.group:
        scales = scales[factor.order[::step].argsort()]
    return Rounded(codes.T[: len(weight)], scales.T[: len(weight), : layout.groups].bfloat16())
