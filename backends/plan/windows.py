"""The step that gathers a convolution's windows."""

from typing import Any

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.steps import Traits, step
from fxlathe.backends.plan.views import View, temporary
from fxlathe.kernels import native
from fxlathe.kernels.windows import windows, windows_arguments
from fxlathe.passes.fusion.nodes import require


@step(windows)
def _windows(plan: Builder, y: View, x: View, *geometry: Any) -> Traits:
    require(x.dtype in native.DTYPES, f"the kernel takes no {x.dtype}")
    rows = y if y.dtype == x.dtype else temporary(y.shape, x.dtype)
    plan.call("windows", **windows_arguments(rows, x, *geometry))
    if rows is not y:
        plan.assign(y.dense([y.numel()]), rows.dense([y.numel()]))
    return Traits(rounds=True)
