"""GPTQ in its LDL form: each column is rounded after taking on the errors of those before it.

With the inputs' second moment H = L L^T, the loss |(W - Q) L|^2 is a sum over columns j of
L[j, j]^2 (target - Q[:, j])^2, where the target depends only on the errors of columns after j.
So columns go from last to first, and H is never inverted.

The products run on the weight's device, and the search within each group of columns on the CPU.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxlathe.compression.calibration.arithmetic import quick
from fxlathe.formats.layout import PANEL_ROWS, Layout
from fxlathe.formats.pack import round_groups
from fxlathe.kernels import native

_WIDEST_STEP = 128  # The most columns that the kernel takes.


def column_order(diagonal: Tensor, groups: Iterable[int]) -> Tensor:
    """By rising second moment, so that the costliest errors leave the most columns to offset them.

    The columns of a group of any of these sizes stay together.
    """
    order = diagonal.argsort(stable=True)
    for size in sorted(set(groups) - {0}):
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


def _candidates(targets: Tensor, format: str, count: int) -> Tensor:
    """Scales to try for each row: `[count, rows]`, spread around the best for plain rounding."""
    best = round_groups(targets.T, format)[1].float()
    if count == 1:
        return best[None]
    factors = torch.linspace(0.95, 1.07, count - 1)
    return (torch.cat((torch.ones(1), factors))[:, None] * best).bfloat16().float()


def round_gptq(weight: Tensor, factor: Factor, layout: Layout, tries: int) -> tuple[Tensor, Tensor]:
    """The codes and scales of some rows of a rotated, padded weight.

    `tries`, 1 or a multiple of 4, is how many scales each group tries.
    """
    padding = (0, -len(weight) % PANEL_ROWS)
    columns = F.pad(weight.float().T[factor.order], padding).contiguous()
    (width, rows), on_cpu = columns.shape, columns.cpu()
    step = layout.group or min(width & -width, _WIDEST_STEP)
    levels = torch.tensor(layout.spec.levels, dtype=torch.float32)
    codes = torch.empty(width, rows, dtype=torch.uint8)
    scales = torch.empty(width // step, rows, dtype=torch.float32)
    errors = factor.shares.new_empty(width, rows)
    latest = torch.empty(step, rows, dtype=torch.float32)
    fixed = None if layout.group else _candidates(on_cpu, layout.format, 1)
    for start in reversed(range(0, width, step)):
        here, after = slice(start, start + step), slice(start + step, None)
        targets = (columns[here] + factor.shares[here, after] @ errors[after]).contiguous().cpu()
        tried = _candidates(targets, layout.format, tries) if fixed is None else fixed
        native.run(
            "round_gptq",
            weights=on_cpu[here],
            targets=targets,
            shares=factor.shares[here, here].float().contiguous().cpu(),
            costs=factor.costs[here],
            candidates=tried,
            levels=levels,
            codes=codes[here],
            scales=scales[start // step],
            errors=latest,
            rows=rows,
            columns=step,
            count=len(tried),
            level_count=len(levels),
        )
        errors[here] = latest.to(errors.device)
    codes, scales = codes.to(weight.device)[factor.order.argsort()], scales.to(weight.device)
    if layout.group:
        scales = scales[factor.order[::step].argsort()]
    return codes.T[: len(weight)], scales.T[: len(weight), : layout.groups].bfloat16()
