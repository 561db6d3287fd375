"""Moves between a packed buffer and its parts, in plain aten."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxlathe.formats import nuq
from fxlathe.formats.layout import PANEL_ROWS, Layout
from fxlathe.kernels.memory import empty_in_large_pages


class Parts(NamedTuple):
    """What a packed buffer holds. Columns are padded to the layout's; rows are not."""

    codes: Tensor
    """[rows, padded_cols]: uint8 indices of levels, SFP bytes (NUQ's too), or bfloat16 values."""
    scales: Tensor
    """bfloat16 [rows, groups] in the integer formats; else one float32 for the whole weight."""
    channels: Tensor | None = None
    """bfloat16 [padded_cols] in the integer formats."""


def check_data(data: Tensor, layout: Layout) -> None:
    if data.dtype != torch.uint8 or data.shape != (layout.nbytes,):
        raise ValueError(
            f"a weight packed as {layout} is {layout.nbytes} uint8 bytes, "
            f"not {data.dtype} of shape {tuple(data.shape)}."
        )


def _move_bits(source: Tensor, fields: Sequence[tuple[int, int, int, int, int]]) -> Tensor:
    """Regroups the bytes of [rows, n] as the fields (to, its bit, count, from, its bit) say."""
    if not fields:
        return source
    outputs, inputs = (1 + max(field[i] for field in fields) for i in (0, 3))
    quads = source.unflatten(1, (-1, inputs, 4)).unbind(2)
    moved: dict[int, Tensor] = {}
    for to, to_bit, count, origin, origin_bit in fields:
        bits = (quads[origin] >> origin_bit & (1 << count) - 1) << to_bit
        moved[to] = moved[to] | bits if to in moved else bits
    return torch.stack([moved[i] for i in range(outputs)], 2).flatten(1)


def _to_panels(matrix: Tensor, layout: Layout) -> Tensor:
    if padding := layout.padded_rows - layout.rows:
        matrix = torch.nn.functional.pad(matrix, (0, 0, 0, padding))
    return matrix.reshape(layout.padded_rows // PANEL_ROWS, PANEL_ROWS, -1).mT.flatten()


def _from_panels(flat: Tensor, layout: Layout, unit: int) -> Tensor:
    panels = flat.view(layout.padded_rows // PANEL_ROWS, -1, PANEL_ROWS, unit)
    return panels.transpose(1, 2).reshape(layout.padded_rows, -1)[: layout.rows]


def _check_parts(layout: Layout, parts: Parts) -> None:
    wanted: list[object] = [(layout.spec.code_type, (layout.rows, layout.padded_cols))]
    if layout.is_integer:
        wanted.append((torch.bfloat16, (layout.rows, layout.groups)))
        wanted.append((torch.bfloat16, (layout.padded_cols,)))
    else:
        wanted.append((torch.float32, (1,)))
    given = [(part.dtype, tuple(part.shape)) for part in parts if part is not None]
    if given != wanted:
        raise ValueError(f"the parts of a weight packed as {layout} are {wanted}, not {given}.")


def assemble(
    layout: Layout, codes: Tensor, scales: Tensor, channels: Tensor | None = None
) -> Tensor:
    """The packed buffer that holds these `Parts`."""
    if layout.spec.stream_group:
        raise ValueError(f"a weight packed as {layout} has no panels: use assemble_stream.")
    _check_parts(layout, Parts(codes, scales, channels))
    lines = _move_bits(layout.spec.recode(codes.contiguous().view(torch.uint8)), layout.spec.fields)
    if layout.is_integer:
        scales = _to_panels(scales, layout)
    scale_bytes = scales.contiguous().view(torch.uint8)
    gap = layout.channels_offset - layout.scales_offset - scale_bytes.numel()
    # A row's four bytes move as one word, which is several times as fast.
    panels = _to_panels(lines.view(torch.int32), layout).contiguous().view(torch.uint8)
    sections = [panels, scale_bytes, scale_bytes.new_zeros(gap)]
    if channels is not None:
        sections.append(channels.contiguous().view(torch.uint8))
    plain = codes.is_cpu and type(codes) is Tensor
    return torch.cat(sections, out=empty_in_large_pages([layout.nbytes]) if plain else None)


def assemble_stream(layout: Layout, stream: Tensor, scale: float) -> Tensor:
    """The packed buffer for the interleaved NUQ stream of a [rows, padded_cols] matrix."""
    data = stream.new_zeros(layout.nbytes)
    data[: len(stream)] = stream
    scale_bytes = torch.tensor([scale], dtype=torch.float32).view(torch.uint8)
    data[layout.scales_offset : layout.scales_offset + 4] = scale_bytes
    return data


def disassemble(layout: Layout, data: Tensor) -> Parts:
    """The inverse of `assemble`."""
    check_data(data, layout)
    spec, stored = layout.spec, data[: layout.scales_offset]
    if spec.stream_group:
        codes = nuq.sfp_codes(stored).view(layout.padded_rows, -1)[: layout.rows]
    else:
        back = [(f.quad, f.quad_bit, f.width, f.line, f.line_bit) for f in spec.fields]
        codes = spec.recode(_move_bits(_from_panels(stored, layout, 4), back))
        codes = codes.contiguous().view(spec.code_type)
    # Copied, since a buffer that is a slice of a file need not be aligned for a wider type.
    rest = data[layout.scales_offset :].clone()
    if not layout.is_integer:
        return Parts(codes, rest[:4].view(torch.float32))
    halves = rest.view(torch.bfloat16)
    scales = _from_panels(halves[: layout.padded_rows * layout.groups], layout, 1)
    return Parts(codes, scales, halves[-layout.padded_cols :])
