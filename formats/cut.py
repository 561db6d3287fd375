"""`fxlathe::cut_packed`: a rectangle of a packed weight, with nothing rounded again."""

import dataclasses
from typing import NamedTuple

from torch import Tensor

from fxlathe.formats.layout import BITS, PANEL_ROWS, Layout
from fxlathe.formats.nuq_groups import GROUP, GROUP_BYTES
from fxlathe.formats.panels import assemble, check_data, disassemble
from fxlathe.kernels.library import define
from fxlathe.kernels.mapped import reading
from fxlathe.kernels.memory import empty_in_large_pages


def column_step(layout: Layout) -> int:
    """Cuts between columns fall on multiples of this. NUQ groups that cross rows allow none."""
    if layout.format != "nuq":
        return layout.column_unit
    return layout.padded_cols if layout.padded_cols % GROUP else GROUP


def _on_panels(whole: Layout, top: int, bottom: int) -> bool:
    return top % PANEL_ROWS == 0 and (bottom % PANEL_ROWS == 0 or bottom == whole.rows)


def cut_layout(whole: Layout, top: int, bottom: int, left: int, right: int) -> Layout:
    """The layout of `weight[top:bottom, left:right]`."""
    if not (0 <= top < bottom <= whole.rows and 0 <= left < right <= whole.cols):
        raise ValueError(f"[{top}:{bottom}, {left}:{right}] is not a part of a weight of {whole}.")
    step = column_step(whole)
    if left % step or (right % step and right != whole.cols):
        raise ValueError(
            f"a weight of {whole} cannot be cut at columns {left} and {right}: its groups and "
            f"blocks need multiples of {step}."
        )
    if whole.format == "nuq" and not _on_panels(whole, top, bottom):
        raise ValueError(
            f"a weight of {whole} cannot be cut at rows {top} and {bottom}: its groups need "
            f"multiples of {PANEL_ROWS}."
        )
    return dataclasses.replace(whole, rows=bottom - top, cols=right - left)


class _Section(NamedTuple):
    """Runs of `width` bytes, one at each of `starts`, which follow each other from `to` on."""

    to: int
    starts: range
    width: int


def _sections(whole: Layout, part: Layout, top: int, left: int) -> list[_Section]:
    def bands(to: int, origin: int, rows: int, pitch: int, skipped: int, width: int) -> _Section:
        """In the whole, each band of so many `rows` takes `pitch` bytes."""
        first = origin + top // rows * pitch + skipped
        return _Section(to, range(first, first + part.padded_rows // rows * pitch, pitch), width)

    def single(to: int, origin: int, width: int) -> _Section:
        return _Section(to, range(origin, origin + 1), width)

    columns = whole.padded_cols, left, part.padded_cols
    if whole.format == "nuq":
        rows = PANEL_ROWS if whole.padded_cols % GROUP else 1
        codes = bands(0, 0, rows, *(rows * count // GROUP * GROUP_BYTES for count in columns))
    else:
        codes = bands(
            0, 0, PANEL_ROWS, *(PANEL_ROWS * n * BITS[whole.format] // 8 for n in columns)
        )
    offsets = part.scales_offset, whole.scales_offset
    if not whole.is_integer:
        return [codes, single(*offsets, whole.nbytes - whole.scales_offset)]
    groups = whole.groups, left // whole.group if whole.group else 0, part.groups
    return [
        codes,
        bands(*offsets, PANEL_ROWS, *(2 * PANEL_ROWS * count for count in groups)),
        single(part.channels_offset, whole.channels_offset + 2 * left, 2 * part.padded_cols),
    ]


def _cut(data: Tensor, layout: str, top: int, bottom: int, left: int, right: int) -> Tensor:
    whole = Layout.parse(layout)
    part = cut_layout(whole, top, bottom, left, right)
    if _on_panels(whole, top, bottom):
        check_data(data, whole)
        cut = empty_in_large_pages([part.nbytes]) if data.is_cpu else data.new_empty(part.nbytes)
        cut[part.scales_offset :] = 0
        for to, starts, width in _sections(whole, part, top, left):
            runs = data[starts[0] : starts[-1] + width].unfold(0, width, starts.step)
            cut[to : to + runs.numel()].view(runs.shape).copy_(runs)
        return cut
    codes, scales, channels = disassemble(whole, data)
    columns = slice(left, left + part.padded_cols)
    if channels is not None:
        first = left // whole.group if whole.group else 0
        scales, channels = scales[top:bottom, first : first + part.groups], channels[columns]
    return assemble(part, codes[top:bottom, columns], scales, channels)


def _cut_cpu(data: Tensor, layout: str, top: int, bottom: int, left: int, right: int) -> Tensor:
    """`data` may be mapped from a file that is larger than this machine's memory."""
    whole = Layout.parse(layout)
    part = cut_layout(whole, top, bottom, left, right)
    check_data(data, whole)
    sections = _sections(whole, part, top, left) if _on_panels(whole, top, bottom) else []
    with reading(data, (range(at, at + each.width) for each in sections for at in each.starts)):
        return _cut(data, layout, top, bottom, left, right)


def _fake(data: Tensor, layout: str, top: int, bottom: int, left: int, right: int) -> Tensor:
    whole = Layout.parse(layout)
    check_data(data, whole)
    return data.new_empty(cut_layout(whole, top, bottom, left, right).nbytes)


cut_packed = define(
    "cut_packed(Tensor data, str layout, int top, int bottom, int left, int right) -> Tensor",
    aten=_cut,
    cpu=_cut_cpu,
    fake=_fake,
)
