"""Reads a convolution as a linear layer on its windows, and says which are better left dense.

As in `products`, an operand is a graph's node or a tensor, so `compress` and the backend agree.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxlathe.kernels.torch_private import schema_of
from fxlathe.kernels.windows import windows
from fxlathe.passes.products import Operand, call, sizes_of

aten = torch.ops.aten

CONVOLUTIONS = (
    aten.convolution.default,
    *(op for n in (aten.conv1d, aten.conv2d, aten.conv3d) for op in (n.default, n.padding)),
)
# Below these, gathering and rounding the rows takes longer than the narrow product saves.
_NARROWEST, _FEWEST_WEIGHTS = 128, 1 << 16


def why_dense(shape: Sequence[int], stride: Sequence[int], groups: int) -> str | None:
    """Why a convolution with a weight of this shape is not packed, if it is not."""
    outputs, inputs, *taps = shape
    if groups != 1:
        return "a grouped or depthwise convolution is many small products"
    long = [(size, step) for size, step in zip(taps, stride, strict=True) if size > 1]
    if len(long) > 1 and any(size > step for size, step in long):
        return "its windows overlap along several axes, so gathering them multiplies its input"
    if min(inputs * math.prod(taps), outputs) < _NARROWEST or math.prod(shape) < _FEWEST_WEIGHTS:
        return "it is too narrow to gain what gathering its windows costs"
    return None


@dataclasses.dataclass(frozen=True)
class Convolution:
    x: Any
    weight: Any
    bias: Any
    stride: list[int]
    dilation: list[int]
    padding: list[int]
    """Before each axis, and then after each."""
    groups: int

    def why_dense(self) -> str | None:
        return why_dense(sizes_of(self.weight), self.stride, self.groups)

    def with_linear(self, linear: Callable[[Any], Operand]) -> Operand:
        """The result, given the layer of the weight's flattened rows. Its channels are dense."""
        taps: list[int] = list(sizes_of(self.weight)[2:])
        alone = len(sizes_of(self.x)) == len(taps) + 1
        x = call(aten.unsqueeze.default, self.x, 0) if alone else self.x
        y = linear(call(windows, x, taps, self.stride, self.dilation, self.padding))
        y = call(aten.permute.default, y, [0, len(taps) + 1, *range(1, len(taps) + 1)])
        return call(aten.select.int, y, 0, 0) if alone else y


def read_convolution(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Convolution | None:
    """A call of one of `CONVOLUTIONS`, unless it is transposed, faulty or of unknown sizes."""
    given: dict[str, Any] = {
        formal.name: formal.default_value for formal in schema_of(op).arguments
    }
    given |= dict(zip(given, args, strict=False)) | dict(kwargs)
    x, weight = given["input"], given["weight"]
    if given.get("transposed") or sizes_of(x) is None or len(sizes_of(weight) or ()) < 3:
        return None
    _, channels, *taps = sizes_of(weight)
    if len(sizes_of(x)) - len(taps) not in (1, 2):
        return None

    def each(sizes: Any) -> list[int]:
        listed = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
        return listed * len(taps) if len(listed) == 1 else listed

    stride, dilation, padding = each(given["stride"]), each(given["dilation"]), given["padding"]
    numbers = (channels, *taps, *stride, *dilation, given["groups"])
    if any(type(n) is not int for n in numbers) or not len(taps) == len(stride) == len(dilation):
        return None
    if padding == "same" and set(stride) == {1}:
        totals = [gap * (size - 1) for size, gap in zip(taps, dilation, strict=True)]
        padding = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        padding = each(0 if padding == "valid" else padding) * 2
    if any(type(size) is not int for size in padding):
        return None
    return Convolution(x, weight, given["bias"], stride, dilation, padding, given["groups"])
