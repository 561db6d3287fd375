"""`fxlathe::cut_packed`: a rectangle of a packed weight, with nothing rounded again."""

import dataclasses

from torch import Tensor

from fxlathe.kernels.layout import BITS, PANEL_ROWS, Layout
from fxlathe.kernels.library import define
from fxlathe.kernels.memory import empty_bytes
from fxlathe.kernels.panels import assemble, check_data, disassemble


def can_cut(layout: Layout) -> bool:
    return layout.format != "nuq"


def cut_layout(whole: Layout, top: int, bottom: int, left: int, right: int) -> Layout:
    """The layout of `weight[top:bottom, left:right]`."""
    if not can_cut(whole):
        raise ValueError(f"a weight of {whole} cannot be cut: its groups run across rows.")
    if not (0 <= top < bottom <= whole.rows and 0 <= left < right <= whole.cols):
        raise ValueError(f"[{top}:{bottom}, {left}:{right}] is not a part of a weight of {whole}.")
    if left % whole.column_unit or (right % whole.column_unit and right != whole.cols):
        raise ValueError(
            f"a weight of {whole} cannot be cut at columns {left} and {right}: its groups and "
            f"blocks need multiples of {whole.column_unit}."
        )
    return dataclasses.replace(whole, rows=bottom - top, cols=right - left)


def _cut_panels(data: Tensor, whole: Layout, part: Layout, first: int, left: int) -> Tensor:
    """Copies whole panels' bytes, and reads no others: `data` may be mapped from a huge file."""
    check_data(data, whole)
    cut = empty_bytes(part.nbytes) if data.is_cpu else data.new_empty(part.nbytes)
    cut[part.scales_offset :] = 0
    panels, count = whole.padded_rows // PANEL_ROWS, part.padded_rows // PANEL_ROWS

    def copy(to: int, origin: int, size: int, columns: int, start: int, kept: int) -> None:
        """A section has `columns` items of `size` bytes for each panel."""
        section = data[origin : origin + panels * columns * size].view(panels, columns, size)
        kept_part = section[first : first + count, start : start + kept]
        cut[to : to + kept_part.numel()].view(kept_part.shape).copy_(kept_part)

    column_bytes = PANEL_ROWS * BITS[whole.format] // 8
    copy(0, 0, column_bytes, whole.padded_cols, left, part.padded_cols)
    if not whole.is_integer:
        cut[part.scales_offset :] = data[whole.scales_offset :]
        return cut
    group = left // whole.group if whole.group else 0
    copy(part.scales_offset, whole.scales_offset, 2 * PANEL_ROWS, whole.groups, group, part.groups)
    cut[part.channels_offset :] = data[whole.channels_offset + 2 * left :][: 2 * part.padded_cols]
    return cut


def _cut(data: Tensor, layout: str, top: int, bottom: int, left: int, right: int) -> Tensor:
    whole = Layout.parse(layout)
    part = cut_layout(whole, top, bottom, left, right)
    if top % PANEL_ROWS == 0 and (bottom % PANEL_ROWS == 0 or bottom == whole.rows):
        return _cut_panels(data, whole, part, top // PANEL_ROWS, left)
    codes, scales, channels = disassemble(whole, data)
    columns = slice(left, left + part.padded_cols)
    if channels is not None:
        first = left // whole.group if whole.group else 0
        scales, channels = scales[top:bottom, first : first + part.groups], channels[columns]
    return assemble(part, codes[top:bottom, columns], scales, channels)


def _fake(data: Tensor, layout: str, top: int, bottom: int, left: int, right: int) -> Tensor:
    whole = Layout.parse(layout)
    check_data(data, whole)
    return data.new_empty(cut_layout(whole, top, bottom, left, right).nbytes)


cut_packed = define(
    "cut_packed(Tensor data, str layout, int top, int bottom, int left, int right) -> Tensor",
    aten=_cut,
    cpu=_cut,
    fake=_fake,
)
