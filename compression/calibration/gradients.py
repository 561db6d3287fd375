"""Runs a dense model forward and back, and shows a listener each weight's inputs and gradients."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxlathe.compression.calibration.arithmetic import quick_input_gradient, quick_linear
from fxlathe.compression.calibration.probes import probes, real_positions
from fxlathe.compression.discover import substituted
from fxlathe.compression.inputs import Batch
from fxlathe.compression.sources import Source, View, Weight

OnGradient = Callable[[Tensor], None]
"""Takes the gradient at the result of one use of a weight. It may never be called."""


class Listener(Protocol):
    def start(self, masks: list[Tensor]) -> None:
        """A pass begins. It may replace one that failed."""

    def product(self, weight: Weight, view: View, x: Tensor) -> OnGradient: ...

    def lookup(self, weight: Weight, view: View, ids: Tensor) -> OnGradient: ...


class _Use(torch.autograd.Function):
    """A product with a matrix, or a lookup in it if `x` is integer, that reports its gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor, matrix: Tensor, bias: Tensor | None, call: OnGradient
    ) -> Tensor:
        ctx.matrix, ctx.call = matrix, call
        y = quick_linear(x, matrix, bias) if x.is_floating_point() else F.embedding(x, matrix)
        return y.detach()  # Not a view, so that the model may write to it.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.call(grad)
        to_x = quick_input_gradient(grad, ctx.matrix) if ctx.needs_input_grad[0] else None
        return to_x, grad.new_zeros((), dtype=torch.float32), None, None, None


_use: Callable[..., Tensor] = _Use.apply


@dataclasses.dataclass
class _GradientTap(Source):
    weight: Weight
    listener: Listener
    anchor: Tensor
    """The gradient is taken for this, so that it passes every use and fills no `.grad`."""

    def linear(self, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        if not self.weight.form.holds(view):
            return super().linear(x, view, bias)
        call = self.listener.product(self.weight, view, x.detach())
        return _use(x, self.anchor, self.weight.values(view), bias, call)

    def lookup(self, ids: Tensor, view: View, dtype: torch.dtype) -> Tensor:
        if view.rows or not self.weight.form.holds(view):
            return F.embedding(ids, self.weight.values(view)).to(dtype)
        call = self.listener.lookup(self.weight, view, ids)
        return _use(ids, self.anchor, self.weight.values(view), None, call).to(dtype)

    def dense(self, view: View, dtype: torch.dtype) -> Tensor:
        if view.rows and self.weight.form.holds(view) and view.index in self.weight.indices:
            ids = torch.arange(view.rows.start, view.rows.stop, device=self.anchor.device)
            return self.lookup(ids, View(view.index), dtype)
        return self.weight.dense(view, dtype)


def trace_gradients(
    model: nn.Module, weights: list[Weight], batch: Batch, listener: Listener, seed: int
) -> None:
    """Where the model cannot be differentiated, warns and runs it forward only."""
    masks = real_positions(model, batch)
    with torch.inference_mode(False):
        device = weights[0].parameter.device if weights else None
        anchor = torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)
        taps = {id(w.parameter): _GradientTap(w, listener, anchor) for w in weights}
        with substituted(model, taps):
            try:
                listener.start(masks)
                with torch.enable_grad():
                    pairs = probes(batch.copy().run(model), masks, seed)
                if pairs:
                    outputs, gradients = zip(*pairs, strict=True)
                    torch.autograd.grad(outputs, anchor, gradients, allow_unused=True)
                    return
                reason = "it returns no tensor that has a gradient"
            except RuntimeError as error:
                reason = str(error).partition("\n")[0]
                listener.start(masks)
                with torch.no_grad():
                    batch.copy().run(model)
    warnings.warn(
        f"cannot differentiate the model ({reason}), so each layer is judged by its own error "
        "and not by its effect on the outputs.",
        stacklevel=1,
    )
