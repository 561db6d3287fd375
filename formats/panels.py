"""Moves between a packed buffer and its parts, in plain aten."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxlathe.formats import nuq, trellis
from fxlathe.formats.layout import PANEL_ROWS, Layout
from fxlathe.kernels.memory import empty_in_large_pages
from fxlathe.kernels.torch_private import has_plain_storage


class Parts(NamedTuple):
    """What a packed buffer holds. Columns are padded to the layout's; rows are not."""

    codes: Tensor  # [rows, padded_cols]: indices of levels, SFP bytes (NUQ's too), or bfloat16.
    # [rows, groups], or with zero points twice as wide: each follows its scale. The float formats
    # have one float32.
    scales: Tensor
    channels: Tensor | None = None  # [padded_cols]: factors, or the input of each stored column.


def check_data(data: Tensor, layout: Layout) -> None:
    if data.dtype != torch.uint8 or data.shape != (layout.nbytes,):
        raise ValueError(
            f"a weight packed as {layout} is {layout.nbytes} uint8 bytes, "
            f"not {data.dtype} of shape {tuple(data.shape)}."
        )


def sections(layout: Layout, data: Tensor) -> list[Tensor]:
    """Views of the bytes of each of the `Parts`, as [bands of rows, bands of columns, bytes]."""
    check_data(data, layout)
    panels, group = layout.padded_rows // PANEL_ROWS, layout.spec.stream_group
    codes, rest = data[: layout.scales_offset], data[layout.scales_offset :]
    if not group:
        codes = codes.view(panels, -1, 4 * PANEL_ROWS)
    elif layout.padded_cols % group:  # Groups cross rows, but not panels.
        codes = codes.view(panels, 1, -1)
    else:
        codes = codes.view(layout.padded_rows, layout.padded_cols // group, -1)
    if not layout.rounds_inputs:
        return [codes, rest[:4].view(1, 1, 4)]
    scales = rest[: layout.scales_bytes].view(panels, layout.groups * (1 + layout.zeros), -1)
    if layout.channel_type is None:
        return [codes, scales]
    return [codes, scales, data[layout.channels_offset :].view(1, layout.padded_cols, -1)]


def new_buffer(layout: Layout, like: Tensor) -> Tensor:
    """A buffer on the device of `like`, in which only the gaps between sections are set."""
    real, size = like.is_cpu and has_plain_storage(like), [layout.nbytes]
    data = empty_in_large_pages(size) if real else like.new_empty(size, dtype=torch.uint8)
    data[layout.scales_offset :] = 0
    return data


def _move_bits(source: Tensor, fields: Sequence[tuple[int, int, int, int, int]]) -> Tensor:
    """Regroups the bytes of [rows, n] as the fields (to, its bit, count, from, its bit) say.

    They may come as words of four, which move several times as fast.
    """
    if not fields:
        return source
    outputs, inputs = (1 + max(field[i] for field in fields) for i in (0, 3))
    quads = source.unflatten(1, (-1, inputs, 4 // source.itemsize)).unbind(2)
    in_each_byte = int.from_bytes(b"\1" * source.itemsize)
    moved: dict[int, Tensor] = {}
    for to, to_bit, count, origin, origin_bit in fields:
        bits = (quads[origin] >> origin_bit & ((1 << count) - 1) * in_each_byte) << to_bit
        moved[to] = moved[to] | bits if to in moved else bits
    return torch.stack([moved[i] for i in range(outputs)], 2).flatten(1)


def _to_panels(matrix: Tensor) -> Tensor:
    if padding := -len(matrix) % PANEL_ROWS:
        matrix = torch.nn.functional.pad(matrix, (0, 0, 0, padding))
    return torch.unflatten(matrix, 0, (-1, PANEL_ROWS)).mT


def _from_panels(section: Tensor) -> Tensor:
    return torch.unflatten(section, 2, (PANEL_ROWS, -1)).transpose(1, 2).flatten(2).flatten(0, 1)


def assemble(
    layout: Layout, codes: Tensor, scales: Tensor, channels: Tensor | None = None
) -> Tensor:
    """The packed buffer that holds these `Parts`. NUQ's codes are its interleaved stream."""
    spec, data = layout.spec, new_buffer(layout, codes)
    if spec.stream_group:  # It may end with the last row.
        codes = torch.nn.functional.pad(codes, (0, layout.scales_offset - len(codes)))
    else:
        # Flat first, as a lone row counts as contiguous with any stride.
        codes = codes.contiguous().flatten().view(torch.uint8).view(len(codes), -1)
        codes = _to_panels(_move_bits(spec.recode(codes).view(torch.int32), spec.fields))
    parts = [codes, _to_panels(scales) if layout.rounds_inputs else scales]
    parts += [] if channels is None else [channels]
    for section, part in zip(sections(layout, data), parts, strict=True):
        section.view(part.dtype).view(part.shape).copy_(part)
    return data


def disassemble(layout: Layout, data: Tensor) -> Parts:
    """The inverse of `assemble`, except that NUQ gives the SFP code of each weight."""
    spec, (stored, *rest) = layout.spec, sections(layout, data)
    if spec.stream_group:
        codes = nuq.sfp_codes(stored).view(layout.padded_rows, -1)[: layout.rows]
    else:
        back = [(f.quad, f.quad_bit, f.width, f.line, f.line_bit) for f in spec.fields]
        codes = _move_bits(_from_panels(stored)[: layout.rows], back)
        codes = trellis.with_parities(codes) if spec.trellis_spread else codes
        codes = spec.recode(codes).contiguous().view(spec.code_type)
    # Copied, since a buffer that is a slice of a file need not be aligned for a wider type.
    scales, *channels = (each.clone() for each in rest)
    if not layout.rounds_inputs:
        return Parts(codes, scales.view(torch.float32).flatten())
    scales = _from_panels(scales.view(layout.scale_type))[: layout.rows]
    kind = layout.channel_type
    return Parts(codes, scales, channels[0].view(kind).flatten() if kind else None)
