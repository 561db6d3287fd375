"""The second pass of calibration: rounds one stage at a time, on the compressed model's inputs.

Every batch runs through the weights packed so far, and stops at the next stage. A run that resumes
goes the same way, and takes the stages that the journal has instead of rounding them.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fxlathe.compression.calibration.arithmetic import QuickAttention, quick_linear
from fxlathe.compression.calibration.coroutines import Coroutine
from fxlathe.compression.calibration.journal import Journal
from fxlathe.compression.calibration.moments import Moments
from fxlathe.compression.calibration.progress import Progress, forward_work, rounding_work
from fxlathe.compression.calibration.stages import Matrix, Stage
from fxlathe.compression.discover import substituted
from fxlathe.compression.inputs import Batch
from fxlathe.compression.packed import PackedWeight
from fxlathe.compression.sources import Tap, View, Weight
from fxlathe.compression.spill import Kept, as_weight, release_free_memory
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
        """Of the deferred stages."""


class Sweep:
    """Packs the stages' matrices, whose layouts are all integer, into the journal."""

    def __init__(
        self, stages: list[Stage], layouts: Mapping[Weight, Layout], journal: Journal
    ) -> None:
        self.stages, self.layouts, self._journal = stages, layouts, journal
        self.flaws: dict[Weight, str] = {}
        """What was wrong with a weight's inputs."""
        self._homes = {matrix: stage for stage in stages for matrix in stage.matrices}
        self._packed: dict[Matrix, Kept] = {}
        self._open: dict[Stage, Moments] = {}
        self._reached = {weight for weight in layouts if not weight.multiplied}
        self._reached |= {m.weight for stage in stages if stage.reached for m in stage.matrices}

    def run(
        self, model: nn.Module, batches: list[Batch], progress: Progress, tokens: int
    ) -> dict[str, PackedWeight]:
        """Leaves out the layers that no input reaches."""
        sources = {id(weight.parameter): Tap(weight, self._linear) for weight in self.layouts}
        live = [stage for stage in self.stages if not stage.deferred]
        deferred = [stage for stage in self.stages if stage.deferred]
        finish = any(matrix.weight.multiplied for stage in deferred for matrix in stage.matrices)
        rounding = {stage: rounding_work(*_shape(stage), tokens) for stage in self.stages}
        onward = {s: forward_work(*_shape(s), tokens) for s in (live if finish else live[:-1])}
        total = sum(rounding.values()) + sum(onward.values())

        def pack(stage: Stage, waiting: list[_Pass]) -> None:
            is_recalled = self._pack(stage, waiting)
            (progress.skip if is_recalled else progress.advance)(rounding[stage] / total)

        with substituted(model, sources), contextlib.ExitStack() as stack:
            passes = [
                stack.enter_context(contextlib.closing(_Pass(model, batch, number)))
                for number, batch in enumerate(batches)
            ]
            self._resume(passes)
            for stage in live:
                waiting = [one for one in passes if one.request and one.request[0] is stage]
                pack(stage, waiting)
                if stage in onward:
                    self._resume(waiting)
                    progress.advance(onward[stage] / total)
        for stage in deferred:
            if any(matrix.weight in self._reached for matrix in stage.matrices):
                pack(stage, [])
        packed = {}
        for weight in filter(self._reached.__contains__, self.layouts):
            parts = [as_weight(self._packed.pop(Matrix(weight, i))) for i in weight.indices]
            data = weight.stacked(parts)
            packed[weight.name] = PackedWeight.of(weight, self.layouts[weight], data)
        return packed

    def _resume(self, passes: list[_Pass]) -> None:
        for one in passes:
            self._running = one
            one.resume()
            release_free_memory()

    def _moments(self, stage: Stage) -> Moments:
        if stage not in self._open:
            self._open[stage] = Moments(self.layouts[stage.matrices[0].weight], stage.factors())
        return self._open[stage]

    def _add(self, one: _Pass, stage: Stage, x: Tensor) -> None:
        """Leaves out the tokens that were measured to have no effect, such as padding."""
        kept = stage.counted.get((one.number, one.uses[stage]))
        if kept and len(counted := kept()) == len(x):
            x = x[counted]
        self._moments(stage).add(x)

    def _pack(self, stage: Stage, waiting: list[_Pass]) -> bool:
        """Returns whether an earlier run had done it."""
        device = stage.matrices[0].weight.parameter.device
        flaw, parts, is_recalled = self._journal.entry(lambda: self._round(stage, waiting), device)
        self._open.pop(stage, None)
        release_free_memory()
        for matrix, kept in zip(stage.matrices, parts, strict=True):
            self._packed[matrix] = kept
            # A table that is only looked up sees few distinct rows, and loses little by it.
            if flaw and matrix.weight.multiplied:
                self.flaws.setdefault(matrix.weight, flaw)
        return is_recalled

    def _round(self, stage: Stage, waiting: list[_Pass]) -> tuple[str | None, list[Tensor]]:
        for one in waiting:
            assert one.request is not None
            self._add(one, *one.request)
        moments = self._moments(stage)
        tokens = moments.tokens
        for gradients, effect in stage.lookups:
            # Puts a tied table's two uses on one scale, on which an input token weighs 1.
            moments.add(gradients(), tokens / effect if effect and tokens else 1)
        flaw = moments.finish(self.layouts[m.weight] for m in stage.matrices)
        return flaw, [moments.pack(m.values, self.layouts[m.weight]) for m in stage.matrices]

    def _linear(self, weight: Weight, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        matrix = Matrix(weight, view.index)
        self._reached.add(weight)
        if weight.form.holds(view) and matrix not in self._packed:
            stage, rows = self._homes[matrix], x.reshape(-1, x.shape[-1])
            if stage.deferred:
                self._add(self._running, stage, rows)
                self._running.uses[stage] += 1
            else:
                self._running.pause((stage, rows))
        if matrix not in self._packed or view.width != weight.form.width:
            return quick_linear(x, weight.values(view), bias)
        packed = PackedWeight.of(weight, self.layouts[weight], self._packed[matrix]())
        return packed.linear(x, dataclasses.replace(view, index=None), bias)


def _shape(stage: Stage) -> tuple[int, int]:
    return sum(matrix.shape[0] for matrix in stage.matrices), stage.matrices[0].shape[1]
