"""Runs a dense model forward and back, and shows a listener each weight's inputs and gradients."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxlathe.compression.calibration.arithmetic import quick_linear
from fxlathe.compression.calibration.probes import probes, real_positions
from fxlathe.compression.discover import Weight, substituted
from fxlathe.compression.inputs import Batch
from fxlathe.compression.proxy import View, take

OnGradient = Callable[[Tensor], None]
"""Takes the gradient at the result of one use of a weight. It may never be called."""


class Listener(Protocol):
    def start(self, masks: list[Tensor]) -> None:
        """A pass begins. It may replace one that failed."""

    def product(self, weight: Weight, view: View, x: Tensor) -> OnGradient: ...

    def lookup(self, weight: Weight, view: View, ids: Tensor) -> OnGradient: ...


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor, matrix: Tensor, bias: Tensor | None, call: OnGradient
    ) -> Tensor:
        ctx.matrix, ctx.call = matrix, call
        # Not a view, so that the model may write to it.
        return quick_linear(x, matrix, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.call(grad)
        to_x = quick_linear(grad, ctx.matrix.T) if ctx.needs_input_grad[0] else None
        return to_x, torch.zeros(()), None, None, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, ids: Tensor, table: Tensor, call: OnGradient) -> Tensor:
        ctx.call = call
        return F.embedding(ids, table).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.call(grad)
        return torch.zeros(()), None, None, None


_product: Callable[..., Tensor] = _Product.apply
_lookup: Callable[..., Tensor] = _Lookup.apply


@dataclasses.dataclass
class _Tap:
    name: str
    weight: Weight
    listener: Listener
    anchor: Tensor
    """What the gradient is taken for, so that it passes every use and fills no `.grad`."""

    def linear(self, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        matrix = take(self.weight.parameter.detach(), view)
        if not self.weight.is_packed_product(view):
            return F.linear(x, matrix.to(x.dtype), bias)
        call = self.listener.product(self.weight, view, x.detach())
        return _product(x, self.anchor, matrix, bias, call)

    def lookup(self, ids: Tensor, view: View, dtype: torch.dtype) -> Tensor:
        table = take(self.weight.parameter.detach(), view)
        if view.transposed != self.weight.transposed or view.rows:
            return F.embedding(ids, table).to(dtype)
        call = self.listener.lookup(self.weight, view, ids)
        return _lookup(self.anchor, ids, table, call).to(dtype)

    def dense(self, view: View, dtype: torch.dtype) -> Tensor:
        if view.rows and view.transposed == self.weight.transposed and not view.transposed:
            ids = torch.arange(view.rows.start, view.rows.stop)
            return self.lookup(ids, View(view.index), dtype)
        return self.weight.dense(view, dtype)


def trace_gradients(
    model: nn.Module, weights: list[Weight], batch: Batch, listener: Listener, seed: int
) -> None:
    """Where the model cannot be differentiated, warns and runs it forward only."""
    masks = real_positions(model, batch)
    with torch.inference_mode(False):
        anchor = torch.zeros((), requires_grad=True)
        taps = {id(w.parameter): _Tap(w.name, w, listener, anchor) for w in weights}
        with substituted(model, dict(taps)):
            try:
                listener.start(masks)
                with torch.enable_grad():
                    pairs = probes(
                        batch.copy().run(model), masks, torch.Generator().manual_seed(seed)
                    )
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
