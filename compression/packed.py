"""A packed weight, and how it answers the code that reads it."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fxlathe.compression.lazy import LazyWeight
from fxlathe.compression.sources import Source, View, Weight
from fxlathe.compression.spill import Spill, as_weight
from fxlathe.formats.experts import packed_experts, unpack_stack
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding, packed_linear, unpack
from fxlathe.formats.pack import pack, pack_on_cpu

Axes = tuple[int, ...] | None


@dataclasses.dataclass(frozen=True, eq=False)
class PackedWeight(Source):
    """`data` is uint8: `[layout.nbytes]`, or `[count, layout.nbytes]` for a stack of matrices."""

    layout: Layout
    data: Tensor
    transposed: bool = False
    """Whether the parameter is `[inputs, outputs]`, as in GPT-2's Conv1D."""
    axes: Axes = None
    """The parameter's shape, if it has three or more axes and is packed as one matrix."""

    def __post_init__(self) -> None:
        data, nbytes = self.data, self.layout.nbytes
        if data.dtype != torch.uint8 or data.dim() not in (1, 2) or data.shape[-1] != nbytes:
            raise ValueError(
                f"the layout {self.layout} takes {nbytes} bytes of uint8, "
                f"not {data.dtype} of shape {tuple(data.shape)}."
            )

    @classmethod
    def of(cls, weight: Weight, layout: Layout, data: Tensor) -> "PackedWeight":
        axes = tuple(weight.parameter.shape) if weight.form.width else None
        return cls(layout, data, weight.form.transposed, axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix or the stack, with its axes in the parameter's order."""
        rows, cols = self.layout.rows, self.layout.cols
        return (*self.data.shape[:-1], *((cols, rows) if self.transposed else (rows, cols)))

    @functools.cached_property
    def form(self) -> View:
        return View(transposed=self.transposed, width=self.shape[-1] if self.axes else None)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether it can replace such a parameter. One matrix may stand for more axes."""
        if len(shape) > 2 and self.data.dim() == 1:
            return any(
                self.shape == (math.prod(shape[:at]), math.prod(shape[at:])) for at in (1, -1)
            )
        return self.shape == tuple(shape)

    def kept_in(self, spill: Spill) -> "PackedWeight":
        return dataclasses.replace(self, data=as_weight(spill.keep(self.data)))

    def linear(self, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        if not self.form.holds(view):
            return super().linear(x, view, bias)
        y = linear(x, self._part(view), None if view.rows else bias, str(self.layout))
        if view.rows is None:
            return y
        y = y[..., view.rows.start : view.rows.stop]
        return y.contiguous() if bias is None else y + bias

    def routed(self, x: Tensor, view: View, experts: Tensor, outputs: int) -> Tensor:
        if view != self.form:
            return super().routed(x, view, experts, outputs)
        y: Tensor = packed_experts(x, self.data, experts, str(self.layout))
        return y

    def lookup(self, ids: Tensor, view: View, dtype: torch.dtype) -> Tensor:
        if view.rows or not self.form.holds(view):
            return super().lookup(ids, view, dtype)
        rows: Tensor = packed_embedding(ids, self._part(view), str(self.layout), dtype)
        return rows

    def dense(self, view: View, dtype: torch.dtype) -> Tensor:
        data = self._part(view)
        if view.rows and data.dim() == 1 and self.form == View():
            ids = torch.arange(view.rows.start, view.rows.stop, device=data.device)
            rows = self.lookup(ids, View(view.index), dtype)
            return (rows.t() if view.transposed else rows).contiguous()
        view = view if data is self.data else dataclasses.replace(view, index=None)
        values = unpacked(data, str(self.layout), self.transposed, self.axes, dtype)
        return view.of(values).contiguous()

    def _part(self, view: View) -> Tensor:
        return self.data if view.index is None or self.axes else self.data[view.index]


def linear(x: Tensor, data: Tensor, bias: Tensor | None, layout: str) -> Tensor:
    """`F.linear`, with its autocast and its biases that broadcast, which the op has not."""
    if not x.is_meta and torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    broadcasts = bias is not None and (bias.dim() != 1 or bias.shape[0] == 1)
    y: Tensor = packed_linear(x, data, None if broadcasts else bias, layout)
    return (y + bias).to(y.dtype) if broadcasts and bias is not None else y


def unpacked(data: Tensor, layout: str, transposed: bool, axes: Axes, dtype: torch.dtype) -> Tensor:
    weight: Tensor = (unpack_stack if data.dim() == 2 else unpack)(data, layout, dtype)
    weight = weight.transpose(-2, -1) if transposed else weight
    return weight.reshape(axes) if axes else weight


def pack_weight(weight: Weight, layout: Layout, profile: Tensor | None = None) -> PackedWeight:
    """Without calibration."""
    # An inference tensor could not take a later `load_state_dict`.
    with torch.inference_mode(False), torch.autocast(weight.parameter.device.type, enabled=False):
        packer = pack_on_cpu if isinstance(weight.parameter, LazyWeight) else pack
        return PackedWeight.of(weight, layout, packer(weight.values(), str(layout), profile))


def check_finite(weight: Tensor, name: str) -> None:
    """Raises unless the weight has values, and finite ones."""
    if weight.is_meta:
        raise ValueError(
            f"{name} is on the meta device, so it has no values to compress. Load the "
            "weights first, or give the skeleton to fxlathe.load."
        )
    pieces = (rows for _, rows in weight.pieces()) if isinstance(weight, LazyWeight) else [weight]
    if not all(end.float().isfinite() for rows in pieces for end in rows.detach().aminmax()):
        raise ValueError(
            f"{name} holds NaN or infinite values, which no format can store. "
            f"Mend it, or keep it dense with overrides={{{name!r}: None}}."
        )
