"""`fxlathe::cut_packed`: a rectangle of a packed weight, with nothing rounded again."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

from torch import Tensor

from fxlathe.formats.layout import PANEL_ROWS, Layout
from fxlathe.formats.panels import assemble, check_data, disassemble
from fxlathe.kernels.library import define
from fxlathe.kernels.mapped import reading
from fxlathe.kernels.memory import empty_in_large_pages


def column_step(layout: Layout) -> int:
    """Cuts between columns fall on multiples of this. NUQ groups that cross rows allow none."""
    group = layout.spec.stream_group or layout.column_unit
    return layout.padded_cols if layout.padded_cols % group else group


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
    if whole.spec.stream_group and not _on_panels(whole, top, bottom):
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

    # In a stream, a part of each row is a run of its own.
    rows = 1 if whole.spec.stream_group and part.cols < whole.cols else PANEL_ROWS
    columns = whole.padded_cols, left, part.padded_cols
    codes = bands(0, 0, rows, *(whole.code_bytes(rows * count) for count in columns))
    offsets = part.scales_offset, whole.scales_offset
    if not whole.is_integer:
        return [codes, single(*offsets, whole.nbytes - whole.scales_offset)]
    groups = whole.groups, left // whole.group if whole.group else 0, part.groups
    return [
        codes,
        bands(*offsets, PANEL_ROWS, *(2 * PANEL_ROWS * count for count in groups)),
        single(part.channels_offset, whole.channels_offset + 2 * left, 2 * part.padded_cols),
    ]


def _cut(
    data: Tensor, layout: str, top: int, bottom: int, left: int, right: int, *, mapped: bool = False
) -> Tensor:
    """With `mapped`, `data` may lie in a file that is larger than this machine's memory."""
    whole = Layout.parse(layout)
    part = cut_layout(whole, top, bottom, left, right)
    check_data(data, whole)
    sections = _sections(whole, part, top, left) if _on_panels(whole, top, bottom) else []
    runs = (range(at, at + each.width) for each in sections for at in each.starts)
    with reading(data, runs) if mapped else contextlib.nullcontext():
        if sections:
            return _copied(data, part, sections)
        return _repacked(data, whole, part, top, left)


def _copied(data: Tensor, part: Layout, sections: list[_Section]) -> Tensor:
    cut = empty_in_large_pages([part.nbytes]) if data.is_cpu else data.new_empty(part.nbytes)
    cut[part.scales_offset :] = 0
    for to, starts, width in sections:
        runs = data[starts[0] : starts[-1] + width].unfold(0, width, starts.step)
        cut[to : to + runs.numel()].view(runs.shape).copy_(runs)
    return cut


def _repacked(data: Tensor, whole: Layout, part: Layout, top: int, left: int) -> Tensor:
    codes, scales, channels = disassemble(whole, data)
    rows, columns = slice(top, top + part.rows), slice(left, left + part.padded_cols)
    if channels is not None:
        first = left // whole.group if whole.group else 0
        scales, channels = scales[rows, first : first + part.groups], channels[columns]
    return assemble(part, codes[rows, columns], scales, channels)


def _fake(data: Tensor, layout: str, top: int, bottom: int, left: int, right: int) -> Tensor:
    whole = Layout.parse(layout)
    check_data(data, whole)
    return data.new_empty(cut_layout(whole, top, bottom, left, right).nbytes)


cut_packed = define(
    "cut_packed(Tensor data, str layout, int top, int bottom, int left, int right) -> Tensor",
    aten=_cut,
    cpu=functools.partial(_cut, mapped=True),
    fake=_fake,
)
