"""`fxlathe::pack`: rounds a weight to the nearest codes of a layout, with searched scales."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fxlathe.compression import nuq, sfp
from fxlathe.kernels import native
from fxlathe.kernels.hadamard import hadamard, sign_list
from fxlathe.kernels.layout import FORMATS, LEVELS, Layout
from fxlathe.kernels.library import DEFINITIONS, define
from fxlathe.kernels.nuq_groups import assemble_stream
from fxlathe.kernels.panels import assemble

# The levels at which the search tries a group's largest weight. A negative scale mirrors the grid,
# so an asymmetric grid offers two in one.
_REACHES = {
    "int8": (-128.0, -130.0, -133.0, -137.0),
    "int6": (-33.0, -32.5, -32.0, -31.5, -31.0, -30.5, -30.0, 31.3, 30.7, 30.0),
    "int5": (-17.0, -16.6, -16.3, -16.0, -15.7, -15.3, -15.0, -14.5, 15.4, 15.0, 14.6),
    "int4": (*(-38 + 1.25 * i for i in range(10)), *(33 - 1.1 * i for i in range(10))),
}
_CHUNK_WEIGHTS = 1 << 20  # Bounds the float32 temporaries of a large weight.

Rounder = Callable[[Tensor, str], tuple[Tensor, Tensor]]


def nearest_codes(ratios: Tensor, format: str) -> Tensor:
    """The uint8 index of the level nearest to each weight-over-scale."""
    levels = torch.tensor(LEVELS[format], dtype=ratios.dtype, device=ratios.device)
    midpoints = (levels[1:] + levels[:-1]) / 2
    return torch.bucketize(ratios.contiguous(), midpoints, right=True).to(torch.uint8)


def _round_groups_aten(groups: Tensor, format: str) -> tuple[Tensor, Tensor]:
    levels = torch.tensor(LEVELS[format], dtype=groups.dtype, device=groups.device)
    high, low = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
    peak = torch.where(high > -low, high, low)
    unit = (groups / peak).nan_to_num(0)
    best, scale = torch.zeros_like(peak), torch.zeros_like(peak)
    for reach in _REACHES[format]:
        rounded = levels[nearest_codes(unit * reach, format).int()]
        overlap = (rounded * unit).sum(-1, keepdim=True)
        fitted = overlap / rounded.square().sum(-1, keepdim=True).clamp(min=1)
        scale = torch.where(overlap * fitted > best, fitted * peak, scale)
        best = torch.maximum(best, overlap * fitted)
    scale = scale.bfloat16()
    return nearest_codes((groups / scale).nan_to_num(0), format), scale.squeeze(-1)


@functools.cache
def _reaches(format: str) -> Tensor:
    return torch.tensor(_REACHES[format], dtype=torch.float32, device="cpu")


def round_groups(groups: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """The uint8 codes of [..., group] weights, and the bfloat16 scale of least error per group."""
    if groups.device.type != "cpu" or groups.shape[-1] % 32 or groups.numel() == 0:
        return _round_groups_aten(groups.float(), format)
    groups, reaches = groups.float().contiguous(), _reaches(format)
    codes = groups.new_empty(groups.shape, dtype=torch.uint8)
    scales = groups.new_empty(groups.shape[:-1], dtype=torch.bfloat16)
    shape = (scales.numel(), groups.shape[-1], FORMATS.index(format))
    native.run("round_groups", groups, codes, scales, *shape, reaches, len(reaches))
    return codes, scales


def sign_channels(layout: Layout, device: torch.device | str = "cpu") -> Tensor:
    """The channel factors of a weight that is not smoothed: the rotation's signs alone."""
    signs = sign_list(layout.block) if layout.block > 1 else [1.0]
    block = torch.tensor(signs, dtype=torch.bfloat16, device=device)
    return block.repeat(layout.padded_cols // layout.block)


def _padded(weight: Tensor, layout: Layout) -> Tensor:
    return torch.nn.functional.pad(weight, (0, layout.padded_cols - layout.cols))


def _check(weight: Tensor, text: str) -> Layout:
    layout = Layout.parse(text)
    matrix = weight.shape[1:] if weight.dim() == 3 else weight.shape
    if not weight.is_floating_point() or matrix != (layout.rows, layout.cols):
        raise ValueError(
            f"the layout {layout} takes a floating-point weight of {layout.rows} x {layout.cols} "
            f"or a stack of them, not {weight.dtype} of shape {tuple(weight.shape)}."
        )
    return layout


def _pack_floats(weight: Tensor, layout: Layout) -> Tensor:
    scale = 1.0
    if layout.format == "bf16":
        codes = weight.bfloat16()
    else:
        weight = weight if weight.dtype == torch.bfloat16 else weight.float()
        scale = sfp.scale_for(weight)
        weight = sfp.scaled(weight, scale)
        if layout.format == "nuq":
            return assemble_stream(layout, nuq.encode(_padded(weight, layout)), scale)
        codes = sfp.encode(weight)
    scales = torch.tensor([scale], dtype=torch.float32, device=weight.device)
    return assemble(layout, _padded(codes, layout), scales)


def _pack(weight: Tensor, text: str, rotate: Callable[..., Tensor], round: Rounder) -> Tensor:
    layout = _check(weight, text)
    weight = weight.detach()
    if weight.dim() == 3:
        data = weight.new_empty((len(weight), layout.nbytes), dtype=torch.uint8)
        for index, matrix in enumerate(weight):
            data[index] = _pack(matrix, text, rotate, round)
        return data
    if not layout.is_integer:
        return _pack_floats(weight, layout)
    channels = sign_channels(layout, weight.device)
    codes, scales = [], []
    for rows in weight.split(max(_CHUNK_WEIGHTS // layout.cols, 1)):
        rotated = rotate(_padded(rows.float(), layout) * channels, layout.block)
        rounded = round(rotated.unflatten(1, (layout.groups, -1)), layout.format)
        codes.append(rounded[0].flatten(1))
        scales.append(rounded[1])
    return assemble(layout, torch.cat(codes), torch.cat(scales), channels)


def _pack_aten(weight: Tensor, layout: str) -> Tensor:
    return _pack(weight, layout, DEFINITIONS[hadamard], _round_groups_aten)


def _pack_cpu(weight: Tensor, layout: str) -> Tensor:
    return _pack(weight, layout, hadamard, round_groups)


def _pack_fake(weight: Tensor, layout: str) -> Tensor:
    return weight.new_empty((*weight.shape[:-2], _check(weight, layout).nbytes), dtype=torch.uint8)


pack = define(
    "pack(Tensor weight, str layout) -> Tensor", aten=_pack_aten, cpu=_pack_cpu, fake=_pack_fake
)
