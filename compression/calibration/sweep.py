"""The second pass of calibration: rounds one stage at a time, on the compressed model's inputs.

Every batch runs through the weights packed so far, and stops at the next stage.
"""

import collections
import contextlib
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxlathe.compression.calibration.arithmetic import QuickAttention, quick_linear
from fxlathe.compression.calibration.coroutines import Coroutine, release_free_memory
from fxlathe.compression.calibration.moments import Moments
from fxlathe.compression.calibration.sensitivity import Matrix, Stage
from fxlathe.compression.discover import Tap, Weight, substituted
from fxlathe.compression.inputs import Batch
from fxlathe.compression.packed import PackedSource, PackedWeight
from fxlathe.compression.sources import View
from fxlathe.formats.layout import Layout
from fxlathe.formats.pack import sign_channels


class _Pass(Coroutine[tuple[Stage, Tensor]]):
    """One batch on its way through the model. It pauses with a stage and that stage's input."""

    def __init__(self, model: nn.Module, batch: Batch, number: int) -> None:
        def call() -> None:
            with torch.no_grad(), QuickAttention():
                batch.copy().run(model)

        super().__init__(call)
        self.number = number
        self.uses: collections.Counter[Stage] = collections.Counter()


class Sweep:
    """Packs the stages' matrices, whose layouts are all integer, into `packed`."""

    def __init__(self, factors: Mapping[Stage, Tensor], layouts: Mapping[Weight, Layout]) -> None:
        self.factors, self.layouts = factors, layouts
        self.packed: dict[Matrix, Tensor] = {}
        self.flaws: dict[Stage, str] = {}
        self._homes = {(m.weight, m.index): (stage, m) for stage in factors for m in stage.matrices}
        self._open: dict[Stage, Moments] = {}
        self._running: _Pass

    def run(self, model: nn.Module, batches: list[Batch], done: Callable[[Stage], object]) -> None:
        """Calls `done` with each stage once it is packed."""
        sources = {id(weight.parameter): Tap(weight, self._linear) for weight in self.layouts}
        live = [stage for stage in self.factors if not stage.deferred]
        finish = any(m.weight.multiplied for s in self.factors if s.deferred for m in s.matrices)
        with substituted(model, sources), contextlib.ExitStack() as stack:
            passes = [_Pass(model, batch, number) for number, batch in enumerate(batches)]
            for one in passes:
                stack.callback(one.close)
                self._resume(one)
            for stage in live:
                waiting = [one for one in passes if one.request and one.request[0] is stage]
                release_free_memory()
                self._pack(stage, waiting)
                for one in waiting if finish or stage is not live[-1] else ():
                    self._resume(one)
                done(stage)
        for stage in self.factors:
            if stage.deferred:
                self._pack(stage, [])
                done(stage)

    def _resume(self, one: _Pass) -> None:
        self._running = one
        one.resume()

    def _moments(self, stage: Stage) -> Moments:
        if stage not in self._open:
            layout = self.layouts[stage.matrices[0].weight]
            factors = F.pad(self.factors[stage], (0, layout.padded_cols - layout.cols), value=1)
            self._open[stage] = Moments(layout, factors * sign_channels(layout))
        return self._open[stage]

    def _add(self, one: _Pass, stage: Stage, x: Tensor) -> None:
        """Leaves out the tokens that were measured to have no effect, such as padding."""
        key = (one.number, one.uses[stage])
        one.uses[stage] += 1
        known = [matrix.counted[key] for matrix in stage.matrices if key in matrix.counted]
        if known and all(len(counted) == len(x) and not counted.all() for counted in known):
            x = x[torch.stack(known).any(0)]
        self._moments(stage).add(x)

    def _pack(self, stage: Stage, waiting: list[_Pass]) -> None:
        moments = self._moments(stage)
        for one in waiting:
            assert one.request is not None
            self._add(one, *one.request)
        del self._open[stage]
        for matrix in stage.matrices:
            # Puts a tied table's two uses on one scale, on which an input token weighs 1.
            emphasis = moments.tokens / matrix.effect if matrix.effect and moments.tokens else 1
            for gradients in matrix.lookups:
                moments.add(gradients, emphasis)
        moments.finish()
        if moments.flaw:
            self.flaws[stage] = moments.flaw
        for matrix in stage.matrices:
            self.packed[matrix] = moments.pack(matrix.values, self.layouts[matrix.weight])

    def _linear(self, weight: Weight, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        if view.width != weight.form.width:
            return quick_linear(x, weight.values(view), bias)
        one, (stage, matrix) = self._running, self._homes[weight, view.index]
        if weight.is_packed(view) and matrix not in self.packed:
            if stage.deferred:
                self._add(one, stage, x.reshape(-1, x.shape[-1]))
            else:
                one.pause((stage, x.reshape(-1, x.shape[-1])))
        if matrix not in self.packed:
            return quick_linear(x, weight.values(view), bias)
        packed = PackedWeight(self.layouts[weight], self.packed[matrix], weight.form.transposed)
        source = PackedSource(weight.name, packed, packed.shape)
        return source.linear(x, View(None, view.rows, view.transposed), bias)
