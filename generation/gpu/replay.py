"""A decode step for so many rows, of texts up to some length, as a CUDA graph.

The graph holds no cache. It reads the tokens, lengths and addresses of the rows from one table, so
it serves any sequences, and stays good when their state grows or moves.
"""

import dataclasses
import functools
import itertools
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxlathe.backends.gpu import ops
from fxlathe.generation.gpu.capture import Captured
from fxlathe.generation.gpu.padding import FIRST_STATE, text_inputs
from fxlathe.generation.runner import Feed
from fxlathe.generation.sequence import Array
from fxlathe.generation.state import State
from fxlathe.generation.step_plan import StepPlan
from fxlathe.kernels.gpu_attention import Scattered
from fxlathe.kernels.torch_private import address_of, copy_each
from fxlathe.passes.program import OpCall

# The table's first lines. The lengths and capacities come for whole texts, and then for windows.
_IDS, _COUNTS, _LENGTHS, _CAPACITIES, _ADDRESSES = 0, 1, 2, 4, 6

_tables: weakref.WeakKeyDictionary[State, Array] = weakref.WeakKeyDictionary()


def caches_of(state: State) -> list[Tensor]:
    return state.tensors[: len(state.whole.tensors) + len(state.recent.tensors)]


def _table_of(feed: Feed) -> Array:
    state, length = feed.sequence.state, feed.ids.shape[1]
    if (table := _tables.get(state)) is None:
        rows, caches = np.arange(len(feed.ids)), caches_of(state)
        table = _tables[state] = np.zeros((_ADDRESSES + len(caches), len(rows)), np.int64)
        table[_CAPACITIES:_ADDRESSES] = [[state.whole.capacity], [state.recent.capacity]]
        for line, cache in zip(table[_ADDRESSES:], caches, strict=True):
            line[:] = address_of(cache) + rows * cache.stride(0) * cache.itemsize
    table[_IDS], table[_COUNTS] = feed.ids[:, -1], np.count_nonzero(feed.mask, axis=1)
    table[_LENGTHS:_CAPACITIES] = [[length], [length - state.recent.first]]
    return table


class Replay:
    def __init__(
        self, plan: StepPlan, weights: list[Tensor], rows: int, length: int, pool: Any
    ) -> None:
        """May raise `Declined`."""
        like = State.empty(plan.form, rows, 1, 1)
        device, caches = plan.device, caches_of(like)
        # Lines of an even length are aligned alike. A row of zeros reads and writes no cache.
        self._host = np.zeros((_ADDRESSES + len(caches), rows + rows % 2), np.int64)
        self._table = torch.tensor(self._host, device=device)
        self._carried, lines = like.carried, self._table[:, :rows]
        recent = {*map(id, like.recent.tensors)}
        kinds = [int(id(cache) in recent) for cache in caches]
        self._caches = [
            Scattered(cache, lines[_ADDRESSES + at], lines[_CAPACITIES + kind])
            for at, (cache, kind) in enumerate(zip(caches, kinds, strict=True))
        ]

        def on_scattered(call: OpCall) -> OpCall:
            if call.function not in (ops.store, ops.attend):
                return call
            cache = call.args[call.function is ops.attend].index - FIRST_STATE
            lengths = lines[_LENGTHS + kinds[cache]]
            return call._replace(
                function=functools.partial(ops.DIRECT[call.function], lengths=lengths)
            )

        program = dataclasses.replace(
            plan.program, calls=tuple(map(on_scattered, plan.program.calls))
        )

        def run() -> Any:
            text = text_inputs(lines[_IDS], lines[_COUNTS], length, length)
            return program.run([*text, *self._caches, *self._carried, *weights])

        self._captured = Captured(run, device, pool)

    def __call__(self, feeds: list[Feed]) -> list[Tensor]:
        """Each feed has one new token a row, no gap in its mask, and room in its state."""
        ends = [*itertools.accumulate(len(feed.ids) for feed in feeds)]
        spans = [*map(slice, [0, *ends], ends)]
        self._host[:, ends[-1] :] = 0
        np.concatenate([*map(_table_of, feeds)], 1, out=self._host[:, : ends[-1]])
        self._table.copy_(torch.from_numpy(self._host))
        theirs = [x for feed in feeds for x in feed.sequence.state.carried]
        ours = [x[span] for span in spans for x in self._carried]
        copy_each(ours, theirs)
        logits = self._captured()
        copy_each(theirs, ours)
        return [logits[span] for span in spans]
