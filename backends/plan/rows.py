"""What the kernels that walk rows of floats share, and the rotary embedding."""

from typing import Any

import torch

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.steps import step
from fxlathe.backends.plan.views import View, as_rows, require_dimensions, temporary
from fxlathe.kernels import native
from fxlathe.passes.fusion import rowwise
from fxlathe.passes.fusion.nodes import require


def require_rows(*views: View | None) -> None:
    """What the kernels that walk rows of floats need. None stands for an operand that is absent."""
    for view in filter(None, views):
        require(view.dtype in native.DTYPES, f"the kernel takes no {view.dtype}")
        require(0 not in view.shape, "an operand is empty")
        require(view.dense_rows, "the last dimension of an operand is not dense")
        require_dimensions(view)


def strided(view: View) -> dict[str, Any]:
    """The `Strided` of strided.h, for a view of four dimensions."""
    return {"data": view, "type": view.dtype, "strides": view.strides}


def copied(plan: Builder, x: View, dtype: torch.dtype) -> View:
    """A contiguous temporary with the values of `x`."""
    copy = temporary(x.shape, dtype)
    plan.assign(copy, x)
    return copy


@step(rowwise.rotary)
def rotate(plan: Builder, y: View, x: View, cos: View, sin: View) -> None:
    require_rows(y, x, cos, sin)
    views = as_rows([each.expand(y.shape) for each in (y, x, cos, sin)])
    operands = dict(zip(("y", "x", "cos", "sin"), map(strided, views), strict=True))
    plan.call("rotary", **operands, sizes=views[0].shape)
