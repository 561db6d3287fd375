"""The trellis codes, and the search for them. docs/formats.md gives their bytes.

A format has twice the levels that its bits can name. The missing bit of a level's index is a parity
of three other weights in the same ring of 32, so each weight is free to take half of the levels,
and the search picks the halves that suit the whole ring.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxlathe.formats.layout import PANEL_ROWS, STEP_COLS
from fxlathe.formats.table import Format
from fxlathe.kernels import native

_STATES = 16
_GAUSSIAN_NORM = 3**0.25


def by_place(columns: Tensor) -> Tensor:
    """Puts the last axis in the order of each ring's places, or back."""
    return torch.unflatten(columns, -1, (-1, 4, 2, 4)).transpose(-1, -3).flatten(-4)


def with_parities(codes: Tensor) -> Tensor:
    """Sets bit 1 of codes that lack it."""
    low = by_place(codes & 1).unflatten(-1, (-1, STEP_COLS))
    parities = low.roll(-2, -1) ^ low.roll(-1, -1) ^ low.roll(2, -1)
    return codes | by_place(parities.flatten(-2)) << 1


def scales_for(rows: Tensor, spec: Format) -> Tensor:
    """By the fourth moment, which leaves a row with heavy tails more room than the second."""
    peak = rows.abs().amax(-1, keepdim=True)
    norm = (rows / peak).nan_to_num_(0).square_().square_().mean(-1).sqrt().sqrt()
    return (norm / (_GAUSSIAN_NORM * spec.trellis_spread) * peak.squeeze(-1)).bfloat16()


def search_aten(rows: Tensor, scales: Tensor, spec: Format) -> Tensor:
    """The codes of least squared error, for `[rows, columns]` weights with a scale for each row."""
    rings = by_place((rows / scales[:, None]).nan_to_num(0)).reshape(-1, STEP_COLS, 1, 1)
    misses, upper_bits = (rings - rows.new_tensor(spec.levels).view(-1, 4)).square().min(2)
    # A branch is bit 0 of five neighbouring codes, as in round_trellis.cpp.
    branches = torch.arange(2 * _STATES, device=rows.device)
    subsets = branches >> 2 & 1 | ((branches ^ branches >> 3 ^ branches >> 4) & 1) << 1

    def advance(losses: Tensor, place: int) -> tuple[Tensor, Tensor]:
        through = losses[..., branches >> 1] + misses[:, place, subsets]
        return torch.unflatten(through, -1, (2, _STATES)).min(-2)

    starts = torch.eye(_STATES, dtype=rows.dtype, device=rows.device).log().neg()
    losses, from_upper = starts[:, None], []
    for place in reversed(range(STEP_COLS)):
        losses = advance(losses, place)[0]
    state = losses.diagonal(dim1=0, dim2=2).argmin(1, keepdim=True)
    losses, codes = starts[state[:, 0]], []
    for place in reversed(range(STEP_COLS)):
        losses, choices = advance(losses, place)
        from_upper.append(choices)
    for place, choices in enumerate(reversed(from_upper)):
        branch = state + _STATES * choices.gather(1, state)
        codes.append(4 * upper_bits[:, place].gather(1, subsets[branch]) + subsets[branch])
        state = branch >> 1
    return by_place(torch.cat(codes, 1).view(rows.shape)).byte()


def search(rows: Tensor, scales: Tensor, spec: Format) -> Tensor:
    """The same for float32 on the CPU, by the kernel."""
    padding = (0, -len(rows) % PANEL_ROWS)
    columns = F.pad(by_place(rows).T, padding).contiguous()
    codes = torch.empty_like(columns, dtype=torch.uint8)
    native.run(
        "round_trellis",
        weights=columns,
        targets=columns,
        shares=None,
        costs=columns.new_ones(len(columns)),
        scales=F.pad(scales.float(), padding),
        levels=columns.new_tensor(spec.levels),
        codes=codes,
        errors=torch.empty_like(columns),
        rows=columns.shape[1],
        columns=len(columns),
        level_count=len(spec.levels),
    )
    return by_place(codes.T[: len(rows)])
