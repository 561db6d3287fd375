"""The second pass of calibration: rounds one stage at a time, on the compressed model's inputs.

Every batch runs twice, through the dense weights and through those packed so far, and both calls
stop at the next stage. The difference between their inputs is what that stage can make up for.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxlathe.compression.calibration.arithmetic import QuickAttention, quick_linear
from fxlathe.compression.calibration.lockstep import Coroutine
from fxlathe.compression.calibration.moments import Moments
from fxlathe.compression.calibration.recipe import Recipe
from fxlathe.compression.calibration.survey import Matrix, Stage
from fxlathe.compression.discover import Weight, substituted
from fxlathe.compression.inputs import Batch
from fxlathe.compression.pack import sign_channels
from fxlathe.compression.packed import PackedSource
from fxlathe.compression.proxy import View, take
from fxlathe.kernels.layout import BITS, Layout


@dataclasses.dataclass(eq=False)
class _Pass:
    batch: int
    dense: bool
    call: Coroutine[tuple[Stage, Tensor]]
    uses: collections.Counter[Stage] = dataclasses.field(default_factory=collections.Counter)

    def input_to(self, stage: Stage) -> Tensor | None:
        request = self.call.request
        return request[1] if request and request[0] is stage else None


class Sweep:
    """Packs the stages' matrices, whose layouts are all integer, into `packed`."""

    def __init__(
        self, factors: Mapping[Stage, Tensor], layouts: Mapping[Weight, Layout], recipe: Recipe
    ) -> None:
        self.factors, self.layouts, self.recipe = factors, layouts, recipe
        self.packed: dict[Matrix, Tensor] = {}
        self.flaws: dict[Stage, str] = {}
        self._homes = {(m.weight, m.index): (stage, m) for stage in factors for m in stage.matrices}
        self._deferred: dict[Stage, Moments] = {}
        self._running: _Pass

    def run(self, model: nn.Module, batches: list[Batch], done: Callable[[Stage], object]) -> None:
        """Calls `done` with each stage once it is packed."""
        # At 8 bits there is too little to make up for to pay for a second pass.
        coarse = any(BITS[layout.format] < 8 for layout in self.layouts.values())
        twins = (False, True) if coarse and self.recipe.correction else (False,)
        sources = {id(weight.parameter): _Source(weight, self) for weight in self.layouts}
        live = [stage for stage in self.factors if not stage.deferred]
        finish = any(m.weight.multiplied for s in self.factors if s.deferred for m in s.matrices)
        with substituted(model, dict(sources)), contextlib.ExitStack() as stack:
            passes = [
                self._start(model, *pair, dense) for pair in enumerate(batches) for dense in twins
            ]
            for one in passes:
                stack.callback(one.call.close)
                self._resume(one)
            for stage in live:
                waiting = [one for one in passes if one.input_to(stage) is not None]
                self._pack(stage, self._gather(stage, waiting))
                for one in waiting if finish or stage is not live[-1] else ():
                    self._resume(one)
                done(stage)
        for stage in self.factors:
            if stage.deferred:
                self._pack(stage, self._deferred.pop(stage, None) or self._moments(stage))
                done(stage)

    def _start(self, model: nn.Module, number: int, batch: Batch, dense: bool) -> _Pass:
        def call() -> None:
            with torch.no_grad(), QuickAttention():
                batch.copy().run(model)

        return _Pass(number, dense, Coroutine(call))

    def _resume(self, one: _Pass) -> None:
        self._running = one
        one.call.resume()

    def _moments(self, stage: Stage) -> Moments:
        layout = max(
            (self.layouts[m.weight] for m in stage.matrices), key=lambda it: it.padded_cols
        )
        factors = F.pad(self.factors[stage], (0, layout.padded_cols - layout.cols), value=1)
        return Moments(layout, factors * sign_channels(layout), self.recipe)

    def _add(
        self, moments: Moments, stage: Stage, one: _Pass, x: Tensor, dense: Tensor | None
    ) -> None:
        """Leaves out the tokens that the survey found to have no effect, such as padding."""
        key = (one.batch, one.uses[stage])
        one.uses[stage] += 1
        known = [matrix.counted[key] for matrix in stage.matrices if key in matrix.counted]
        if known and all(len(counted) == len(x) and not counted.all() for counted in known):
            kept = torch.stack(known).any(0)
            x, dense = x[kept], None if dense is None else dense[kept]
        moments.add(x, dense)

    def _gather(self, stage: Stage, waiting: list[_Pass]) -> Moments:
        moments = self._moments(stage)
        # A table that is looked up as well must stay what it was.
        fixed = any(matrix.weight.looked_up for matrix in stage.matrices)
        twins = {one.batch: one.input_to(stage) for one in waiting if one.dense and not fixed}
        for one in waiting:
            if not one.dense and (x := one.input_to(stage)) is not None:
                twin = twins.get(one.batch)
                twin = twin if twin is not None and twin.shape == x.shape else None
                self._add(moments, stage, one, x, twin)
        return moments

    def _pack(self, stage: Stage, moments: Moments) -> None:
        for matrix in stage.matrices:
            # Puts a tied table's two uses on one scale, on which an input token weighs 1.
            emphasis = moments.tokens / matrix.effect if matrix.effect and moments.tokens else 1
            for gradients in matrix.lookups:
                moments.add(gradients, None, emphasis)
        rounder = moments.finish()
        if moments.flaw:
            self.flaws[stage] = moments.flaw
        for matrix in stage.matrices:
            self.packed[matrix] = rounder.pack(matrix.values, self.layouts[matrix.weight])

    def linear(self, weight: Weight, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        one, (stage, matrix) = self._running, self._homes[weight, view.index]
        if weight.is_packed_product(view) and matrix not in self.packed:
            rows = x.reshape(-1, x.shape[-1])
            if not stage.deferred:
                one.call.pause((stage, rows))
            elif not one.dense:
                if stage not in self._deferred:
                    self._deferred[stage] = self._moments(stage)
                self._add(self._deferred[stage], stage, one, rows, None)
        if one.dense or matrix not in self.packed:
            return quick_linear(x, take(weight.parameter.detach(), view), bias)
        layout = str(self.layouts[weight])
        source = PackedSource(weight.name, self.packed[matrix], layout, weight.transposed)
        return source.linear(x, dataclasses.replace(view, index=None), bias)


class _Source:
    def __init__(self, weight: Weight, sweep: Sweep) -> None:
        self.name, self.weight, self.sweep = weight.name, weight, sweep

    def linear(self, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        return self.sweep.linear(self.weight, x, view, bias)

    def lookup(self, ids: Tensor, view: View, dtype: torch.dtype) -> Tensor:
        return F.embedding(ids, take(self.weight.parameter.detach(), view)).to(dtype)

    def dense(self, view: View, dtype: torch.dtype) -> Tensor:
        return self.weight.dense(view, dtype)
