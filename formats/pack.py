"""`fxlathe::pack`: rounds a weight to the codes of a layout, with searched scales.

An integer format may be given a profile of the layer's inputs, `[cols, 1 + DIRECTIONS]`. Its first
column is the factors that smooth them. The rest, D, models the smoothed inputs' second moment as
D D^T + I. Rounding then goes along each row, and each step offsets the error so far along D. That
is GPTQ for such a moment, at almost no cost.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fxlathe.formats import sfp, trellis
from fxlathe.formats.layout import STEP_COLS, Layout
from fxlathe.formats.panels import assemble
from fxlathe.formats.table import FORMATS, Format
from fxlathe.kernels import native
from fxlathe.kernels.hadamard import hadamard, sign_list
from fxlathe.kernels.library import DEFINITIONS, Op, define

_CHUNK_WEIGHTS = 1 << 20  # Bounds the float32 temporaries of a large weight.

DIRECTIONS = 8  # As in round_groups.cpp.

Offsets = tuple[Tensor, Tensor]
"""For each step of a row, a profile's directions, [steps, STEP_COLS, DIRECTIONS], and what each
weight adds for an error along them, [steps, DIRECTIONS, STEP_COLS]."""


def _offsets(rotated: Tensor) -> Offsets:
    """Spreads an error over all the columns that are left, at the least cost."""
    directions = rotated.unflatten(0, (-1, STEP_COLS)).contiguous()
    left = (directions.mT @ directions).flip(0).cumsum(0).flip(0)
    left.diagonal(dim1=1, dim2=2).add_(1)
    return directions, torch.cholesky_solve(directions.mT, torch.linalg.cholesky(left)).contiguous()


def _nearest(ratios: Tensor, levels: Tensor) -> Tensor:
    """The index of the level nearest to each weight-over-scale."""
    midpoints = (levels[1:] + levels[:-1]) / 2
    return torch.bucketize(ratios.nan_to_num(0).contiguous(), midpoints, right=True)


def _best_scales(groups: Tensor, levels: Tensor, reaches: tuple[float, ...]) -> Tensor:
    high, low = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
    peak = torch.where(high > -low, high, low)
    unit = (groups / peak).nan_to_num(0)
    best, scale = torch.zeros_like(peak), torch.zeros_like(peak)
    for reach in reaches:
        rounded = levels[_nearest(unit * reach, levels)]
        overlap = (rounded * unit).sum(-1, keepdim=True)
        fitted = overlap / rounded.square().sum(-1, keepdim=True).clamp(min=1)
        scale = torch.where(overlap * fitted > best, fitted * peak, scale)
        best = torch.maximum(best, overlap * fitted)
    return scale.bfloat16()


def _round_rings(
    search: Callable[..., Tensor], groups: Tensor, spec: Format, offsets: Offsets | None
) -> tuple[Tensor, Tensor]:
    """A trellis has one scale for each row."""
    rows = groups.reshape(-1, groups.shape[-1])
    scales = trellis.scales_for(rows, spec)
    if offsets is None:
        return search(rows, scales, spec).reshape(groups.shape), scales.view(groups.shape[:-1])
    levels, drift, codes = rows.new_tensor(spec.levels), rows.new_zeros(len(rows), DIRECTIONS), []
    for step, direction, gain in zip(rows.split(STEP_COLS, 1), *offsets, strict=True):
        codes.append(search(step + drift @ gain, scales, spec))
        drift += (step - levels[codes[-1].int()] * scales[:, None]) @ direction
    return torch.cat(codes, 1).view(groups.shape), scales.view(groups.shape[:-1])


def _round_aten(groups: Tensor, format: str, offsets: Offsets | None) -> tuple[Tensor, Tensor]:
    if FORMATS[format].trellis_spread:
        return _round_rings(trellis.search_aten, groups, FORMATS[format], offsets)
    levels, reaches = groups.new_tensor(FORMATS[format].levels), FORMATS[format].reaches
    if offsets is None:
        scale = _best_scales(groups, levels, reaches)
        return _nearest(groups / scale, levels).byte(), scale.squeeze(-1)
    drift, codes, scales = groups.new_zeros(len(groups), DIRECTIONS), [], []
    by_group = (each.unflatten(0, (groups.shape[1], -1)) for each in offsets)
    for group, directions, gains in zip(groups.unbind(1), *by_group, strict=True):
        targets = group + drift @ gains.transpose(0, 1).flatten(1)
        scales.append(_best_scales(targets, levels, reaches))
        for step, direction, gain in zip(group.split(STEP_COLS, 1), directions, gains, strict=True):
            codes.append(_nearest((step + drift @ gain) / scales[-1], levels))
            drift = drift + (step - levels[codes[-1]] * scales[-1]) @ direction
    return torch.cat(codes, 1).byte().view(groups.shape), torch.cat(scales, 1)


@functools.cache
def _reaches(format: str) -> Tensor:
    return torch.tensor(FORMATS[format].reaches, dtype=torch.float32, device="cpu")


def round_groups(
    groups: Tensor, format: str, offsets: Offsets | None = None
) -> tuple[Tensor, Tensor]:
    """The uint8 codes of [..., group] weights, and the bfloat16 scale of least error per group.

    With `offsets`, they are [rows, groups, group].
    """
    if groups.device.type != "cpu" or groups.shape[-1] % STEP_COLS or groups.numel() == 0:
        return _round_aten(groups.float(), format, offsets)
    if FORMATS[format].trellis_spread:
        return _round_rings(trellis.search, groups.float(), FORMATS[format], offsets)
    groups, reaches = groups.float().contiguous(), _reaches(format)
    codes = groups.new_empty(groups.shape, dtype=torch.uint8)
    scales = groups.new_empty(groups.shape[:-1], dtype=torch.bfloat16)
    rows = len(groups) if offsets else scales.numel()
    native.run(
        "round_groups",
        weights=groups,
        codes=codes,
        scales=scales,
        rows=rows,
        cols=groups.numel() // rows,
        size=groups.shape[-1],
        format=format,
        reaches=reaches,
        reach_count=len(reaches),
        directions=offsets and offsets[0],
        gains=offsets and offsets[1],
    )
    return codes, scales


def sign_channels(layout: Layout, device: torch.device | str = "cpu") -> Tensor:
    """The channel factors of a weight that is not smoothed: the rotation's signs alone."""
    signs = sign_list(layout.block) if layout.block > 1 else [1.0]
    block = torch.tensor(signs, dtype=torch.bfloat16, device=device)
    return block.repeat(layout.padded_cols // layout.block)


def _padded(weight: Tensor, layout: Layout) -> Tensor:
    padding = layout.padded_cols - layout.cols
    return torch.nn.functional.pad(weight, (0, padding)) if padding else weight


def _check(weight: Tensor, text: str, profile: Tensor | None) -> Layout:
    layout = Layout.parse(text)
    if layout.is_grid:
        raise ValueError(f"{layout.format} holds other quantisers' weights. Nothing rounds to it.")
    matrix = weight.shape[1:] if weight.dim() == 3 else weight.shape
    if not weight.is_floating_point() or matrix != (layout.rows, layout.cols):
        raise ValueError(
            f"the layout {layout} takes a floating-point weight of {layout.rows} x {layout.cols} "
            f"or a stack of them, not {weight.dtype} of shape {tuple(weight.shape)}."
        )
    wanted = (*weight.shape[:-2], layout.cols, 1 + DIRECTIONS)
    if profile is not None and profile.shape != wanted:
        raise ValueError(f"a profile for {layout} is {wanted}, not {tuple(profile.shape)}.")
    return layout


def _pack_floats(weight: Tensor, layout: Layout) -> Tensor:
    spec, scale = layout.spec, 1.0
    if spec.scaled:
        weight = weight if weight.dtype == torch.bfloat16 else weight.float()
        scale = sfp.scale_for(weight)
    codes = spec.encode(_padded(sfp.scaled(weight, scale), layout))
    return assemble(layout, codes, torch.tensor([scale], dtype=torch.float32, device=weight.device))


def _pack(
    rotate: Op, round: Op, weight: Tensor, text: str, profile: Tensor | None = None
) -> Tensor:
    layout = _check(weight, text, profile)
    weight = weight.detach()
    if weight.dim() == 3:
        data = weight.new_empty((len(weight), layout.nbytes), dtype=torch.uint8)
        for index, matrix in enumerate(weight):
            own = None if profile is None else profile[index]
            data[index] = _pack(rotate, round, matrix, text, own)
        return data
    if not layout.is_integer:
        return _pack_floats(weight, layout)
    channels, offsets = sign_channels(layout, weight.device), None
    if profile is not None:
        directions = _padded(profile[:, 1:].T.float(), layout) * channels
        offsets = _offsets(rotate(directions, layout.block).T)
        channels[: layout.cols] *= profile[:, 0]
    inverses = channels.float().reciprocal()
    codes, scales = [], []
    for rows in weight.split(max(_CHUNK_WEIGHTS // layout.cols, 1)):
        rotated = rotate(_padded(rows, layout).float() * inverses, layout.block)
        rounded = round(rotated.unflatten(1, (layout.groups, -1)), layout.format, offsets)
        codes.append(rounded[0].flatten(1))
        scales.append(rounded[1])
    return assemble(layout, torch.cat(codes), torch.cat(scales), channels)


def _pack_fake(weight: Tensor, layout: str, profile: Tensor | None = None) -> Tensor:
    nbytes = _check(weight, layout, profile).nbytes
    return weight.new_empty((*weight.shape[:-2], nbytes), dtype=torch.uint8)


pack_on_cpu = functools.partial(_pack, hadamard, round_groups)
"""Outside the dispatcher, so that a weight which is still in its file is read in pieces."""

pack = define(
    "pack(Tensor weight, str layout, Tensor? profile=None) -> Tensor",
    aten=functools.partial(_pack, DEFINITIONS[hadamard], _round_aten),
    cpu=pack_on_cpu,
    fake=_pack_fake,
)
