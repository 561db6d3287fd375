"""The runner of a model on a GPU. Prompts go kernel by kernel, and decode steps as CUDA graphs."""

import functools
import sys
import warnings

import numpy as np
import torch
from torch import Tensor

from fxlathe.generation.gpu.bounds import vocabulary_of
from fxlathe.generation.gpu.padding import Padding
from fxlathe.generation.gpu.replay import Replay, caches_of
from fxlathe.generation.runner import Feed, Runner
from fxlathe.generation.state import State
from fxlathe.generation.step_plan import StepPlan
from fxlathe.kernels import gpu
from fxlathe.passes.driver import Declined

_SHORTEST = 1024  # Padding costs only a longer mask, and each length a capture.
_MOST_ROWS = 256


class GpuRunner(Runner):
    def _follow(self, plan: StepPlan) -> None:
        super()._follow(plan)
        self._replays: dict[tuple[int, int], Replay] = {}
        self._why_not: str | None = None
        # Only a plain step can report an id or a position that is past the end of its table.
        self._vocabulary = vocabulary_of(plan.program, self._weights) or sys.maxsize
        bounds = (plan.limit, plan.steady, plan.context)
        self._longest = 0 if plan.whole else min(filter(None, bounds), default=sys.maxsize)

    def _run_feeds(self, feeds: list[Feed]) -> list[Tensor]:
        decoding = [*filter(self._decodes, feeds)]
        replay = self._replay_for(decoding) if decoding else None
        if replay is None:
            return super()._run_feeds(feeds)
        self._spoil(decoding)
        replayed = dict(zip(map(id, decoding), replay(decoding), strict=True))
        others = iter(super()._run_feeds([each for each in feeds if id(each) not in replayed]))
        return [replayed[id(each)] if id(each) in replayed else next(others) for each in feeds]

    def _decodes(self, feed: Feed) -> bool:
        sequence, start, ids, mask, _ = feed
        fits = ids.shape[1] == start + 1 <= self._longest and not sequence.state.given
        fits = fits and 0 <= ids[:, -1].min() <= ids[:, -1].max() < self._vocabulary
        return bool(fits) and bool(mask[:, -1].all() and (np.diff(mask) >= 0).all())

    @functools.cached_property
    def _padding(self) -> Padding:
        return Padding(self.plan, self._weights, len(caches_of(State.empty(self.plan.form, 1))))

    def _replay_for(self, feeds: list[Feed]) -> Replay | None:
        rows, length = gpu.span_for(sum(len(each.ids) for each in feeds), 2 * _MOST_ROWS), _SHORTEST
        while length < max(each.ids.shape[1] for each in feeds):
            length *= 4
        if self._why_not or rows > _MOST_ROWS:
            return None
        if (key := (rows, min(length, self._longest))) not in self._replays:
            try:
                self._capture(*key)
            except torch.OutOfMemoryError:
                raise
            except (Declined, RuntimeError) as error:
                self._why_not = getattr(error, "reason", f"its capture failed ({error})")
                warnings.warn(
                    "fxlathe launches this model's kernels one by one, which is slower than a CUDA "
                    f"graph, because {self._why_not}.",
                    stacklevel=2,
                )
        return self._replays.get(key)

    def _capture(self, rows: int, length: int) -> None:
        if not self._replays:  # A pool ends with its last graph, a failed one too.
            self._pool = gpu.runtime(self.plan.device).graph_pool_handle()
        with torch.inference_mode(False), torch.no_grad():
            if all(known != length for _, known in self._replays):
                self._padding.check(length, self.plan.device)
            self._replays[rows, length] = Replay(self.plan, self._weights, rows, length, self._pool)
