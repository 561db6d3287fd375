"""`fxlathe::cut_packed`: a rectangle of a packed weight or of each in a stack."""

import dataclasses

from torch import Tensor

from fxlathe.formats.layout import PANEL_ROWS, Layout
from fxlathe.formats.panels import assemble, check_data, disassemble, new_buffer, sections
from fxlathe.kernels.library import define
from fxlathe.kernels.mapped import reading


def column_step(layout: Layout) -> int:
    """Cuts between columns fall on multiples of this. Groups that cross rows or are scattered
    over them allow none.
    """
    group = layout.spec.stream_group or layout.column_unit
    return layout.padded_cols if layout.padded_cols % group or layout.ordered else group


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


def _cut(data: Tensor, layout: str, top: int, bottom: int, left: int, right: int) -> Tensor:
    if data.dim() == 2:
        cuts = _fake(data, layout, top, bottom, left, right)
        for each, cut in zip(data, cuts, strict=True):
            cut.copy_(_cut(each, layout, top, bottom, left, right))
        return cuts
    whole = Layout.parse(layout)
    part = cut_layout(whole, top, bottom, left, right)
    if not _on_panels(whole, top, bottom):
        strip = 0, whole.rows, left, right
        codes, scales, channels = disassemble(cut_layout(whole, *strip), _cut(data, layout, *strip))
        scales = scales[top:bottom] if whole.rounds_inputs else scales
        return assemble(part, codes[top:bottom], scales, channels)
    cut = new_buffer(part, data)
    targets, sources = sections(part, cut), []
    for target, section in zip(targets, sections(whole, data), strict=True):
        # A section with a single band, such as of a scale for all columns, is taken whole.
        rows = section[top * section.shape[0] // whole.padded_rows :][: target.shape[0]]
        sources.append(rows[:, left * rows.shape[1] // whole.padded_cols :][:, : target.shape[1]])
    with reading(data, sources):  # It may lie in a file that is larger than this machine's memory.
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    return cut


def _fake(data: Tensor, layout: str, top: int, bottom: int, left: int, right: int) -> Tensor:
    check_data(data[0] if data.dim() == 2 else data, whole := Layout.parse(layout))
    return data.new_empty(*data.shape[:-1], cut_layout(whole, top, bottom, left, right).nbytes)


cut_packed = define(
    "cut_packed(Tensor data, str layout, int top, int bottom, int left, int right) -> Tensor",
    aten=_cut,
    fake=_fake,
)
