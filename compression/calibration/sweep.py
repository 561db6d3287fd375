"""The second pass of calibration: rounds one stage at a time, on the compressed model's inputs.

Every batch runs through the weights packed so far, and stops at the next stage.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.compression.calibration.arithmetic import QuickAttention, quick_linear
from fxlathe.compression.calibration.coroutines import Coroutine, release_free_memory
from fxlathe.compression.calibration.moments import Moments
from fxlathe.compression.calibration.sensitivity import Stage
from fxlathe.compression.discover import substituted
from fxlathe.compression.inputs import Batch
from fxlathe.compression.packed import PackedWeight
from fxlathe.compression.sources import Tap, View, Weight
from fxlathe.formats.layout import Layout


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
    """Packs the stages' matrices, whose layouts are all integer, with these smoothing factors."""

    def __init__(self, factors: Mapping[Stage, Tensor], layouts: Mapping[Weight, Layout]) -> None:
        self.factors, self.layouts = factors, layouts
        self.flaws: dict[Weight, str] = {}
        """What was wrong with a weight's inputs."""
        self._stages = {(m.weight, m.index): stage for stage in factors for m in stage.matrices}
        self._packed: dict[tuple[Weight, int | None], Tensor] = {}
        self._open: dict[Stage, Moments] = {}
        self._reached = {weight for weight in layouts if not weight.multiplied}

    def run(self, model: nn.Module, batches: list[Batch], bar: Any) -> dict[str, PackedWeight]:
        """Leaves out the layers that no input reaches."""
        sources = {id(weight.parameter): Tap(weight, self._linear) for weight in self.layouts}
        live = [stage for stage in self.factors if not stage.deferred]
        deferred = [stage for stage in self.factors if stage.deferred]
        finish = any(matrix.weight.multiplied for stage in deferred for matrix in stage.matrices)
        with substituted(model, sources), contextlib.ExitStack() as stack:
            passes = [
                stack.enter_context(contextlib.closing(_Pass(model, batch, number)))
                for number, batch in enumerate(batches)
            ]
            self._resume(passes)
            for stage in live:
                waiting = [one for one in passes if one.request and one.request[0] is stage]
                release_free_memory()
                bar.update(self._pack(stage, waiting))
                if finish or stage is not live[-1]:
                    self._resume(waiting)
        self._reached |= {
            m.weight for s in self.factors for m in s.matrices if m.lookups or m.counted
        }
        for stage in deferred:
            if any(matrix.weight in self._reached for matrix in stage.matrices):
                bar.update(self._pack(stage, []))
        packed = {}
        for weight in filter(self._reached.__contains__, self.layouts):
            parts = [self._packed.pop((weight, index)) for index in weight.indices]
            data = weight.stacked(parts)
            packed[weight.name] = PackedWeight.of(weight, self.layouts[weight], data)
        return packed

    def _resume(self, passes: list[_Pass]) -> None:
        for one in passes:
            self._running = one
            one.resume()

    def _moments(self, stage: Stage) -> Moments:
        if stage not in self._open:
            self._open[stage] = Moments(self.layouts[stage.matrices[0].weight], self.factors[stage])
        return self._open[stage]

    def _add(self, one: _Pass, stage: Stage, x: Tensor) -> None:
        """Leaves out the tokens that were measured to have no effect, such as padding."""
        key = (one.number, one.uses[stage])
        one.uses[stage] += 1
        known = [matrix.counted[key] for matrix in stage.matrices if key in matrix.counted]
        if known and all(len(counted) == len(x) and not counted.all() for counted in known):
            x = x[torch.stack(known).any(0)]
        self._moments(stage).add(x)

    def _pack(self, stage: Stage, waiting: list[_Pass]) -> int:
        """Returns the number of weights."""
        for one in waiting:
            assert one.request is not None
            self._add(one, *one.request)
        moments = self._moments(stage)
        del self._open[stage]
        for matrix in stage.matrices:
            # Puts a tied table's two uses on one scale, on which an input token weighs 1.
            emphasis = moments.tokens / matrix.effect if matrix.effect and moments.tokens else 1
            for gradients in matrix.lookups:
                moments.add(gradients, emphasis)
        flaw = moments.finish()
        for matrix in stage.matrices:
            weight = matrix.weight
            self._packed[weight, matrix.index] = moments.pack(matrix.values, self.layouts[weight])
            # A table that is only looked up sees few distinct rows, and loses little by it.
            if flaw and weight.multiplied:
                self.flaws.setdefault(weight, flaw)
        return sum(matrix.values.numel() for matrix in stage.matrices)

    def _linear(self, weight: Weight, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        key = weight, view.index
        self._reached.add(weight)
        if weight.form.holds(view) and key not in self._packed:
            stage, rows = self._stages[key], x.reshape(-1, x.shape[-1])
            if stage.deferred:
                self._add(self._running, stage, rows)
            else:
                self._running.pause((stage, rows))
        if key not in self._packed or view.width != weight.form.width:
            return quick_linear(x, weight.values(view), bias)
        packed = PackedWeight.of(weight, self.layouts[weight], self._packed[key])
        return packed.linear(x, dataclasses.replace(view, index=None), bias)
