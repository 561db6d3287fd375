"""`fxlathe::cut_packed`: a rectangle of a packed weight, with nothing rounded again."""

import dataclasses

from torch import Tensor

from fxlathe.kernels.layout import Layout
from fxlathe.kernels.library import define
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


def _cut(data: Tensor, layout: str, top: int, bottom: int, left: int, right: int) -> Tensor:
    whole = Layout.parse(layout)
    part = cut_layout(whole, top, bottom, left, right)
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
