"""A packed weight, and how it answers the code that reads it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxlathe.compression.sources import Source, View
from fxlathe.formats.experts import packed_experts, unpack_stack
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding, packed_linear, unpack


@dataclasses.dataclass(frozen=True, eq=False)
class PackedWeight:
    """`data` is uint8: `[layout.nbytes]`, or `[count, layout.nbytes]` for a stack of matrices."""

    layout: Layout
    data: Tensor
    transposed: bool = False
    """Whether the parameter is `[inputs, outputs]`, as in GPT-2's Conv1D."""

    def __post_init__(self) -> None:
        data, nbytes = self.data, self.layout.nbytes
        if data.dtype != torch.uint8 or data.dim() not in (1, 2) or data.shape[-1] != nbytes:
            raise ValueError(
                f"the layout {self.layout} takes {nbytes} bytes of uint8, "
                f"not {data.dtype} of shape {tuple(data.shape)}."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix or the stack, with its axes in the parameter's order."""
        rows, cols = self.layout.rows, self.layout.cols
        return (*self.data.shape[:-1], *((cols, rows) if self.transposed else (rows, cols)))

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether it can replace such a parameter. One matrix may stand for three axes."""
        if len(shape) == 3 and self.data.dim() == 1:
            first, middle, last = shape
            return self.shape in ((first, middle * last), (first * middle, last))
        return self.shape == tuple(shape)

    def form(self, shape: Sequence[int]) -> View:
        """The view that it holds of a parameter that it fits."""
        width = self.shape[-1] if len(shape) > len(self.shape) else None
        return View(transposed=self.transposed, width=width)


def linear(x: Tensor, data: Tensor, bias: Tensor | None, layout: str) -> Tensor:
    """`F.linear`, with its autocast and its biases that broadcast, which the op has not."""
    if not x.is_meta and torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    broadcasts = bias is not None and (bias.dim() != 1 or bias.shape[0] == 1)
    y: Tensor = packed_linear(x, data, None if broadcasts else bias, layout)
    return (y + bias).to(y.dtype) if broadcasts and bias is not None else y


def unpacked(data: Tensor, layout: str, form: View, shape: Any, dtype: torch.dtype) -> Tensor:
    """The dense values. `shape`, the parameter's, counts only if `form` has a width."""
    weight: Tensor = (unpack_stack if data.dim() == 2 else unpack)(data, layout, dtype)
    weight = weight.transpose(-2, -1) if form.transposed else weight
    return weight.reshape(shape) if form.width else weight


class PackedSource(Source):
    """Runs each use of a packed weight on the kernels, where they have a way to."""

    def __init__(self, name: str, weight: PackedWeight, shape: Sequence[int], *old: Any) -> None:
        if old:
            weight = PackedWeight(Layout.parse(shape), weight, *old)  # type: ignore[arg-type]
            shape = weight.shape
        self.name, self.data, self.layout = name, weight.data, str(weight.layout)
        self.shape, self.form = shape, weight.form(shape)

    def linear(self, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        if not self.is_packed(view):
            return super().linear(x, view, bias)
        y = linear(x, self._part(view), None if view.rows else bias, self.layout)
        if view.rows is None:
            return y
        y = y[..., view.rows.start : view.rows.stop]
        return y.contiguous() if bias is None else y + bias

    def routed(self, x: Tensor, view: View, experts: Tensor, outputs: int) -> Tensor:
        if view.rows or not self.is_packed(view):
            return super().routed(x, view, experts, outputs)
        y: Tensor = packed_experts(x, self.data, experts, self.layout)
        return y

    def lookup(self, ids: Tensor, view: View, dtype: torch.dtype) -> Tensor:
        if view.rows or not self.is_packed(view):
            return super().lookup(ids, view, dtype)
        rows: Tensor = packed_embedding(ids, self._part(view), self.layout, dtype)
        return rows

    def dense(self, view: View, dtype: torch.dtype) -> Tensor:
        data = self._part(view)
        if view.rows and data.dim() == 1 and self.form == View():
            ids = torch.arange(view.rows.start, view.rows.stop, device=data.device)
            rows: Tensor = packed_embedding(ids, data, self.layout, dtype)
            return (rows.t() if view.transposed else rows).contiguous()
        view = view if data is self.data else dataclasses.replace(view, index=None)
        return view.of(unpacked(data, self.layout, self.form, self.shape, dtype)).contiguous()

    def _part(self, view: View) -> Tensor:
        return self.data if view.index is None or self.form.width else self.data[view.index]
